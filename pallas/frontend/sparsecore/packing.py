"""Rules that pack two vectors into one of half the width, and back."""

from typing import Any

from smalti.mosaic import ir
from smalti.pallas.frontend import avals, bit_fields
from smalti.pallas.frontend.lowering import Context, rule


def _interleaves(format: Any) -> bool:
  """Whether the two vectors take turns. Otherwise the second follows the first."""
  if format.name not in ("INTERLEAVED", "COMPRESSED"):
    raise avals.Unsupported(f"the format {format.name} is not supported")
  return format.name == "INTERLEAVED"


@rule("pack", ignores="preferred_element_type")
def _pack(ctx: Context, *halves: ir.Value, format: Any) -> ir.Value:
  b, out = ctx.b, ctx.out
  first, second = (b.convert(x, out.dtype) for x in halves)
  if not _interleaves(format):
    return b.reshape(b.concatenate([first, second], 0), out.shape)
  pairs = (first.size, 2)
  is_first = b.apply("eq", b.iota(pairs, 1), 0)
  return b.reshape(
    b.select(is_first, *(b.broadcast(x, pairs, [0]) for x in (first, second))), out.shape
  )


@rule("unpack", ignores="preferred_element_type")
def _unpack(ctx: Context, x: ir.Value, *, format: Any) -> list[ir.Value]:
  b, out = ctx.b, ctx.out
  second, step = (1, 2) if _interleaves(format) else (x.size // 2, 1)
  flat = b.reshape(x, (x.size,))
  return [b.convert(b.slice(flat, [i], out.shape, ((0, step),)), out.dtype) for i in (0, second)]


@rule("sc_bitcast", ignores="dtype")
def _bitcast(ctx: Context, x: ir.Value) -> ir.Value:
  return bit_fields.bitcast(ctx.b, x, ctx.out.dtype, x.rank - 1)
