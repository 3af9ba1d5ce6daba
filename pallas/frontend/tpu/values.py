"""Rules for the operations to which JAX's TPU lowering gives a meaning other than `jax.lax`'s.

Where that lowering refuses an equation, the chip has no answer, and the common rule gives lax's.
"""

import functools
from typing import Any

from jax import lax

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import lowering
from smalti.pallas.frontend.lowering import Context
from smalti.pallas.frontend.rules import arith
from smalti.pallas.frontend.semantics import Target

rule = functools.partial(lowering.rule, dialect=Target.MOSAIC_TPU)


rule("div", "rem")(arith.divide)
rule("shift_left", "shift_right_arithmetic", "shift_right_logical")(arith.shift)
rule("neg")(arith.subtract_from_zero)


@rule("reciprocal")
def _reciprocal(ctx: Context, x: ir.Value, *, approx: bool, full_range: bool = True) -> ir.Value:
  """Without `full_range`, the approximation is undefined where it or its operand is infinite."""
  b, result = ctx.b, ctx.lower_commonly(x)
  if full_range or not approx:
    return result
  in_range = b.all([b.apply("is_finite", x), b.apply("is_finite", result)])
  return arith.poison_where(b, b.apply("not", in_range), result)


@rule("select_n")
def _select(ctx: Context, which: ir.Value, *cases: ir.Value) -> ir.Value:
  """Of two cases, any number but zero chooses the second."""
  if len(cases) == 2 and which.dtype is not dtypes.BOOL:
    which = ctx.b.apply("ne", which, 0)
  return ctx.lower_commonly(which, *cases)


@rule("gather", ignores="fill_value indices_are_sorted unique_indices out_sharding")
def _gather(
  ctx: Context,
  x: ir.Value,
  indices: ir.Value,
  *,
  dimension_numbers: lax.GatherDimensionNumbers,
  slice_sizes: Any,
  mode: lax.GatherScatterMode,
) -> ir.Value:
  """A `take_along_axis` takes its indices modulo the axis's size, and so never fills."""
  b, numbers, rank = ctx.b, dimension_numbers, len(slice_sizes)
  along_an_axis = (
    indices.shape == (*ctx.out_avals[0].shape, 1)
    and indices.rank == rank + 1
    and set(slice_sizes) == {1}
    and len(numbers.operand_batching_dims) == rank - 1
    and numbers.operand_batching_dims == numbers.start_indices_batching_dims
    and numbers.collapsed_slice_dims == numbers.start_index_map
  )
  if along_an_axis and mode != lax.GatherScatterMode.CLIP:
    indices = _modulo(b, indices, x.shape[numbers.start_index_map[0]])
  return ctx.lower_commonly(x, indices)


def _modulo(b: Builder, x: ir.Value, size: int) -> ir.Value:
  """From 0 to below `size`, whatever the sign of `x`."""
  if size > x.dtype.limits[1]:
    x = b.index(x)
  if size.bit_count() == 1:
    return b.apply("and", x, size - 1)
  rest = b.apply("rem", x, size)
  return b.select(b.apply("lt", rest, 0), b.add(rest, size), rest)
