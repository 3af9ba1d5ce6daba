"""Makes the refs that a program passes to its kernels mean on the CPU what they do on a chip."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import subjaxprs
from jax.interpreters import mlir

from smalti.pallas.compat import jaxprs, launches, patches
from smalti.pallas.frontend import avals
from smalti.pallas.integration import settings, virtual_chip


def install() -> None:
  patches.PIN_LOWERING.wrap(_lower_pin)
  patches.PINNED_TYPE.wrap(_pinned_type)
  patches.KERNEL_DISCHARGE.wrap(_discharge)


def _applies() -> bool:
  """Types and discharge are decided with no regard to the platform being lowered for."""
  return settings.current() is not None and virtual_chip.real_platform(jax.devices()[0]) == "cpu"


# The CPU's XLA cannot pin a buffer, so it stays a plain array. A kernel must alias a pinned
# operand to a result, and so still works in place.


def _lower_pin(original: Callable[..., Any], ctx: Any, x: Any, **params: Any) -> Sequence[Any]:
  return [x] if _applies() else original(ctx, x, **params)


def _pinned_type(original: Callable[..., Any], aval: avals.Aval) -> Any:
  if not _applies():
    return original(aval)
  return mlir.ir_type_handlers[type(aval.inner_aval)](aval.inner_aval)


def _discharge(original: Callable[..., Any], *args: Any, **params: Any) -> Any:
  """Makes results of the refs that a kernel changes without telling JAX.

  A chip changes those in place. Here only a result reaches the next kernel.
  """

  def declared(jaxpr: Any) -> Any:
    hides_writes = _hides_writes(jaxpr)
    changed = [
      var
      for var, aval in zip(jaxpr.invars, launches.discharged_avals(args))
      if avals.is_ref(aval) and (hides_writes or avals.is_semaphore(aval.dtype))
    ]
    return jaxprs.declaring_writes(jaxpr, changed)

  if _applies():
    params["jaxprs"] = tuple(map(declared, params["jaxprs"]))
  return original(*args, **params)


def _hides_writes(jaxpr: Any) -> bool:
  own = any(eqn.params.get("_unsafe_no_write_effect") for eqn in jaxpr.eqns)
  return own or any(map(_hides_writes, subjaxprs(jaxpr)))
