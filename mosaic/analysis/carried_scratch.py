"""Finds the scratch buffers that may carry data across a grid axis.

Scratch carries nothing across an axis if, at the step where all the axes inside it start over,
every element that any step reads is written before it is read.
"""

from collections.abc import Callable, Collection, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory, ranges
from smalti.mosaic.analysis.affine import Linear
from smalti.mosaic.ir import intervals, ops

Box = tuple[tuple[int, int], ...]  # A half-open range for each dimension.
Coverage = dict[ir.Value, frozenset[Box]]  # What each buffer is sure to have had written.


def carriers(step: ir.Region, axis: int, scratch: Collection[ir.Value]) -> list[ir.Value]:
  """Those of `scratch` that a step may read before this run of the inner axes wrote it."""
  first = _Scan(scratch, ranges.Ranges(dict.fromkeys(step.args[axis + 1 :], (0, 0))))
  written = first.region(step, dict.fromkeys(scratch, frozenset()))
  later = _Scan(scratch, intervals.of)
  later.region(step, written)
  return [ref for ref in scratch if ref in first.stale or ref in later.stale]


def _whole(ref: ir.Value) -> Box:
  return tuple((0, n) for n in ref.shape)


def _covers(boxes: Sequence[Box], whole: Box) -> bool:
  pending = [(whole, 0)]  # What is left to cover, and the first of `boxes` that may touch it.
  while pending:
    box, first = pending.pop()
    if any(low >= high for low, high in box):
      continue
    for i in range(first, len(boxes)):
      if all(a < d and c < b for (a, b), (c, d) in zip(box, boxes[i])):
        break
    else:
      return False
    rest = list(box)
    for dim, ((a, b), (c, d)) in enumerate(zip(box, boxes[i])):
      pending += [((*rest[:dim], piece, *rest[dim + 1 :]), i + 1) for piece in ((a, c), (d, b))]
      rest[dim] = max(a, c), min(b, d)
  return True


def _may_read(ref: ir.Value, root: ir.Value) -> Box:
  base, where = memory.locate(ref)
  if base is not root:
    return _whole(root)
  ends = [(start.bounds, where.reach(d)) for d, start in enumerate(where.starts)]
  return tuple(
    (max(0, start[0] + reach[0]), min(n, start[1] + reach[1] + 1))
    for n, (start, reach) in zip(root.shape, ends)
  )


def _must_write(ref: ir.Value, root: ir.Value, loops: Collection[ir.Value]) -> Box | None:
  """What a store to `ref` has filled once the `loops` around it, given by counter, have run."""
  base, where = memory.locate(ref)
  if base is not root and (op := base.made_by(ops.Regroup)):
    filled = _must_write(ref, base, loops) == _whole(base)
    return _must_write(op.source, root, loops) if filled else None
  counters = [value for start in where.starts for value, _ in start.terms]
  if base is not root or len(set(counters)) < len(counters):
    return None
  box = []
  for d, start in enumerate(where.starts):
    if any(value not in loops for value, _ in start.terms):
      return None
    walks = [(step, n) for n, (dim, step) in zip(where.shape, where.axes) if dim == d]
    walks += [(factor, _trips(value)) for value, factor in start.terms]
    size = 1
    for step, n in sorted(walks):
      if step != size:
        return None
      size *= n
    box.append((start.bounds[0], start.bounds[0] + size))
  return tuple(box)


def _trips(counter: ir.Value) -> int:
  low, high = intervals.of(counter)
  return high - low + 1


class _Scan:
  """Walks a step, tracking what is written and noting the buffers that are read too early."""

  def __init__(
    self, scratch: Collection[ir.Value], bounds: Callable[[ir.Value], intervals.Interval]
  ) -> None:
    self.scratch, self.bounds = scratch, bounds
    self.stale: set[ir.Value] = set()

  def region(self, region: ir.Region, written: Coverage) -> Coverage:
    written = dict(written)
    for op in region.ops:
      if isinstance(op, ops.If):
        low, high = self.bounds(op.condition)
        ends = [
          self.region(op.then if taken else op.otherwise, written) for taken in range(low, high + 1)
        ]
        written = {ref: ends[0][ref] & ends[-1][ref] for ref in written}
        continue
      for inner in op.regions:
        self.region(inner, written)
      for ref in op.reads:
        for root in memory.roots(ref).intersection(self.scratch):
          if not _covers(sorted(written[root]), _may_read(ref, root)):
            self.stale.add(root)
      self._note_writes(op, written, ())
    return written

  def _note_writes(self, op: ir.Op, written: Coverage, loops: tuple[ir.Value, ...]) -> None:
    if isinstance(op, ops.For):
      start, stop = op.start.known, op.stop.known
      if start is not None and stop is not None and start < stop:
        for inner in op.body.ops:
          self._note_writes(inner, written, (*loops, op.counter))
    whole_copy = isinstance(op, ops.Copy) and all(
      Linear.of(size) == Linear(n) for size, n in zip(op.sizes, op.dst.shape)
    )
    if whole_copy or (isinstance(op, ops.Store) and op.mask is None):
      (ref,) = op.writes
      for root in memory.roots(ref).intersection(self.scratch):
        if (box := _must_write(ref, root, loops)) is not None:
          written[root] |= {box}
