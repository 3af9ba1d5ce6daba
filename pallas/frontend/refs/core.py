"""Refs while a kernel is lowered. Each transform gives another ref, which can load and store.

`Strided` is a ref of the IR, and covers whatever strides can say. `Mapped` covers the rest by
computing each element's index. `packed_refs.py` has the refs that are bitcast to another width, and
`clipped.py` those that may be indexed out of range.
"""

from __future__ import annotations

import abc
import copy
import dataclasses
from collections.abc import Callable, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, memory
from smalti.mosaic.analysis.affine import split_axes
from smalti.mosaic.ir import dtypes, intervals
from smalti.mosaic.ir.builder import Builder, Index
from smalti.pallas.frontend.avals import Unsupported

_FAR = 1 << 40  # Beyond any array, and small enough that sums of indices cannot wrap around.


@dataclasses.dataclass(frozen=True)
class Span:
  """`size` indices from `start`, `step` apart."""

  start: Index
  size: Index
  step: int = 1
  # What a dynamic size was rounded up to. A chip pads its arrays to whole tiles, and pipelines
  # copy that padding, so the span may overhang by less than this. The overhang is left out.
  granule: int = 1


Indexer = Span | Index  # A tile of indices is an integer-array index.
Rebase = Callable[[ir.Value], ir.Value]  # From a ref of the IR to one of the same type.


def as_index(b: Builder, index: Index) -> ir.Value:
  index = b.index(index)
  low, high = intervals.of(index)
  return index if -_FAR <= low and high <= _FAR else b.clamp(index, -_FAR, _FAR)


class Ref(abc.ABC):
  """`shape` is static. Where a size is only known at run time it is a bound, and `sizes` has it."""

  shape: ir.Shape
  dtype: dtypes.DType
  sizes: tuple[Index, ...]
  extents: tuple[Index, ...]  # `sizes`, less any overhang that a span's granule allows.
  may_repeat: bool = False  # Whether two indices may name the same element.
  name: str = "a ref"  # As it stands in a message.

  def take_geometry(self, other: Ref) -> None:
    self.shape, self.sizes, self.extents = other.shape, other.sizes, other.extents
    self.may_repeat = other.may_repeat

  def rebased(self, rebase: Rebase) -> Ref:
    """The same ref, over other memory."""
    raise Unsupported("this ref cannot be reached on another core or device")

  @abc.abstractmethod
  def gather(self, b: Builder, indices: Sequence[ir.Value], shape: ir.Shape) -> ir.Value:
    """The elements at `indices`, which broadcast to `shape`."""

  @abc.abstractmethod
  def scatter(
    self, b: Builder, indices: Sequence[ir.Value], x: ir.Value, mask: ir.Value | None
  ) -> None: ...

  def load(self, b: Builder) -> ir.Value:
    return self.gather(b, self.iotas(b), self.shape)

  def store(self, b: Builder, x: ir.Value, mask: ir.Value | None = None) -> None:
    self.scatter(b, self.iotas(b), x, mask)

  def iotas(self, b: Builder) -> list[ir.Value]:
    return [b.iota(self.shape, d, dtypes.I64) for d in range(len(self.shape))]

  def index(self, b: Builder, indexers: Sequence[Indexer]) -> Ref:
    """As NumPy indexes, but that negative indices are out of range. Later dimensions are kept."""
    indexers = self.completed(indexers)
    picks = [d for d, i in enumerate(indexers) if not isinstance(i, Span)]
    arrays = [i for i in indexers if isinstance(i, ir.Value) and i.is_array]
    picked = tuple(map(max, zip(*(i.shape for i in arrays))))
    adjacent = bool(picks) and picks[-1] - picks[0] == len(picks) - 1
    at = picks[0] if adjacent else 0  # Where the arrays' dimensions go.
    spans = [(d, i) for d, i in enumerate(indexers) if isinstance(i, Span)]
    sizes: list[Index] = [span.size for _, span in spans]
    shape = [self.bound(d, span) for d, span in spans]
    extents = [self.extent(b, d, span) for d, span in spans]
    sizes[at:at] = shape[at:at] = extents[at:at] = picked
    tables = {i: b.spill(b.broadcast(as_index(b, i), picked)) for i in arrays}

    def source(b: Builder, indices: Sequence[ir.Value], shape: ir.Shape) -> list[ir.Value]:
      own, rest = (
        indices[at : at + len(picked)],
        iter([*indices[:at], *indices[at + len(picked) :]]),
      )

      def one(i: Indexer) -> ir.Value:
        if isinstance(i, Span):
          return b.add(as_index(b, i.start), b.mul(next(rest), i.step))
        return b.gather(tables[i], own, shape) if i in tables else as_index(b, i)

      return [one(i) for i in indexers]

    result = Mapped(self, tuple(shape), tuple(sizes), source, extents)
    result.may_repeat |= bool(arrays) or any(span.step == 0 for _, span in spans)
    result.may_repeat &= bool(shape)
    return result

  def completed(self, indexers: Sequence[Indexer]) -> list[Indexer]:
    return [*indexers, *(Span(0, n) for n in self.sizes[len(indexers) :])]

  def extent(self, b: Builder, dim: int, span: Span) -> Index:
    """How much of a span along `dim` a copy moves."""
    if span.size is self.sizes[dim] and span.start == 0:
      return self.extents[dim]
    if span.granule == 1 or span.step != 1:
      return span.size
    room = b.sub(b.index(self.extents[dim]), as_index(b, span.start))
    overhang = b.sub(span.size, room)
    padding = [b.apply("gt", x, 0) for x in (overhang, room, b.sub(span.granule, overhang))]
    return b.select(b.all(padding), room, span.size)

  def bound(self, dim: int, span: Span) -> int:
    """The static size of a span along `dim`."""
    return span.size if isinstance(span.size, int) else self.shape[dim]

  def transpose(self, b: Builder, order: Sequence[int]) -> Ref:
    shape, sizes = tuple(self.shape[d] for d in order), tuple(self.sizes[d] for d in order)
    inverse = [list(order).index(d) for d in range(len(order))]
    extents = [self.extents[d] for d in order]
    return Mapped(self, shape, sizes, lambda b, indices, _: [indices[d] for d in inverse], extents)

  def reshape(self, b: Builder, shape: Sequence[int]) -> Ref:
    new = tuple(shape)
    return Mapped(self, new, new, lambda b, i, _: b.unravel(b.ravel(i, new), self.shape))

  def bitcast(self, b: Builder, dtype: dtypes.DType) -> Ref:
    raise Unsupported(f"this ref cannot be bitcast from {self.dtype} to {dtype}")


