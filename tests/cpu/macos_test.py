"""Compiles kernels for macOS on arm64, and links them into this process, where they cannot run."""

import contextlib
import ctypes
import os
import pathlib
import re
import sys
from unittest import mock

import llvmlite.binding as llvm
from absl.testing import absltest, parameterized

import smalti
from smalti import jaxlib_ext
from smalti.cli.bench import catalog
from smalti.jaxlib_ext import linker
from smalti.jaxlib_ext.system import symbols
from smalti.mosaic.cpu.llvm import compile, target
from smalti.mosaic.ir import dtypes
from smalti.tests.cpu import op_runner
from smalti.tests.cpu.cross_compilation import cross_compile

_CLEAR = """
declare void @getpid()
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
define void @smalti_main(ptr %p, i64 %n) nounwind {
  call void @llvm.memset.p0.i64(ptr %p, i8 0, i64 %n, i1 false)
  ret void
}
"""


@contextlib.contextmanager
def as_on_macos():
  """LLVM's linker takes any format, but only on macOS does it put an underscore before a name."""
  addresses, define = linker._importable_symbols(), llvm.JITLibraryBuilder.import_symbol
  darwin = dict.fromkeys(symbols.DARWIN_FUNCTIONS, addresses["memset"])
  with (
    mock.patch.object(linker, "_ENTRY", "_" + linker._ENTRY),
    mock.patch.object(linker, "_importable_symbols", lambda: darwin | addresses),
    mock.patch.object(
      llvm.JITLibraryBuilder, "import_symbol", lambda self, name, at: define(self, f"_{name}", at)
    ),
  ):
    yield


@absltest.skipUnless(sys.platform == "linux", "on macOS, every test links such objects")
class MachOTest(parameterized.TestCase):
  def assert_links(self, text):
    code = compile.to_object(text, target.APPLE)
    with as_on_macos():
      library = linker.link("kernel", code)
    self.assertIn(ctypes.string_at(library.entry, 4), code)  # The second may be relocated.
    library.unload()
    return symbols.undefined(code)

  @parameterized.parameters("matmul_bf16", "flash_attention_causal")
  def test_a_kernel_links(self, name):
    with smalti.enabled("tpu-v5e"):
      job = catalog.WORKLOADS[name].build(1)
      text, _ = cross_compile(job.kernel, job.args, target.APPLE)
    needed = self.assert_links(text)
    self.assertIn("smalti_next_task", needed)
    self.assertEqual(needed, symbols.undefined(compile.to_object(text, target.NEON)))

  def test_the_librarys_own_spellings_link(self):
    self.assertEqual(self.assert_links(_CLEAR), {"bzero"})

  def test_a_missing_function_has_its_name_in_c(self):
    with self.assertRaisesRegex(linker.LinkError, "calls getpid, which"):
      self.assert_links(_CLEAR.replace("ret void", "call void @getpid()\n ret void"))

  def test_arithmetic_calls_only_what_can_be_linked(self):
    types = [dtypes.ALL[name] for name in ("float32", "float64", "float16", "bfloat16")]
    ops = [op for t in types for op in op_runner.ops_on(t) + op_runner.conversions_of(t)]
    module = op_runner.module_of([op for op in ops if op.result in types], target.APPLE, 0)
    needed = symbols.undefined(compile.to_object(str(module), target.APPLE))
    self.assertIn("fmodf", needed)
    self.assertContainsSubset(needed, [*linker._importable_symbols(), *symbols.DARWIN_FUNCTIONS])


class SeamTest(absltest.TestCase):
  def test_only_the_seam_knows_linux(self):
    root, found = pathlib.Path(jaxlib_ext.__path__[0]).parent, set()
    for component in "cli", "jaxlib_ext", "mosaic", "pallas", "xla_spmd":
      for folder, _, names in os.walk(root / component):
        for path in (pathlib.Path(folder, name) for name in names):
          if path.suffix == ".py" and not path.stem.endswith("_test"):
            if re.search(r"sched_[gs]etaffinity|\"/proc/|\"/sys/|x7fELF", path.read_text("utf-8")):
              found.add(str(path.parent.relative_to(root)))
    self.assertEqual(found, {"jaxlib_ext/system"})


if __name__ == "__main__":
  absltest.main()
