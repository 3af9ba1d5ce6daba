"""Refs bitcast to another width. As on a TPU, a word packs neighbouring rows, the first lowest.

    rows of bf16   a0 a1 a2        rows of uint32   b0:a0 b1:a1 b2:a2
                   b0 b1 b2   <->                   d0:c0 d1:c1 d2:c2
                   c0 c1 c2
                   d0 d1 d2

Memory keeps the type that it was made with. Each class here shifts and masks what it loads from
strided views of that memory, so that accesses stay vector loads and stores.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from smalti.mosaic import ir
from smalti.mosaic.analysis.affine import Linear
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.pallas.frontend import bit_fields
from smalti.pallas.frontend.avals import Unsupported
from smalti.pallas.frontend.refs.core import Indexer, Rebase, Ref, Span, Strided, as_index

_T = TypeVar("_T")


def bitcast(b: Builder, ref: Ref, dtype: dtypes.DType) -> Ref:
  old, new, rows = ref.dtype.bits, dtype.bits, len(ref.shape) - 2
  if dtype is ref.dtype:
    return ref
  if old == new and isinstance(ref, Strided):
    return ref.bitcast(b, dtype)
  if isinstance(ref, Unpacked) and ref.dim == rows:
    return bitcast(b, ref.words, dtype)
  if old == new:
    return Packed(ref.parts if isinstance(ref, Packed) else [ref], dtype)
  if rows < 0 or max(old, new) % min(old, new) or dtypes.BOOL in (ref.dtype, dtype):
    raise Unsupported(f"a ref of {ir.Tile(ref.shape, ref.dtype)} cannot be bitcast to {dtype}")
  if new < old:
    return Unpacked(ref, dtype, rows)
  count, leading = new // old, [Span(0, n) for n in ref.sizes[:rows]]
  every = [Span(first, ref.shape[rows] // count, count) for first in range(count)]
  return Packed([ref.index(b, [*leading, span]) for span in every], dtype)


def _divisor(x: ir.Value, depth: int = 8) -> int:
  """A number that divides `x`, by its arithmetic or by its author's claim, but for wrapping."""
  op = ops.computing(x, "add", "sub", "mul", "convert") or x.made_by(ops.Annotate)
  if (
    x.known is not None
    or op is None
    or not depth
    or not all(v.dtype.is_integer for v in op.operands)
  ):
    return 1 if x.known is None else x.known
  divisors = [_divisor(operand, depth - 1) for operand in op.operands]
  if isinstance(op, ops.Annotate):
    return math.lcm(*divisors, *op.multiple_of)
  return math.prod(divisors) if op.kind == "mul" else math.gcd(*divisors)


class Packed(Ref):
  """Each word is made of the elements at its own index in all of `parts`."""

  def __init__(self, parts: Sequence[Ref], dtype: dtypes.DType) -> None:
    self.parts, self.dtype = parts, dtype
    self.take_geometry(parts[0])

  def _each(self, transform: Callable[[Ref], Ref]) -> Ref:
    return Packed([transform(part) for part in self.parts], self.dtype)

  def gather(self, b: Builder, indices: Sequence[ir.Value], shape: ir.Shape) -> ir.Value:
    return bit_fields.pack(b, [part.gather(b, indices, shape) for part in self.parts], self.dtype)

  def scatter(
    self, b: Builder, indices: Sequence[ir.Value], x: ir.Value, mask: ir.Value | None
  ) -> None:
    for slot, part in enumerate(self.parts):
      part.scatter(b, indices, bit_fields.unpack(b, x, slot, part.dtype), mask)

  def load(self, b: Builder) -> ir.Value:
    return bit_fields.pack(b, [part.load(b) for part in self.parts], self.dtype)

  def store(self, b: Builder, x: ir.Value, mask: ir.Value | None = None) -> None:
    for slot, part in enumerate(self.parts):
      part.store(b, bit_fields.unpack(b, x, slot, part.dtype), mask)

  def index(self, b: Builder, indexers: Sequence[Indexer]) -> Ref:
    return self._each(lambda part: part.index(b, indexers))

  def transpose(self, b: Builder, order: Sequence[int]) -> Ref:
    return self._each(lambda part: part.transpose(b, order))

  def reshape(self, b: Builder, shape: Sequence[int]) -> Ref:
    return self._each(lambda part: part.reshape(b, shape))

  def rebased(self, rebase: Rebase) -> Ref:
    return self._each(lambda part: part.rebased(rebase))


class Slot(Ref):
  """The same slot of each of `words`."""

  def __init__(self, words: Ref, slot: Index, dtype: dtypes.DType) -> None:
    self.words, self.slot, self.dtype = words, slot, dtype
    self.take_geometry(words)

  def gather(self, b: Builder, indices: Sequence[ir.Value], shape: ir.Shape) -> ir.Value:
    return bit_fields.unpack(b, self.words.gather(b, indices, shape), self.slot, self.dtype)

  def scatter(
    self, b: Builder, indices: Sequence[ir.Value], x: ir.Value, mask: ir.Value | None
  ) -> None:
    old = self.words.gather(b, indices, x.shape)
    self.words.scatter(b, indices, bit_fields.insert(b, old, self.slot, x), mask)

  def load(self, b: Builder) -> ir.Value:
    return bit_fields.unpack(b, self.words.load(b), self.slot, self.dtype)

  def store(self, b: Builder, x: ir.Value, mask: ir.Value | None = None) -> None:
    self.words.store(b, bit_fields.insert(b, self.words.load(b), self.slot, x), mask)

  def index(self, b: Builder, indexers: Sequence[Indexer]) -> Ref:
    return Slot(self.words.index(b, indexers), self.slot, self.dtype)

  def rebased(self, rebase: Rebase) -> Ref:
    return Slot(self.words.rebased(rebase), self.slot, self.dtype)


