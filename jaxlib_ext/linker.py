"""Links object code into this process, against the runtime and a few C functions only."""

import ctypes
import dataclasses
import functools
import struct

from llvmlite import binding as llvm

from smalti.jaxlib_ext.runtime import _runtime

_ENTRY = "smalti_main"
_LIBC = ("memcpy", "memmove", "memset")
_LIBM = """
  acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp10 exp2 expm1
  fabs floor fma fmax fmin fmod frexp hypot ldexp lgamma log log10 log1p log2 modf nearbyint
  nextafter pow remainder rint round roundeven sin sincos sinh sqrt tan tanh tgamma trunc
""".split()
# The linker defines this one.
_OFFSET_TABLE = "_GLOBAL_OFFSET_TABLE_"


class LinkError(RuntimeError):
  """Object code could not be loaded."""


@dataclasses.dataclass(frozen=True)
class Library:
  """Loaded code, which stays in memory until `unload`."""

  entry: int
  _engine: llvm.LLJIT
  _tracker: llvm.ResourceTracker

  def unload(self) -> None:
    self._tracker.close()
    self._engine.close()


def link(name: str, object_code: bytes) -> Library:
  """Loads the object code of the kernel `name`."""
  symbols = _importable_symbols()
  needed = _undefined_symbols(name, object_code) - {_OFFSET_TABLE}
  if missing := needed - symbols.keys():
    raise LinkError(
      f"The code of kernel {name} calls {', '.join(sorted(missing))}, which the runtime does not "
      "provide. This is a bug in Smalti's code generator."
    )
  builder = llvm.JITLibraryBuilder().add_object_img(object_code).export_symbol(_ENTRY)
  for symbol in needed:
    builder.import_symbol(symbol, symbols[symbol])
  llvm.initialize_native_target()
  llvm.initialize_native_asmprinter()
  # An engine never forgets a library, even an unloaded one, so each has an engine of its own.
  engine = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
  try:
    tracker = builder.link(engine, "kernel")
  except RuntimeError as error:
    raise LinkError(f"The code of kernel {name} could not be loaded: {error}") from None
  return Library(tracker[_ENTRY], engine, tracker)


@functools.cache
def _importable_symbols() -> dict[str, int]:
  process = ctypes.CDLL(None)
  symbols = _runtime.abi_symbols()
  for name in (*_LIBC, *_LIBM, *(f"{name}f" for name in _LIBM)):
    if address := ctypes.cast(getattr(process, name, None) or 0, ctypes.c_void_p).value:
      symbols[name] = address
  return symbols


def _undefined_symbols(name: str, elf: bytes) -> set[str]:
  """Reads the symbol table, which llvmlite does not expose."""
  if not elf.startswith(b"\x7fELF\x02\x01"):
    raise LinkError(f"The code of kernel {name} is not a 64-bit little-endian ELF object.")
  symbol_table = 2
  start, stride, count = struct.unpack_from("<Q10xHH", elf, 0x28)
  sections = [struct.unpack_from("<4xI16xQQI", elf, start + i * stride) for i in range(count)]
  undefined = set()
  for kind, offset, size, strings in sections:
    if kind == symbol_table:
      for position, section in struct.iter_unpack("<I2xH16x", elf[offset : offset + size]):
        if position and not section:
          begin = sections[strings][1] + position
          undefined.add(elf[begin : elf.index(b"\0", begin)].decode())
  return undefined
