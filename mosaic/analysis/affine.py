"""Linear forms over scalars, and the maps between index spaces that views and slices make."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import Axes, intervals, ops
from smalti.mosaic.ir.builder import Builder, unit_axes


@dataclasses.dataclass(frozen=True, slots=True)
class Linear:
  """`constant + sum(factor * value)`, in exact integers."""

  constant: int = 0
  terms: frozenset[tuple[ir.Value, int]] = frozenset()

  @staticmethod
  def of(value: ir.Value, limit: int = 64) -> Linear:
    """Looks through sums, constant factors and conversions that cannot wrap, `limit` deep."""
    if value.known is not None:
      return Linear(value.known)
    if value.bounds is not None and limit:
      inner = functools.partial(Linear.of, limit=limit - 1)
      match value.op:
        case ops.Annotate(source=x) | ops.Elementwise(kind="convert", args=[x]):
          return inner(x) if x.dtype.is_integer else Linear.atom(value)
        case ops.Elementwise(kind="add" | "sub" as kind, args=[x, y]) if _is_shallow(value, 8):
          return inner(x) + inner(y) * (-1 if kind == "sub" else 1)
        case ops.Elementwise(kind="mul", args=[x, y]):
          if y.known is not None:
            return inner(x) * y.known
          if x.known is not None:
            return inner(y) * x.known
    return Linear.atom(value)

  @staticmethod
  def atom(value: ir.Value) -> Linear:
    return Linear(0, frozenset({(value, 1)}))

  def __add__(self, other: Linear | int) -> Linear:
    if isinstance(other, int):
      return Linear(self.constant + other, self.terms)
    if not (self.terms and other.terms):
      return Linear(self.constant + other.constant, self.terms or other.terms)
    factors = dict(self.terms)
    for value, factor in other.terms:
      factors[value] = factors.get(value, 0) + factor
    terms = frozenset(term for term in factors.items() if term[1])
    return Linear(self.constant + other.constant, terms)

  def __mul__(self, factor: int) -> Linear:
    if factor == 1:
      return self
    return Linear(
      self.constant * factor, frozenset((v, f * factor) for v, f in self.terms if factor)
    )

  def factor(self, value: ir.Value) -> int:
    return dict(self.terms).get(value, 0)

  @property
  def bounds(self) -> intervals.Interval:
    return self.interval(intervals.of)

  def interval(self, of: Callable[[ir.Value], intervals.Interval]) -> intervals.Interval:
    """Its bounds, given those of its values."""
    ends = [sorted(end * factor for end in of(value)) for value, factor in self.terms]
    return self.constant + sum(e[0] for e in ends), self.constant + sum(e[1] for e in ends)

  def is_multiple_of(self, n: int) -> bool:
    return self.constant % n == 0 and all(factor % n == 0 for _, factor in self.terms)

  def emit(self, b: Builder) -> ir.Value:
    total = b.index(self.constant) if self.constant else None
    for value, factor in sorted(self.terms, key=lambda term: term[0].serial):
      term = b.index(value) if factor == 1 else b.mul(b.index(value), factor)
      total = term if total is None else b.add(total, term)
    return total or b.index(0)


def _is_shallow(value: ir.Value, limit: int) -> bool:
  """Whether the sums under `value` nest less than `limit` deep, so that expanding them is cheap."""
  op = ops.computing(value, "add", "sub", "mul", "convert") or value.made_by(ops.Annotate)
  return op is None or (limit > 0 and all(_is_shallow(x, limit - 1) for x in op.operands))


@dataclasses.dataclass(frozen=True, slots=True)
class IndexMap:
  """Takes each index of `shape` to an index of some source.

  The origin goes to `starts`, and dimension i walks `step` along `dim`, where
  axes[i] = (dim, step). A dimension that goes nowhere has (None, 0), so equal maps compare equal.
  """

  shape: ir.Shape
  starts: tuple[Linear, ...]
  axes: Axes

  @staticmethod
  def make(shape: Sequence[int], starts: Sequence[Linear], axes: Axes) -> IndexMap:
    moving = [n != 1 and dim is not None and step != 0 for n, (dim, step) in zip(shape, axes)]
    axes = tuple(axis if moves else (None, 0) for axis, moves in zip(axes, moving))
    return IndexMap(tuple(shape), tuple(starts), axes)

  @staticmethod
  def identity(shape: Sequence[int]) -> IndexMap:
    return IndexMap.make(shape, [Linear()] * len(shape), unit_axes(len(shape)))

  @staticmethod
  def of_window(op: ops.Window) -> IndexMap:
    return IndexMap.make(op.result.shape, [Linear.of(start) for start in op.starts], op.axes)

  @staticmethod
  def of(op: ir.Op) -> IndexMap | None:
    """The map from `op`'s result to its source, if all that it does is move elements so."""
    if isinstance(op, ops.Window):
      return IndexMap.of_window(op)
    if not isinstance(op, (ops.Broadcast, ops.Transpose, ops.Reshape)):
      return None
    source, shape = op.source, op.result.shape
    axes: Axes | None
    if isinstance(op, ops.Broadcast):
      sources = {to: d for d, to in enumerate(op.dims) if source.shape[d] != 1}
      axes = tuple((sources.get(d), 1) for d in range(len(shape)))
    elif isinstance(op, ops.Transpose):
      axes = tuple((d, 1) for d in op.order)
    else:
      axes = split_axes(source.shape, shape)
    return None if axes is None else IndexMap.make(shape, [Linear()] * source.rank, axes)

  def then(self, outer: IndexMap) -> IndexMap:
    """This map followed by `outer`, whose shape is this map's source."""
    starts = list(outer.starts)
    for start, (dim, step) in zip(self.starts, outer.axes):
      if dim is not None:
        starts[dim] += start * step
    reached = [(None, 0) if dim is None else outer.axes[dim] for dim, _ in self.axes]
    axes = tuple((dim, step * inner) for (dim, step), (_, inner) in zip(reached, self.axes))
    return IndexMap.make(self.shape, starts, axes)

  @property
  def repeats(self) -> bool:
    """Whether it visits an element more than once."""
    return any(dim is None and n != 1 for n, (dim, _) in zip(self.shape, self.axes))

  def reach(self, dim: int) -> tuple[int, int]:
    """The least and greatest offset from its start that it visits along a source dimension."""
    spans = [(n - 1) * step for n, (d, step) in zip(self.shape, self.axes) if d == dim]
    return sum(s for s in spans if s < 0), sum(s for s in spans if s > 0)

  def apply(self, b: Builder, source: ir.Value) -> ir.Value:
    """The view of a ref, or slice of a tile, that this map describes."""
    if self == IndexMap.identity(source.shape):
      return source
    return b.slice(source, [start.emit(b) for start in self.starts], self.shape, self.axes)


def split_axes(old: Sequence[int], new: Sequence[int]) -> Axes | None:
  """The axes of a reshape that only splits dimensions and adds or drops those of size 1."""
  axes: list[tuple[int | None, int]] = []
  dim, left = -1, 1
  for n in new:
    while left == 1 and n != 1 and dim + 1 < len(old):
      dim += 1
      left = old[dim]
    if n == 0 or left % n:
      return None
    left //= n
    axes.append((None, 0) if n == 1 else (dim, left))
  return tuple(axes)


def reshape_groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
  """The smallest runs of dimensions that a reshape turns into each other, less those of size 1."""
  pending = [[d for d, n in enumerate(shape) if n != 1] for shape in (old, new)]
  groups = []
  while pending[0]:
    group: tuple[list[int], list[int]] = [], []
    sizes = [1, 1]
    while not group[0] or sizes[0] != sizes[1]:
      side = int(sizes[1] < sizes[0])
      group[side].append(pending[side].pop(0))
      sizes[side] *= (old, new)[side][group[side][-1]]
    groups.append(group)
  return groups
