"""Finds a kernel's code by key: in this process, on disk, or by having it generated.

Code stays loaded while a `Kernel` or an XLA executable refers to it. What nothing refers to any
more is unloaded by the next `load`.
"""

import collections
import dataclasses
import functools
import hashlib
import pathlib
import threading
from collections.abc import Callable
from typing import Any, Literal

from llvmlite import binding as llvm

from smalti.jaxlib_ext import disk_cache, linker
from smalti.jaxlib_ext.program import Program as Program
from smalti.jaxlib_ext.program import ScratchLimitError as ScratchLimitError
from smalti.jaxlib_ext.runtime import _runtime

Origin = Literal["process", "disk", "generated"]

# The most scratch that the workers of one call take together.
_MAX_CALL_BYTES = 8 << 30

_lock = threading.Lock()
_loaded: dict[int, tuple[Program, linker.Library]] = {}  # By entry address.
# Code that calls a kernel outside `jit` may drop each executable before it makes the next.
_recent: collections.deque[_runtime.Kernel] = collections.deque(maxlen=32)


@dataclasses.dataclass(frozen=True)
class Kernel:
  """Loaded code, and where `load` found it."""

  key: str
  origin: Origin
  handle: _runtime.Kernel

  def __reduce__(self) -> tuple[Any, ...]:
    """JAX pickles kernels with a serialized executable, which thus runs in another process."""
    program, _ = _loaded[self.handle.entry]
    features = _processor_features().difference(program.disabled_features)
    return _restore, (_runtime_digest(), (features, self.key, program.to_bytes()))


def load(key: str, generate: Callable[[], Program]) -> Kernel:
  """Returns the kernel for `key`, a digest of all that the result of `generate` depends on.

  Threads that ask for a new key at once may each call `generate`, and get the same code.
  """
  if handle := _runtime.find_kernel(key):
    return Kernel(key, "process", handle)
  cache = disk_cache.from_environment()
  if cache and (stored := cache.get(key)):
    try:
      return Kernel(key, "disk", _install(key, Program.from_bytes(stored)))
    except (TypeError, ValueError, linker.LinkError):
      pass  # Intact, but written for another runtime.
  program = generate()
  handle = _install(key, program)
  if cache:
    cache.put(key, program.to_bytes())
  return Kernel(key, "generated", handle)


def loaded_count() -> int:
  """How many kernels' code is in memory."""
  return len(_loaded)


@functools.cache
def _runtime_digest() -> str:
  return hashlib.sha256(pathlib.Path(_runtime.__file__).read_bytes()).hexdigest()


def _processor_features() -> set[str]:
  try:
    return {name for name, present in llvm.get_host_cpu_features().items() if present}
  except RuntimeError:  # Some systems do not tell.
    return {llvm.get_host_cpu_name()}


def _restore(runtime: str, saved: tuple[set[str], str, bytes]) -> Kernel:
  """Only the runtime that `saved` was made for knows its form, and what its code calls."""
  if runtime != _runtime_digest():
    raise ValueError("Another version of Smalti serialized this executable. Compile it again.")
  features, key, program = saved
  if missing := features - _processor_features():
    raise ValueError(
      f"This executable's kernels are for a processor with {', '.join(sorted(missing))}. "
      "Compile it again on this machine."
    )
  return Kernel(key, "disk", _install(key, Program.from_bytes(program)))


def _install(key: str, program: Program) -> _runtime.Kernel:
  with _lock:
    for entry in _runtime.take_dead_entries():
      _, unused = _loaded.pop(entry)
      unused.unload()
    if handle := _runtime.find_kernel(key):
      return handle
    library = linker.link(program.name, program.object_code)
    _loaded[library.entry] = program, library
    handle = _runtime.register_kernel(
      key,
      program.name,
      library.entry,
      program.arena_bytes,
      program.zeroed,
      min(program.max_workers, _MAX_CALL_BYTES // max(program.arena_bytes, 1)),
      program.collective,
      program.awaited,
    )
    _recent.append(handle)
    return handle
