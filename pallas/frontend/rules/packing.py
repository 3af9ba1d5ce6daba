"""Rules that see bits as another type, or pack narrow elements into words and unpack them."""

from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.pallas.frontend import avals, bit_fields
from smalti.pallas.frontend.lowering import Context, rule


@rule("bitcast", ignores="ty")
def _bitcast(ctx: Context, x: ir.Value, *, dim: int = -2) -> ir.Value:
  return bit_fields.bitcast(ctx.b, x, ctx.out.dtype, dim % x.rank)


@rule("bitcast_convert_type", ignores="new_dtype")
def _bitcast_convert_type(ctx: Context, x: ir.Value) -> ir.Value:
  """A change of width adds or consumes a last dimension."""
  b, out = ctx.b, ctx.out
  if len(out.shape) > x.rank:
    x = b.reshape(x, (*x.shape, 1))
  return b.reshape(bit_fields.bitcast(b, x, out.dtype, x.rank - 1), out.shape)


@rule("pack_elementwise")
def _pack_elementwise(ctx: Context, *xs: ir.Value, packed_dtype: Any) -> ir.Value:
  narrow = avals.element_type(packed_dtype)
  return bit_fields.pack(ctx.b, [ctx.b.convert(x, narrow) for x in xs], ctx.out.dtype)


@rule("unpack_elementwise", ignores="unpacked_dtype")
def _unpack_elementwise(ctx: Context, x: ir.Value, *, index: int, packed_dtype: Any) -> ir.Value:
  """Only a TPU defines it. Its integers have no sign of their own, and all are sign-extended."""
  narrow = avals.element_type(packed_dtype)
  narrow = narrow if narrow.is_float else dtypes.ALL[f"int{narrow.bits}"]
  return ctx.b.convert(bit_fields.unpack(ctx.b, x, index, narrow), ctx.out.dtype)
