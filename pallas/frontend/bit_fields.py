"""Packs narrow elements into words and takes them out again, lowest bits first."""

import functools
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder, Index
from smalti.pallas.frontend import avals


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


def _shift(b: Builder, index: Index, width: int, word: dtypes.DType) -> ir.Value:
  return b.convert(b.mul(index, width), word)


def pack(b: Builder, parts: Sequence[ir.Value], dtype: dtypes.DType) -> ir.Value:
  """Each element is made of the corresponding elements of `parts`."""
  word, fields = dtypes.unsigned(dtype.bits), [_bits(b, part) for part in parts]
  shifted = [b.apply("shl", b.convert(x, word), i * x.dtype.bits) for i, x in enumerate(fields)]
  return b.bitcast(functools.reduce(functools.partial(b.apply, "or"), shifted), dtype)


def insert(b: Builder, words: ir.Value, index: Index, x: ir.Value) -> ir.Value:
  """`words` with `x` as the part of each that `index` counts to."""
  word, field = dtypes.unsigned(words.dtype.bits), _bits(b, x)
  shift = _shift(b, index, field.dtype.bits, word)
  ones, placed = (
    b.apply("shl", b.convert(part, word), shift) for part in (b.const(-1, field.dtype), field)
  )
  others = b.apply("and", _bits(b, words), b.apply("not", ones))
  return b.bitcast(b.apply("or", others, placed), words.dtype)


def unpack(b: Builder, x: ir.Value, index: Index, dtype: dtypes.DType) -> ir.Value:
  """The part of each element that `index` counts to."""
  bits, width = _bits(b, x), 8 if dtype is dtypes.BOOL else dtype.bits
  shift = _shift(b, index, width, bits.dtype)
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
