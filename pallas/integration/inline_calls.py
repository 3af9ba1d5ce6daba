"""Has JAX lower each `pallas_call` where it stands, in modules that Smalti compiles kernels for.

JAX lowers like calls once, as a function, in which a rule cannot see that an operand is a
broadcast. It can only be told not to by primitive, which would slow every other platform too.
"""

import contextvars
import functools
from typing import Any

from smalti.pallas.compat.jax_internals import mlir, pallas_call
from smalti.pallas.integration import settings

_for_cpu = contextvars.ContextVar("for_cpu", default=False)  # Of the module being lowered.


class _Uncacheable(set[Any]):
  def __contains__(self, primitive: object) -> bool:
    if primitive is pallas_call.pallas_call_p and _for_cpu.get():
      return settings.current() is not None
    return super().__contains__(primitive)


def install() -> None:
  lower_module = mlir.lower_jaxpr_to_module

  @functools.wraps(lower_module)
  def noting_platform(*args: Any, **options: Any) -> Any:
    token = _for_cpu.set("cpu" in options["platforms"])
    try:
      return lower_module(*args, **options)
    finally:
      _for_cpu.reset(token)

  mlir.lower_jaxpr_to_module = noting_platform
  mlir._uncacheable_primitives = _Uncacheable(mlir._uncacheable_primitives)
