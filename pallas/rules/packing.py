"""Rules that pack narrow elements into words and take them out again, lowest bits first."""

import functools
from collections.abc import Sequence
from typing import Any

from smalti.mosaic import dtypes, ir
from smalti.mosaic.builder import Builder
from smalti.pallas import avals
from smalti.pallas.lowering import Context, rule


def _bits(b: Builder, x: ir.Value) -> ir.Value:
  """`x` as unsigned integers. JAX counts a bool as a byte."""
  if x.dtype is dtypes.BOOL:
    return b.convert(x, dtypes.U8)
  return b.bitcast(x, dtypes.unsigned(x.dtype.bits))


def _from_bits(b: Builder, bits: ir.Value, dtype: dtypes.DType) -> ir.Value:
  """The low bits of each integer, seen as `dtype`."""
  if dtype is dtypes.BOOL:
    return b.convert(b.convert(bits, dtypes.U8), dtype)
  return b.bitcast(b.convert(bits, dtypes.unsigned(dtype.bits)), dtype)


def pack(b: Builder, parts: Sequence[ir.Value], dtype: dtypes.DType) -> ir.Value:
  """Each element is made of the corresponding elements of `parts`."""
  word, fields = dtypes.unsigned(dtype.bits), [_bits(b, part) for part in parts]
  shifted = [b.apply("shl", b.convert(x, word), i * x.dtype.bits) for i, x in enumerate(fields)]
  return b.bitcast(functools.reduce(functools.partial(b.apply, "or"), shifted), dtype)


def unpack(b: Builder, x: ir.Value, index: ir.Value | int, dtype: dtypes.DType) -> ir.Value:
  """The part of each element that `index` counts to."""
  bits, width = _bits(b, x), 8 if dtype is dtypes.BOOL else dtype.bits
  shift = index * width if isinstance(index, int) else b.convert(b.mul(index, width), bits.dtype)
  return _from_bits(b, b.apply("shr_logical", bits, shift), dtype)


def bitcast(b: Builder, x: ir.Value, dtype: dtypes.DType, dim: int) -> ir.Value:
  """`x` as `dtype`. Where the widths differ, neighbours along `dim` share a word."""
  old, new = (8 if t is dtypes.BOOL else t.bits for t in (x.dtype, dtype))
  if old == new:
    return x if x.dtype is dtype else _from_bits(b, _bits(b, x), dtype)
  if max(old, new) % min(old, new):
    raise avals.Unsupported(f"a whole number of {x.dtype} does not make up {dtype}")
  before, n, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
  if old < new:
    count = new // old
    axes = tuple((d, count if d == dim else 1) for d in range(x.rank))
    starts = [[i * (d == dim) for d in range(x.rank)] for i in range(count)]
    return pack(b, [b.slice(x, at, (*before, n // count, *after), axes) for at in starts], dtype)
  spread = (*before, n, old // new, *after)
  words = b.broadcast(x, spread, [d + (d > dim) for d in range(x.rank)])
  parts = unpack(b, words, b.iota(spread, dim + 1), dtype)
  return b.reshape(parts, (*before, n * old // new, *after))


@rule("bitcast")
def _bitcast(ctx: Context, x: ir.Value, *, dim: int, **_: Any) -> ir.Value:
  return bitcast(ctx.b, x, ctx.out.dtype, dim)


@rule("bitcast_convert_type")
def _bitcast_convert_type(ctx: Context, x: ir.Value, **_: Any) -> ir.Value:
  """A change of width adds or consumes a last dimension."""
  b, out = ctx.b, ctx.out
  if len(out.shape) > x.rank:
    x = b.reshape(x, (*x.shape, 1))
  return b.reshape(bitcast(b, x, out.dtype, x.rank - 1), out.shape)


@rule("pack_elementwise")
def _pack_elementwise(ctx: Context, *xs: ir.Value, packed_dtype: Any) -> ir.Value:
  narrow = avals.element_type(packed_dtype)
  return pack(ctx.b, [ctx.b.convert(x, narrow) for x in xs], ctx.out.dtype)


@rule("unpack_elementwise")
def _unpack_elementwise(
  ctx: Context, x: ir.Value, *, index: int, packed_dtype: Any, **_: Any
) -> ir.Value:
  return ctx.b.convert(unpack(ctx.b, x, index, avals.element_type(packed_dtype)), ctx.out.dtype)