class Strided(Ref):
  """A ref of the IR, perhaps seen as another type of the same width."""

  def __init__(
    self,
    value: ir.Value,
    dtype: dtypes.DType | None = None,
    sizes: Sequence[Index] | None = None,
    extents: Sequence[Index] | None = None,
  ) -> None:
    self.value, self.shape, self.dtype = value, value.shape, dtype or value.dtype
    self.name = bounds.describe(value)
    self.sizes = tuple(value.shape if sizes is None else sizes)
    self.extents = self.sizes if extents is None else tuple(extents)
    self.may_repeat = any(n > 1 and s == 0 for n, s in zip(self.shape, memory.strides(value)))

  def with_view(self, view: Strided) -> Strided:
    """What a transform returns, once it has made `view` of this ref."""
    return view

  def rebased(self, rebase: Rebase) -> Ref:
    return self.with_view(Strided(rebase(self.value), self.dtype, self.sizes, self.extents))

  def gather(self, b: Builder, indices: Sequence[ir.Value], shape: ir.Shape) -> ir.Value:
    return b.bitcast(b.gather(self.value, indices, shape), self.dtype)

  def scatter(
    self, b: Builder, indices: Sequence[ir.Value], x: ir.Value, mask: ir.Value | None
  ) -> None:
    b.scatter(self.value, indices, b.bitcast(x, self.value.dtype), mask)

  def load(self, b: Builder) -> ir.Value:
    return b.bitcast(b.load(self.value), self.dtype)

  def store(self, b: Builder, x: ir.Value, mask: ir.Value | None = None) -> None:
    b.store(self.value, b.bitcast(x, self.value.dtype), mask)

  def index(self, b: Builder, indexers: Sequence[Indexer]) -> Ref:
    if any(isinstance(i, ir.Value) and i.is_array for i in indexers):
      return super().index(b, indexers)
    indexers = self.completed(indexers)
    spans = [(d, i) for d, i in enumerate(indexers) if isinstance(i, Span)]
    starts = [as_index(b, i.start if isinstance(i, Span) else i) for i in indexers]
    shape = [self.bound(d, span) for d, span in spans]
    view = b.slice(self.value, starts, shape, tuple((d, span.step) for d, span in spans))
    extents = [self.extent(b, d, span) for d, span in spans]
    return self.with_view(Strided(view, self.dtype, [span.size for _, span in spans], extents))

  def transpose(self, b: Builder, order: Sequence[int]) -> Ref:
    shape = [self.shape[d] for d in order]
    view = b.slice(self.value, [0] * len(order), shape, tuple((d, 1) for d in order))
    sizes, extents = ([each[d] for d in order] for each in (self.sizes, self.extents))
    return self.with_view(Strided(view, self.dtype, sizes, extents))

  def reshape(self, b: Builder, shape: Sequence[int]) -> Ref:
    if (axes := split_axes(self.shape, shape)) is not None:
      view = b.slice(self.value, [0] * len(self.shape), shape, axes)
      return self.with_view(Strided(view, self.dtype))
    if memory.regrouped(self.shape, memory.strides(self.value), shape) is None:
      return super().reshape(b, shape)
    return self.with_view(Strided(b.regroup(self.value, shape), self.dtype))

  def bitcast(self, b: Builder, dtype: dtypes.DType) -> Ref:
    if dtype.bits == self.dtype.bits:
      return self.with_view(Strided(self.value, dtype, self.sizes, self.extents))
    return super().bitcast(b, dtype)