class Unpacked(Ref):
  """Along `dim`, each of `words` is `count` elements."""

  def __init__(self, words: Ref, dtype: dtypes.DType, dim: int) -> None:
    self.words, self.dtype, self.dim = words, dtype, dim
    self.count = words.dtype.bits // dtype.bits
    self.take_geometry(words)
    rows = words.shape[dim] * self.count
    self.shape = self._with_rows(words.shape, rows)
    self.sizes = self._with_rows(words.sizes, rows)
    self.extents = self._with_rows(words.extents, rows)

  def _with_rows(self, items: Sequence[_T], *rows: _T) -> tuple[_T, ...]:
    return (*items[: self.dim], *rows, *items[self.dim + 1 :])

  def _divide(self, b: Builder, row: Index) -> tuple[ir.Value, ir.Value]:
    """The word that `row` is in, and its slot. A negative row is in a negative word."""
    row = as_index(b, row)
    word = b.apply("shr_arith", row, self.count.bit_length() - 1)
    start = Linear.of(row)
    slot = b.apply("and", row, self.count - 1)
    if row.is_array or any(factor * _divisor(v) % self.count for v, factor in start.terms):
      return word, slot
    fixed = b.index(start.constant % self.count)
    message = "row {} of a bitcast ref is not aligned as `multiple_of` claims"
    b.check(b.apply("eq", slot, fixed), message, [row])
    return word, fixed

  def gather(self, b: Builder, indices: Sequence[ir.Value], shape: ir.Shape) -> ir.Value:
    word, slot = self._divide(b, indices[self.dim])
    words = self.words.gather(b, self._with_rows(indices, word), shape)
    return bit_fields.unpack(b, words, slot, self.dtype)

  def scatter(
    self, b: Builder, indices: Sequence[ir.Value], x: ir.Value, mask: ir.Value | None
  ) -> None:
    word, slots = self._divide(b, indices[self.dim])
    for slot in range(self.count):  # One at a time, since elements may share a word.
      chosen = b.broadcast(b.all([b.apply("eq", slots, slot), *filter(None, [mask])]), x.shape)
      Slot(self.words, slot, self.dtype).scatter(b, self._with_rows(indices, word), x, chosen)

  def load(self, b: Builder) -> ir.Value:
    words, shape = self.words.load(b), self.words.shape
    split = self._with_rows(shape, shape[self.dim], self.count)
    spread = b.broadcast(words, split, [d + (d > self.dim) for d in range(words.rank)])
    return b.reshape(
      bit_fields.unpack(b, spread, b.iota(split, self.dim + 1), self.dtype), self.shape
    )

  def store(self, b: Builder, x: ir.Value, mask: ir.Value | None = None) -> None:
    def rows(tile: ir.Value, slot: int) -> ir.Value:
      axes = tuple((d, self.count if d == self.dim else 1) for d in range(tile.rank))
      return b.slice(tile, self._with_rows([0] * tile.rank, slot), self.words.shape, axes)

    if mask is None:
      self.words.store(
        b, bit_fields.pack(b, [rows(x, s) for s in range(self.count)], self.words.dtype)
      )
      return
    for slot in range(self.count):
      Slot(self.words, slot, self.dtype).store(b, rows(x, slot), rows(mask, slot))

  def index(self, b: Builder, indexers: Sequence[Indexer]) -> Ref:
    indexers = self.completed(indexers)
    if any(isinstance(i, ir.Value) and i.is_array for i in indexers):
      return super().index(b, indexers)
    rows, count = indexers[self.dim], self.count

    def words(indexer: Indexer) -> Ref:
      return self.words.index(b, self._with_rows(indexers, indexer))

    word, slot = self._divide(b, rows.start if isinstance(rows, Span) else rows)
    if not isinstance(rows, Span):
      return Slot(words(word), slot, self.dtype)
    if isinstance(rows.size, int):
      if rows.step % count == 0 or rows.size == 1:
        return Slot(words(Span(word, rows.size, rows.step // count)), slot, self.dtype)
      if rows.step == 1 and slot.known == 0 and rows.size % count == 0:
        dim = sum(isinstance(i, Span) for i in indexers[: self.dim])
        return Unpacked(words(Span(word, rows.size // count)), self.dtype, dim)
    return super().index(b, indexers)

  def reshape(self, b: Builder, shape: Sequence[int]) -> Ref:
    rows, columns = (1, 1, *shape)[-2:]
    if self.shape[self.dim + 1 :] != (columns,) or rows % self.count:
      return super().reshape(b, shape)
    words = self.words.reshape(b, (*shape[:-2], rows // self.count, columns))
    return Unpacked(words, self.dtype, len(shape) - 2)

  def rebased(self, rebase: Rebase) -> Ref:
    return Unpacked(self.words.rebased(rebase), self.dtype, self.dim)
