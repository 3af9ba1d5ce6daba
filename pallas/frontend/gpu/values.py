"""Rules for the operations to which Mosaic GPU gives a meaning other than `jax.lax`'s.

Where JAX's lowering refuses an equation, the chip has no answer, and the common rule gives lax's.
"""

import functools

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, ops
from smalti.pallas.frontend import lowering
from smalti.pallas.frontend.gpu import conversions
from smalti.pallas.frontend.gpu.threads import Thread
from smalti.pallas.frontend.lowering import Context
from smalti.pallas.frontend.rules import arith
from smalti.pallas.frontend.semantics import Target

rule = functools.partial(lowering.rule, dialect=Target.MOSAIC_GPU)

SHIFTS = "shift_left", "shift_right_arithmetic", "shift_right_logical"


@rule(*SHIFTS)
def shift(ctx: Context, x: ir.Value, count: ir.Value) -> ir.Value:
  """PTX shifts out every bit as lax does, but LLVM leaves a constant count that large undefined."""
  return ctx.lower_commonly(x, count) if count.known is None else arith.shift(ctx, x, count)


@rule("div", "rem")
def _divide(ctx: Context, x: ir.Value, y: ir.Value) -> ir.Value:
  b, result = ctx.b, arith.divide(ctx, x, y)
  if ctx.eqn.primitive.name == "rem" or not _is_scale(y):
    return result
  # The least scale is a subnormal f32, which arithmetic takes for zero. Blocks of zeros get it.
  if y.dtype is conversions.E8M0:
    inverse = b.bitcast(b.sub(254, b.bitcast(y, dtypes.U8)), y.dtype)
    return b.select(b.apply("eq", x, 1), inverse, result)
  is_least = b.apply("eq", b.bitcast(b.convert(y, dtypes.F32), dtypes.U32), conversions.LEAST_SCALE)
  return b.select(is_least, b.mul(x, 2.0**127), result)


def _is_scale(x: ir.Value) -> bool:
  """Whether the elements of `x` are those of an array of E8M0, in a type that has their range."""
  while x.dtype in (dtypes.F32, dtypes.BF16):
    if isinstance(x.op, ops.Derived):
      x = x.op.source
    elif conversion := ops.computing(x, "convert"):
      x = conversion.args[0]
    else:
      return False
  return x.dtype is conversions.E8M0


@rule("sign")
def _sign(ctx: Context, x: ir.Value) -> ir.Value:
  """Of a float it is the sign bit, even a NaN's, and both zeros give +0."""
  if not x.dtype.is_float or x.dtype.bits < 16:
    return ctx.lower_commonly(x)
  b = ctx.b
  negative = b.apply("lt", b.bitcast(x, dtypes.ALL[f"int{x.dtype.bits}"]), 0)
  return b.select(b.apply("eq", x, 0), 0, b.select(negative, b.const(-1, x.dtype), 1))


@rule("convert_element_type", ignores="new_dtype weak_type sharding")
def _convert(ctx: Context, x: ir.Value) -> ir.Value:
  b, dtype, by_lane = ctx.b, ctx.out.dtype, Thread.of(ctx).launch.lane_semantics
  # Registers hold whole bytes, so JAX converts to bool only a scalar, or eight bytes at a time.
  if dtype is dtypes.BOOL and (x.dtype.bits == 8 if x.is_array else not by_lane):
    if x.dtype.is_integer:  # It is truncated, as any wider integer is.
      return b.apply("ne", b.apply("and", x, 1), 0)
    if x.dtype.bits > 8:
      return b.apply("ge", x, 1)
  if by_lane and x.dtype.is_float and dtype.is_integer and dtype.bits == 8:
    x = b.convert(x, dtypes.ALL[f"{dtype.kind}16"])  # PTX saturates to these, and then it wraps.
  return conversions.convert(b, x, dtype)
