"""Rules for reductions."""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend.lowering import Context, rule

KINDS = {
  "sum": "add",
  "prod": "mul",
  **{kind: kind for kind in ("min", "max", "and", "or", "xor")},
}


def widened(b: Builder, x: ir.Value) -> ir.Value:
  """`x` in a type fit to accumulate in."""
  return b.convert(x, dtypes.F32) if x.dtype.is_float and x.dtype.bits < 32 else x


def place_type(count: int) -> dtypes.DType:
  """The narrower of the index types that holds every number up to `count`."""
  return dtypes.I32 if count <= dtypes.I32.limits[1] else dtypes.I64


@rule(*(f"reduce_{name}" for name in KINDS), ignores="out_sharding")
def _reduce(ctx: Context, x: ir.Value, *, axes: Sequence[int]) -> ir.Value:
  kind = KINDS[ctx.eqn.primitive.name.removeprefix("reduce_")]
  return ctx.b.convert(ctx.b.reduce(kind, widened(ctx.b, x), axes), x.dtype)


@rule("argmin", "argmax", ignores="index_dtype")
def _arg_extreme(ctx: Context, x: ir.Value, *, axes: Sequence[int]) -> ir.Value:
  """The first extreme element, where a NaN beats every number."""
  b, (axis,), x = ctx.b, axes, widened(ctx.b, x)
  n = x.shape[axis]
  best = b.reduce(ctx.eqn.primitive.name.removeprefix("arg"), x, axes)
  hit = b.apply("eq", x, b.broadcast(best, x.shape, [d for d in range(x.rank) if d != axis]))
  if x.dtype.is_float:
    hit = b.apply("or", hit, b.apply("ne", x, x))
  first = b.reduce("min", b.select(hit, b.iota(x.shape, axis, place_type(n)), n), axes)
  return b.convert(first, ctx.out.dtype)
