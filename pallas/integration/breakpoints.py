"""Lets `jax.debug.breakpoint` stand in a kernel.

It passes the traced variables of every frame to the debugger. Those of the frames around the kernel
would be constants that the kernel has captured, which JAX refuses. So they show only their types.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from smalti.pallas.compat import debugging, patches
from smalti.pallas.integration import settings


def install() -> None:
  patches.DEBUGGER_FRAMES.wrap(_frame_for_debugger)


def _frame_for_debugger(original: Callable[..., Any], info: inspect.FrameInfo) -> Any:
  shown, inner = original(info), inspect.currentframe()
  while settings.is_on() and inner is not None and inner is not info.frame:
    if debugging.traces_a_kernel(inner):
      return jax.tree.map(jax.typeof, shown)  # Its leaves are its tracers.
    inner = inner.f_back
  return shown
