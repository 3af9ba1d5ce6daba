"""Links object code into this process, against the runtime and a few C functions only."""

import ctypes
import dataclasses
import functools

from llvmlite import binding as llvm

from smalti.jaxlib_ext.runtime import _runtime
from smalti.jaxlib_ext.system import symbols

_ENTRY = "smalti_main"
_LIBC = ("memcpy", "memmove", "memset")
_LIBM = """
  acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp10 exp2 expm1
  fabs floor fma fmax fmin fmod frexp hypot ldexp lgamma log log10 log1p log2 modf nearbyint
  nextafter pow remainder rint round roundeven sin sincos sinh sqrt tan tanh tgamma trunc
""".split()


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
  addresses = _importable_symbols()
  try:
    needed = symbols.undefined(object_code)
  except ValueError as error:
    raise LinkError(f"The code of kernel {name} could not be loaded: {error}") from None
  if missing := needed - addresses.keys():
    raise LinkError(
      f"The code of kernel {name} calls {', '.join(sorted(missing))}, which the runtime does not "
      "provide. This is a bug in Smalti's code generator."
    )
  builder = llvm.JITLibraryBuilder().add_object_img(object_code).export_symbol(_ENTRY)
  for symbol in needed:
    builder.import_symbol(symbol, addresses[symbol])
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
  addresses = _runtime.abi_symbols()
  for name in (*_LIBC, *_LIBM, *symbols.DARWIN_FUNCTIONS, *(f"{name}f" for name in _LIBM)):
    if address := ctypes.cast(getattr(process, name, None) or 0, ctypes.c_void_p).value:
      addresses[name] = address
  return addresses