class Mapped(Ref):
  """Element `i` is the element of `parent` at `source(b, i, shape that i broadcasts to)`."""

  def __init__(
    self,
    parent: Ref,
    shape: ir.Shape,
    sizes: tuple[Index, ...],
    source: Callable[[Builder, Sequence[ir.Value], ir.Shape], Sequence[ir.Value]],
    extents: Sequence[Index] | None = None,
  ) -> None:
    self.parent, self.shape, self.sizes, self.source = parent, shape, sizes, source
    self.dtype, self.may_repeat = parent.dtype, parent.may_repeat
    self.name = f"a view of {parent.name.removeprefix('a view of ')}"
    self.extents = sizes if extents is None else tuple(extents)

  def rebased(self, rebase: Rebase) -> Ref:
    moved = copy.copy(self)
    moved.parent = self.parent.rebased(rebase)
    return moved

  def gather(self, b: Builder, indices: Sequence[ir.Value], shape: ir.Shape) -> ir.Value:
    return self.parent.gather(b, self.source(b, indices, shape), shape)

  def scatter(
    self, b: Builder, indices: Sequence[ir.Value], x: ir.Value, mask: ir.Value | None
  ) -> None:
    # An index beyond this ref could land inside its parent, where no later check would see it.
    wide, everywhere = [b.index(i) for i in indices], b.const(1, dtypes.BOOL)
    bounds.check_indices(b, self.shape, wide, mask or everywhere, f"write to {self.name}")
    self.parent.scatter(b, self.source(b, indices, x.shape), x, mask)


class Padded(Mapped):
  """`parent`, grown at the end of each dimension. The padding repeats its edge and drops writes."""

  def __init__(self, parent: Ref, shape: ir.Shape) -> None:
    def source(b: Builder, indices: Sequence[ir.Value], _: ir.Shape) -> list[ir.Value]:
      return [
        b.select(_is_padding(b, i, n, padded), n - 1, i)
        for i, n, padded in zip(map(b.index, indices), parent.shape, shape)
      ]

    super().__init__(parent, shape, shape, source)

  def scatter(
    self, b: Builder, indices: Sequence[ir.Value], x: ir.Value, mask: ir.Value | None
  ) -> None:
    dimensions = zip(map(b.index, indices), self.parent.shape, self.shape)
    kept = [b.apply("not", _is_padding(b, *dimension)) for dimension in dimensions]
    self.parent.scatter(b, indices, x, b.broadcast(b.all([*kept, *filter(None, [mask])]), x.shape))


def _is_padding(b: Builder, index: ir.Value, size: int, padded_size: int) -> ir.Value:
  return b.all([b.apply("ge", index, size), b.apply("lt", index, padded_size)])
