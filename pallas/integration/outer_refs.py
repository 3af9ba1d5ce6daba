"""Makes the refs that a program passes to its kernels mean on the CPU what they do on a chip."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from smalti.pallas.compat.jax_internals import (
  discharge,
  jax_core,
  mlir,
  mpmd,
  state_primitives,
  state_types,
)
from smalti.pallas.frontend import avals
from smalti.pallas.integration import settings, virtual_chip


def install() -> None:
  for primitive in state_primitives.pin_p, state_primitives.unpin_p:
    lower = functools.partial(_lower_pin, mlir._lowerings[primitive].rule)
    mlir.register_lowering(primitive, lower, platform="cpu")
  _wrap(mlir.ir_type_handlers, state_types.AbstractLinVal, _pinned_type)
  _wrap(discharge._discharge_rules, mpmd.mpmd_map_p, _discharge)


def _wrap(table: dict[Any, Any], key: Any, wrapper: Callable[..., Any]) -> None:
  table[key] = functools.partial(wrapper, table[key])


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


def _discharge(
  original: Callable[..., Any], ctx: Any, *args: Any, jaxprs: Any, **params: Any
) -> Any:
  """Makes results of the refs that a kernel changes without telling JAX.

  A chip changes those in place. Here only a result reaches the next kernel.
  """

  def declared(jaxpr: Any) -> Any:
    hides_writes = _hides_writes(jaxpr)
    changed = {
      state_types.WriteEffect(var)
      for var, aval in zip(jaxpr.invars, ctx.in_avals)
      if avals.is_ref(aval) and (hides_writes or avals.is_semaphore(aval.dtype))
    }
    return jaxpr.replace(effects={*jaxpr.effects, *changed}) if changed else jaxpr

  return original(
    ctx, *args, jaxprs=tuple(map(declared, jaxprs)) if _applies() else jaxprs, **params
  )


def _hides_writes(jaxpr: Any) -> bool:
  own = any(eqn.params.get("_unsafe_no_write_effect") for eqn in jaxpr.eqns)
  return own or any(map(_hides_writes, jax_core.subjaxprs(jaxpr)))
