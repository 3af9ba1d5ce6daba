"""Rules for primitives that JAX itself defines by simpler ones, or that only wrap other code."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import jax

from smalti.mosaic import ir
from smalti.pallas.compat.jax_internals import einshape, lax_primitives, mlir
from smalti.pallas.frontend import avals
from smalti.pallas.frontend.lowering import Context, Lowered, rule, traced
from smalti.pallas.frontend.rules import composites


def _jax_rule(ctx: Context) -> Any:
  return mlir._lowerings[ctx.eqn.primitive].rule


@rule(
  "cholesky_update",
  "custom_linear_solve",
  "linear_call",
  "lu",
  "lu_pivots_to_permutation",
  "philox2x32",
  "remat_opt",
  "scaled_dot",
  "select_and_gather_add",
  "symmetric_product",
  "threefry4x32",
  "tridiagonal_solve",
)
def _as_jax_lowers_it(ctx: Context, *args: Lowered, **params: Any) -> Any:
  """JAX's portable lowering of each of these is `lower_fun` of a JAX function."""
  function = inspect.getclosurevars(_jax_rule(ctx)).nonlocals["fun"]
  return ctx.trace(functools.partial(function, **params), *args)


@rule("sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi", "atan2pi", "exp2m1", "log2p1")
def _as_jax_computes_it(ctx: Context, *xs: ir.Value) -> ir.Value:
  """JAX's lowering of each of these is a partial application to a function of f32 or f64."""
  return ctx.trace(composites.at_least_f32(_jax_rule(ctx).args[0]), *xs)


@traced("einshape_lo")
def _einshape(x: jax.Array, *, equation: str, sizes: Any, **_: Any) -> jax.Array:
  return einshape()._einshape(equation, x, **dict(sizes))


@traced("ragged_dot_general")
def _ragged_dot(*args: Any, reduction_order: Any = None, **params: Any) -> jax.Array:
  return lax_primitives._ragged_dot_general_impl(*args, **params)


@rule("custom_fusion")
def _custom_fusion(
  ctx: Context,
  *args: Lowered,
  jaxpr: Any,
  num_consts: int,
  pallas_jaxpr: Any,
  pallas_num_consts: int,
  **_: Any,
) -> Sequence[Lowered]:
  """Its author may give a second definition, for use inside kernels."""
  if pallas_jaxpr is not None:
    return ctx.lower(pallas_jaxpr, *args[num_consts:])
  return ctx.lower(jaxpr, *args[:num_consts], *args[num_consts + pallas_num_consts :])


@rule("xla_metadata_value", "layout_constraint", "tie")
def _last_operand(ctx: Context, *xs: Lowered, **_: Any) -> Lowered:
  return xs[-1]


# The branch that each kind of chip takes, then those that will do instead. None is `default`.
_PLATFORMS: dict[str, tuple[str | None, ...]] = {
  "tpu": ("mosaic", None, "tpu", "cpu"),
  "gpu": ("cuda", None, "cpu"),
  "host": ("cpu", None, "mosaic"),
}


@rule("platform_index")
def _platform_index(ctx: Context, *, platforms: Sequence[Sequence[str] | None]) -> ir.Value:
  chip = ctx.semantics.chip
  wanted = _PLATFORMS[chip.platform if chip else "host"]
  for name in wanted:
    for index, names in enumerate(platforms):
      if name is None if names is None else name in names:
        return ctx.b.const(index, ctx.out.dtype)
  raise avals.Unsupported(f"it has no branch for `{wanted[0]}`, and no default")
