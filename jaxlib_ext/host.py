"""Python's side of a kernel's prints and callbacks. runtime/host.h has the other."""

import atexit
import concurrent.futures
import functools
import secrets
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from smalti.jaxlib_ext.runtime import _runtime

# From the bytes of the arguments to those of the results.
Callback = Callable[[bytes], bytes]

_PRINT = -1
_tables: weakref.WeakValueDictionary[int, "Table"] = weakref.WeakValueDictionary()
_thread = threading.local()


class Table:
  """The callbacks of one kernel. The runtime finds it by `id`, for as long as it is kept."""

  def __init__(self, callbacks: Sequence[Callback]) -> None:
    self._callbacks = callbacks
    # Random, so that an executable from a cache cannot find another's callbacks.
    self.id = 1 + secrets.randbits(62)
    _tables[self.id] = self
    if callbacks:
      _trampoline()

  def __call__(self, index: int, arguments: bytes) -> bytes:
    return _as_host_callback(functools.partial(self._callbacks[index], arguments))


def install() -> None:
  _runtime.set_host_function(_call)
  atexit.register(_runtime.set_host_function, None)


def _call(table: int, index: int, data: bytes) -> bytes | str:
  try:
    if index != _PRINT:
      return _tables[table](index, data)
    print(data.decode(errors="replace"), end="", file=sys.stdout, flush=True)
    return b""
  except BaseException as error:
    if not isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
      raise  # Such as KeyboardInterrupt, which the runtime raises again at the kernel's call.
    return traceback.format_exc().encode(errors="backslashreplace").decode()


def _as_host_callback(function: Callable[[], bytes]) -> bytes:
  """Runs `function` on this thread, inside a callback of JAX's own.

  XLA runs the JAX code in such a callback on the spot. Otherwise it would queue it for its threads,
  which may all be inside kernels that wait for the result.
  """
  _thread.job = job = _Job(function)
  _trampoline()()
  return job.outcome.result(timeout=0)


class _Job:
  def __init__(self, function: Callable[[], bytes]) -> None:
    self.function = function
    self.outcome: concurrent.futures.Future[bytes] = concurrent.futures.Future()


def _run_job() -> None:
  job = vars(_thread).pop("job")
  try:
    job.outcome.set_result(job.function())
  except BaseException as error:
    job.outcome.set_exception(error)


@functools.cache
def _trampoline() -> Any:
  """A program that calls `_run_job`. It is so cheap that XLA runs it on the caller's thread."""

  def compile() -> Any:
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
      return jax.jit(lambda: jax.debug.callback(_run_job)).lower().compile()

  with concurrent.futures.ThreadPoolExecutor(1) as fresh:  # Outside the caller's traces and meshes.
    return fresh.submit(compile).result()
