"""Rules for primitives that JAX itself defines by simpler ones, or that only wrap other code."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from smalti.mosaic import ir
from smalti.pallas.compat import decompositions
from smalti.pallas.frontend import avals
from smalti.pallas.frontend.lowering import Context, Lowered, rule, traced
from smalti.pallas.frontend.rules import composites, windows
from smalti.pallas.frontend.semantics import Target


@rule("custom_linear_solve", takes="const_lengths jaxprs")
@rule("linear_call", takes="callee transpose_thunk num_callee_consts num_res")
@rule("lu_pivots_to_permutation", takes="permutation_size")
@rule("remat_opt", takes="num_consts num_res fwd_jaxpr fun_jaxpr_thunk")
@rule("scaled_dot", takes="dimension_numbers preferred_element_type")
@rule("select_and_gather_add", takes=f"select_prim {windows.GEOMETRY}")
@rule("symmetric_product", takes="alpha beta")
@rule("tridiagonal_solve", takes="perturb_singular")
def _as_jax_lowers_it(ctx: Context, *args: Lowered, **params: Any) -> Any:
  """JAX's portable lowering of each of these is `lower_fun` of a JAX function."""
  function = decompositions.lowered_as(ctx.eqn.primitive)
  return ctx.trace(functools.partial(function, **params), *args)


@rule("cholesky_update", "lu", "philox2x32", "threefry4x32")
def _as_jax_lowers_it_without_parameters(ctx: Context, *args: Lowered) -> Any:
  return _as_jax_lowers_it(ctx, *args)


@rule("sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi", "atan2pi", "exp2m1", "log2p1")
def _as_jax_computes_it(ctx: Context, *xs: ir.Value) -> ir.Value:
  """JAX's lowering of each of these is a partial application to a function of f32 or f64."""
  return ctx.trace(composites.at_least_f32(decompositions.computed_by(ctx.eqn.primitive)), *xs)


@traced("einshape_lo", ignores="assert_is_tile_preserving")
def _einshape(x: jax.Array, *, equation: str, sizes: Any) -> jax.Array:
  return decompositions.einshape(equation, x, **dict(sizes))


@traced(
  "ragged_dot_general",
  takes="ragged_dot_dimension_numbers precision preferred_element_type group_offset",
  ignores="out_sharding reduction_order",
)
def _ragged_dot(*args: Any, **params: Any) -> jax.Array:
  return decompositions.ragged_dot_general(*args, **params)


@rule("custom_fusion", ignores="eval_rule pull_block_spec_rule push_block_spec_rule")
def _custom_fusion(
  ctx: Context,
  *args: Lowered,
  jaxpr: Any,
  num_consts: int,
  pallas_jaxpr: Any,
  pallas_num_consts: int,
) -> Sequence[Lowered]:
  """Its author may give a second definition, for use inside kernels."""
  if pallas_jaxpr is not None:
    return ctx.lower(pallas_jaxpr, *args[num_consts:])
  return ctx.lower(jaxpr, *args[:num_consts], *args[num_consts + pallas_num_consts :])


@rule("xla_metadata_value", "layout_constraint", "tie", ignores="xla_metadata_kvs layout")
def _last_operand(ctx: Context, *xs: Lowered) -> Lowered:
  return xs[-1]


# The platforms whose branch each target takes, the first for choice. None is `default`.
_PLATFORMS: dict[Target, tuple[str | None, ...]] = {
  Target.MOSAIC_TPU: ("mosaic", None),
  Target.MOSAIC_GPU: ("cuda", None, "cpu"),
  Target.TRITON: ("cuda", None, "cpu"),
  Target.CPU: ("cpu", None, "mosaic"),
}


@rule("platform_index")
def _platform_index(ctx: Context, *, platforms: Sequence[Sequence[str] | None]) -> ir.Value:
  wanted = _PLATFORMS.get(ctx.semantics.target, ("cpu", None))  # Interpreters run on the CPU.
  for name in wanted:
    for index, names in enumerate(platforms):
      if name is None if names is None else name in names:
        return ctx.b.const(index, ctx.out.dtype)
  raise avals.Unsupported(f"it has no branch for `{wanted[0]}`, and no default")
