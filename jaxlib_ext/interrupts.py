"""Decides what Ctrl-C does to running kernels, and has it surface as `KeyboardInterrupt`."""

import atexit
import signal
import sys
import threading
from typing import Any

from smalti.jaxlib_ext.runtime import _runtime

# Python 3.11 has none. There the call raises the kernel's error, and `KeyboardInterrupt` follows.
_monitoring: Any = getattr(sys, "monitoring", None)
_TOOL = 4  # No kind of tool has a claim to this id.
_lock = threading.RLock()


def install() -> None:
  _runtime.set_interrupt_policy(_stops_kernels)
  atexit.register(_runtime.set_interrupt_policy, None)


def _stops_kernels(handler_raised: bool) -> bool:
  """A program whose own handler returns means to go on, and keeps the work that is in flight."""
  if _monitoring:
    _watch_next_exception()
  return handler_raised or signal.getsignal(signal.SIGINT) is signal.default_int_handler


def _watch_next_exception() -> None:
  """Has the main thread call `_on_raise` with its next exception, for two reasons.

  Python handles a signal only as it calls a function or repeats a loop, so a stopped kernel's error
  would first unwind past `except KeyboardInterrupt`. With this call the signal's exception takes
  its place. And a kernel on another thread cannot tell yet whether the handler will raise.
  """
  with _lock:
    if _monitoring.get_tool(_TOOL) is None:
      _monitoring.use_tool_id(_TOOL, "smalti")
      _monitoring.register_callback(_TOOL, _monitoring.events.RAISE, _on_raise)
      _monitoring.set_events(_TOOL, _monitoring.events.RAISE)


def _on_raise(code: Any, offset: int, exception: BaseException) -> None:
  if threading.current_thread() is threading.main_thread():
    if isinstance(exception, (KeyboardInterrupt, SystemExit)):
      _runtime.stop_signalled_kernels()
    with _lock:
      _monitoring.set_events(_TOOL, _monitoring.events.NO_EVENTS)
      _monitoring.register_callback(_TOOL, _monitoring.events.RAISE, None)
      _monitoring.free_tool_id(_TOOL)
