"""Finds a kernel's code by key: in this process, on disk, or by having it generated.

Code stays loaded while a `Kernel` or an XLA executable refers to it. What nothing refers to any
more is unloaded by the next `load`.
"""

import collections
import dataclasses
import threading
from collections.abc import Callable
from typing import Any, Literal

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
    return _restore, (self.key, _loaded[self.handle.entry][0])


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


def _restore(key: str, program: Program) -> Kernel:
  return Kernel(key, "disk", _install(key, program))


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
      program.zeroed_bytes,
      min(program.max_workers, _MAX_CALL_BYTES // max(program.arena_bytes, 1)),
      program.collective,
    )
    _recent.append(handle)
    return handle
