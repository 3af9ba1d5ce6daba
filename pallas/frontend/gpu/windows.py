"""The part of GMEM that a copy moves, which may overhang its array.

A chip has two instructions. A *tensor copy* clips each dimension: the overhang reads as zero and
is not written. A *bulk copy* moves one run of bytes, which JAX cuts off only at the array's end.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, memory
from smalti.mosaic.analysis.affine import IndexMap, Linear
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import refs
from smalti.pallas.frontend.gpu import tiling

_ALIGNMENT = 16


def inside(b: Builder, ref: refs.Ref) -> ir.Value:
  """For each element of `ref`, whether the array beneath has it."""
  shape, conditions = ref.shape, []

  def require(indices: Sequence[ir.Value], sizes: ir.Shape) -> None:
    for i, n in zip(indices, sizes):
      conditions.extend([b.apply("ge", i, 0), b.apply("lt", i, n)])

  indices: Sequence[ir.Value] = [b.index(b.iota(shape, d)) for d in range(len(shape))]
  while isinstance(ref, refs.Mapped):
    indices, ref = [b.index(i) for i in ref.source(b, indices, shape)], ref.parent
    require(indices, ref.shape)
  if isinstance(ref, refs.Strided):
    array, where = memory.locate(ref.value)
    places = [start.emit(b) for start in where.starts]
    for i, (dim, step) in zip(indices, where.axes):
      if dim is not None:
        places[dim] = b.add(places[dim], b.mul(i, step))
    require(places, array.shape)
  return b.broadcast(b.all(conditions), shape)


@dataclasses.dataclass(frozen=True)
class Box:
  """A window of adjacent elements, with a start and an extent for each dimension of its array."""

  array: ir.Value
  starts: Sequence[ir.Value]
  extents: Sequence[int]
  shape: ir.Shape
  axes: ir.Axes
  kept: Sequence[int]  # The array's dimensions that no scalar indexes.

  @staticmethod
  def of(b: Builder, ref: refs.Ref) -> Box | None:
    if not isinstance(ref, refs.Strided):
      return None
    array, where = memory.locate(ref.value)
    walked = {dim: n for n, (dim, step) in zip(ref.shape, where.axes) if step == 1}
    if len(walked) < sum(n != 1 for n in ref.shape) or ref.dtype is not array.dtype:
      return None
    kept, view = list(range(len(ref.shape))), ref.value
    while view is not array:
      assert isinstance(view.op, ops.View)
      moved = (view.op.axes[d][0] for d in kept)
      kept, view = [d for d in moved if d is not None], view.op.source
    extents = [walked.get(dim, 1) for dim in range(array.rank)]
    return Box(array, [s.emit(b) for s in where.starts], extents, ref.shape, where.axes, kept)

  def ref(self, b: Builder) -> refs.Strided:
    return refs.Strided(b.slice(self.array, self.starts, self.shape, self.axes))

  def as_jax_addresses_it(self, b: Builder, smem: tiling.Tiling, action: str) -> Box:
    """JAX counts in SMEM's tiles, and drops the index of a dimension that has only one."""
    tiles = dict(zip(self.kept, smem.tile_of_rank(len(self.kept))))
    starts = []
    for dim, (start, extent, n) in enumerate(zip(self.starts, self.extents, self.array.shape)):
      tile = tiles.get(dim, 1)
      tiling.check_whole_tiles(b, start, tile, f"{action} {bounds.describe(self.array)}")
      starts.append(b.index(0) if extent == n == tile else start)
    return dataclasses.replace(self, starts=starts)

  def is_one_run(self, smem: tiling.Tiling) -> bool:
    """Whether its elements are adjacent in GMEM, and in the same order in SMEM."""
    first = next((d for d, n in enumerate(self.extents) if n > 1), self.array.rank)
    is_adjacent = tuple(self.extents[first + 1 :]) == self.array.shape[first + 1 :]
    order = tiling.Order(self.shape, self.array.dtype.bits, smem)
    return is_adjacent and order.is_row_major

  def _counts(self, b: Builder) -> list[ir.Value]:
    """For each dimension, how many elements lie inside the array."""
    return [
      b.sub(b.clamp(b.sub(n, start), 0, extent), b.clamp(b.sub(0, start), 0, extent))
      for start, extent, n in zip(self.starts, self.extents, self.array.shape)
    ]

  def overhangs(self, b: Builder) -> ir.Value:
    whole = [b.apply("eq", *pair) for pair in zip(self._counts(b), self.extents)]
    return b.apply("not", b.all(whole))

  def copy(self, b: Builder, smem: ir.Value, *, outward: bool) -> None:
    """Copies the part that exists."""
    where = IndexMap.make(self.shape, [Linear.of(start) for start in self.starts], self.axes)
    bounds.copy_overlap(b, smem, self.array, where, outward=outward)

  def check_alignment(self, b: Builder, action: str) -> None:
    """Fails the call where a chip faults. Rows of other sizes JAX refuses to copy at all."""
    unit = 8 * _ALIGNMENT // self.array.dtype.bits
    if not self.array.rank or self.extents[-1] % unit or self.array.shape[-1] % unit:
      return
    if not Linear.of(start := self.starts[-1]).is_multiple_of(unit):
      b.check(
        b.apply("eq", b.apply("rem", start, unit), 0),
        f"misaligned {action} {bounds.describe(self.array)}: its last dimension starts at {{}}",
        [start],
        f"A GPU copies from multiples of {_ALIGNMENT} bytes, which here are {unit} elements.",
      )

  def check_tensor_store(self, b: Builder) -> None:
    """Unlike a load, a store may overhang only the ends of its array."""
    for dim, start in enumerate(self.starts):
      b.check(
        b.apply("ge", start, 0),
        f"out of bounds copy to {bounds.describe(self.array)}: index {{}} in dimension {dim}",
        [start],
        "A GPU faults on a copy to a window that starts before its array.",
      )

  def check_bulk_store(self, b: Builder) -> None:
    """Fails the call if a bulk copy writes other elements than those inside the array."""
    if self.overhangs(b).known == 0:
      return
    first, size = b.ravel(self.starts, self.array.shape), self.array.size
    room = b.select(b.apply("lt", first, 0), 0, b.sub(size, first))
    written = b.clamp(room, 0, math.prod(self.extents))
    meant = functools.reduce(b.mul, self._counts(b), b.index(1))
    ranges = ", ".join(["{}:{}"] * self.array.rank)
    b.check(
      b.apply("eq", written, meant),
      f"out of bounds copy to {bounds.describe(self.array)}: [{ranges}] of shape "
      f"{self.array.shape}",
      [end for start, n in zip(self.starts, self.extents) for end in (start, b.add(start, n))],
      "A GPU does not clip a window that is contiguous and not swizzled: its overhang spills into "
      "the next row. Pad the array, or store the last block with a smaller window.",
    )
