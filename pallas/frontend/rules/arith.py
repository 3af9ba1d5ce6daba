"""Operations as MLIR's `arith` dialect defines them. JAX lowers to it for every chip."""

from smalti.mosaic import ir
from smalti.mosaic.ir.builder import Builder
from smalti.mosaic.ir.fills import Fill
from smalti.pallas.frontend.lowering import Context


def poison_where(b: Builder, undefined: ir.Value, x: ir.Value) -> ir.Value:
  return b.select(undefined, Fill.POISON.of(x.dtype), x)


def divide(ctx: Context, x: ir.Value, y: ir.Value) -> ir.Value:
  """The rule for `div` and `rem`. Of integers, they are undefined by zero and on overflow."""
  b, result = ctx.b, ctx.lower_commonly(x, y)
  if x.dtype.is_float:
    return result
  undefined = b.apply("eq", y, 0)
  if x.dtype.kind == "int" and ctx.eqn.primitive.name == "div":
    overflows = b.all([b.apply("eq", y, -1), b.apply("eq", x, x.dtype.limits[0])])
    undefined = b.apply("or", undefined, overflows)
  return poison_where(b, undefined, result)


def shift(ctx: Context, x: ir.Value, count: ir.Value) -> ir.Value:
  """The rule for shifts, which are undefined unless the count is below the width."""
  b, most = ctx.b, min(x.dtype.bits - 1, x.dtype.limits[1])
  undefined = b.apply("or", b.apply("lt", count, 0), b.apply("gt", count, most))
  return poison_where(b, undefined, ctx.lower_commonly(x, count))


def subtract_from_zero(ctx: Context, x: ir.Value) -> ir.Value:
  """A rule for `neg`, under which both zeros give +0."""
  return ctx.b.sub(0, x) if x.dtype.is_float else ctx.lower_commonly(x)
