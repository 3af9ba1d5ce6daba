"""Has JAX lower each `pallas_call` where it stands, in modules that Smalti compiles kernels for.

JAX lowers like calls once, as a function, in which a rule cannot see that an operand is a
broadcast. It can only be told not to by primitive, which would slow every other platform too.
"""

import contextvars
from collections.abc import Callable
from typing import Any

from smalti.pallas.compat import launches, patches
from smalti.pallas.integration import settings, variables

_for_cpu = contextvars.ContextVar("for_cpu", default=False)  # Of the module being lowered.


class _Uncacheable:
  """JAX's set of such primitives, and `pallas_call`."""

  def __init__(self, original: set[Any]):
    self._original, self.add = original, original.add

  def __contains__(self, primitive: object) -> bool:
    if primitive is launches.GRID_CALL and _for_cpu.get():
      return settings.current() is not None
    return primitive in self._original


def _noting_platform(lower_module: Callable[..., Any], *args: Any, **options: Any) -> Any:
  with variables.bound(_for_cpu, "cpu" in options["platforms"]):
    return lower_module(*args, **options)


def install() -> None:
  patches.MODULE_LOWERING.wrap(_noting_platform)
  patches.UNCACHED_PRIMITIVES.apply(lambda _, original: _Uncacheable(original))
