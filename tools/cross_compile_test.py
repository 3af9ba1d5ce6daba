"""Compiles and links the extensions for macOS on arm64. They cannot be run here."""

import os
import pathlib
import re
import sysconfig
import tempfile

from absl.testing import absltest
from macholib import MachO, SymbolTable, mach_o

from smalti.tools import cross_compile

_ROOT = pathlib.Path(os.path.abspath(__file__)).parents[1]
# The ordinal of a symbol that no library defined at link time, from Zig's linker or from Apple's.
_FLAT_LOOKUP = 0, 0xFE


class MacOsTest(absltest.TestCase):
  def test_extensions_need_only_python_and_the_system(self):
    folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    headers = sysconfig.get_path("include")
    built = cross_compile.extensions(_ROOT, cross_compile.MACOS, headers, folder, level="0")
    self.assertIn("smalti.jaxlib_ext.runtime._runtime", built)
    for name, file in built.items():
      with self.subTest(name):
        binary = MachO.MachO(str(file))
        self.assertEqual(mach_o.CPU_TYPE_NAMES[binary.headers[0].header.cputype], "ARM64")
        symbols = SymbolTable.SymbolTable(binary)
        self.assertIn(f"_PyInit_{name.split('.')[-1]}".encode(), [s for _, s in symbols.extdefsyms])
        unbound = [s for entry, s in symbols.undefsyms if entry.n_desc >> 8 & 0xFF in _FLAT_LOOKUP]
        self.assertNotEmpty(unbound)
        self.assertEmpty([s for s in unbound if not re.match(b"__?Py", s)])


if __name__ == "__main__":
  absltest.main()
