"""The rule for `dot_general`, which any dimension numbers reduce to a batched matrix product."""

import math
from collections.abc import Sequence
from typing import Any

from jax import lax

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import decompositions
from smalti.pallas.frontend import avals
from smalti.pallas.frontend import precision as precisions
from smalti.pallas.frontend.lowering import Context, rule


def accumulator_type(*types: dtypes.DType) -> dtypes.DType:
  wide = any(t.bits == 64 for t in types)
  if any(t.is_float for t in types):
    return dtypes.F64 if dtypes.F64 in types else dtypes.F32
  return dtypes.I64 if wide else dtypes.I32


def _as_matrices(b: Builder, x: ir.Value, batch: Sequence[int], *sides: Sequence[int]) -> ir.Value:
  shape = [*(x.shape[d] for d in batch), *(math.prod(x.shape[d] for d in side) for side in sides)]
  return b.reshape(b.transpose(x, [*batch, *sides[0], *sides[1]]), shape)


def _rounded_for(ctx: Context, algorithm: Any, lhs: ir.Value, rhs: ir.Value) -> list[ir.Value]:
  """The operands in the types that an algorithm names. A mere precision never lowers them."""
  if not isinstance(algorithm, (lax.DotAlgorithm, lax.DotAlgorithmPreset)):
    return [lhs, rhs]
  if getattr(algorithm, "num_primitive_operations", 1) > 1:  # Each is a sum of narrow terms.
    return [lhs, rhs]
  given = [aval.dtype for aval in (*ctx.in_avals, *ctx.out_avals)]
  types = decompositions.dot_algorithm_types(algorithm, *given)
  return [ctx.b.convert(x, avals.element_type(t)) for x, t in zip((lhs, rhs), types)]


@rule("dot_general", ignores="preferred_element_type out_sharding")
def _dot_general(
  ctx: Context, lhs: ir.Value, rhs: ir.Value, *, dimension_numbers: Any, precision: Any
) -> ir.Value:
  b, out = ctx.b, ctx.out
  lhs, rhs = _rounded_for(ctx, precision, lhs, rhs)
  (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
  rows = [d for d in range(lhs.rank) if d not in (*lhs_summed, *lhs_batch)]
  columns = [d for d in range(rhs.rank) if d not in (*rhs_summed, *rhs_batch)]
  product = precisions.dot(
    b,
    ctx.semantics,
    _as_matrices(b, lhs, lhs_batch, rows, lhs_summed),
    _as_matrices(b, rhs, rhs_batch, rhs_summed, columns),
    accumulator_type(lhs.dtype, rhs.dtype, out.dtype),
    precision,
  )
  return b.convert(b.reshape(product, out.shape), out.dtype)
