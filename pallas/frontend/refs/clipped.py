"""Refs that may be indexed out of range with no error, because the part outside has a meaning."""

from __future__ import annotations

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend.refs.core import Mapped, Ref, Strided


def _within(b: Builder, indices: Sequence[ir.Value], shape: ir.Shape) -> ir.Value:
  tests = [(b.apply("ge", i, 0), b.apply("lt", i, n)) for i, n in zip(indices, shape)]
  return b.all([test for pair in tests for test in pair])


def _indices_in(
  b: Builder, boundary: ir.Value | None, ref: ir.Value, indices: Sequence[ir.Value]
) -> tuple[ir.Value, list[ir.Value]]:
  """Takes `indices` of `ref` to those of `boundary`, or of the array beneath all of its views."""
  wide = [b.index(i) for i in indices]
  while ref is not boundary and (op := ref.made_by(ops.Window, ops.Regroup, ops.Peer)):
    ref, wide = op.source, bounds.source_indices(b, op, wide)
  return ref, wide


def is_in_array(b: Builder, ref: Ref) -> ir.Value:
  """Whether each element of `ref` lies in the array of which `ref` is a part."""
  shape = ref.shape
  indices: Sequence[ir.Value] = ref.iotas(b)
  while isinstance(ref, Mapped):
    indices, ref = ref.source(b, indices, shape), ref.parent
  if not isinstance(ref, Strided):
    return b.broadcast(b.all([]), shape)
  array, indices = _indices_in(b, None, ref.value, indices)
  return b.broadcast(_within(b, indices, array.shape), shape)


class Clipped(Strided):
  """A view that may overhang `boundary`. What is written to the overhang is dropped.

  With `limit`, the overhang ends at that shape, and a write beyond it is out of range as ever.
  With `checks_reads`, so is a read.
  """

  def __init__(
    self,
    view: Strided,
    boundary: ir.Value,
    limit: ir.Shape | None = None,
    *,
    checks_reads: bool = False,
  ) -> None:
    super().__init__(view.value, view.dtype, view.sizes, view.extents)
    self.boundary, self.limit, self.checks_reads = boundary, limit, checks_reads

  def with_view(self, view: Strided) -> Strided:
    return Clipped(view, self.boundary, self.limit, checks_reads=self.checks_reads)

  def is_inside(self, b: Builder) -> ir.Value:
    """Whether each element lies inside the boundary."""
    _, indices = _indices_in(b, self.boundary, self.value, self.iotas(b))
    return b.broadcast(_within(b, indices, self.boundary.shape), self.shape)

  def _kept(
    self, b: Builder, indices: Sequence[ir.Value], shape: ir.Shape, mask: ir.Value | None
  ) -> ir.Value:
    _, indices = _indices_in(b, self.boundary, self.value, indices)
    kept = _within(b, indices, self.boundary.shape)
    if self.limit is not None:
      kept = b.apply("or", kept, b.apply("not", _within(b, indices, self.limit)))
    return b.broadcast(kept if mask is None else b.apply("and", kept, mask), shape)

  def load(self, b: Builder) -> ir.Value:
    if self.checks_reads and self.limit is not None:
      _, indices = _indices_in(b, self.boundary, self.value, self.iotas(b))
      access = f"access to {bounds.describe(self.boundary)} and its padding"
      bounds.check_indices(b, self.limit, indices, b.all([]), access)
    return super().load(b)

  def store(self, b: Builder, x: ir.Value, mask: ir.Value | None = None) -> None:
    super().store(b, x, self._kept(b, self.iotas(b), self.shape, mask))

  def scatter(
    self, b: Builder, indices: Sequence[ir.Value], x: ir.Value, mask: ir.Value | None
  ) -> None:
    super().scatter(b, indices, x, self._kept(b, indices, x.shape, mask))


def from_end(b: Builder, index: ir.Value, size: int) -> ir.Value:
  """`index`, counted from the end of a dimension if it is negative."""
  return b.select(b.apply("lt", index, 0), b.add(index, size), index)


class Wrapped(Mapped):
  """`parent`, indexed as a JAX array is: a negative index counts from the end.

  If it `clamps`, a read that is still out of range takes the nearest element, and such a write is
  dropped.
  """

  def __init__(self, parent: Ref, *, clamps: bool) -> None:
    def source(b: Builder, indices: Sequence[ir.Value], _: ir.Shape) -> list[ir.Value]:
      wrapped = self._from_end(b, indices)
      return [b.clamp(i, 0, n - 1) for i, n in zip(wrapped, self.shape)] if clamps else wrapped

    super().__init__(parent, parent.shape, parent.sizes, source, parent.extents)
    self.clamps, self.may_repeat = clamps, True

  def _from_end(self, b: Builder, indices: Sequence[ir.Value]) -> list[ir.Value]:
    return [from_end(b, b.index(i), n) for i, n in zip(indices, self.shape)]

  def scatter(
    self, b: Builder, indices: Sequence[ir.Value], x: ir.Value, mask: ir.Value | None
  ) -> None:
    wrapped = self._from_end(b, indices)
    if self.clamps:
      mask = b.broadcast(b.all([_within(b, wrapped, self.shape), *filter(None, [mask])]), x.shape)
    self.parent.scatter(b, wrapped, x, mask)
