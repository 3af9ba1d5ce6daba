"""The part of each operand that each of a grid's first steps touches."""

import itertools
from collections.abc import Iterator

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory, ranges
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import ops
from smalti.pallas.report.explanation import MOST_STEPS, Box, Footprint


def first_steps(grid: ops.Grid) -> list[tuple[int, ...]]:
  """A size that is only known at run time is taken to be 4."""
  sizes = (min(MOST_STEPS, 4 if n.known is None else n.known) for n in grid.sizes)
  return list(itertools.islice(itertools.product(*map(range, sizes)), MOST_STEPS))


def of(grid: ops.Grid) -> Iterator[Footprint]:
  step = grid.step
  windows: dict[ir.Value, list[IndexMap]] = {}
  outputs = memory.written_roots(step.walk())
  for op in step.walk():
    refs = [op.source] if isinstance(op, ops.Block) else [*op.reads, *op.writes]
    for array, where in map(memory.locate, refs):
      if (operand := array.made_by(ops.Operand)) and array.rank:
        if isinstance(op, ops.Block):
          windows.setdefault(array, []).append(IndexMap.of_window(op).then(where))
          outputs.update([array] * op.output)
        elif operand.space is not ir.Space.SMEM:
          windows.setdefault(array, []).append(where)
  steps = [
    ranges.Ranges({index: (i, i) for index, i in zip(step.args, ids)}) for ids in first_steps(grid)
  ]
  for array, places in windows.items():
    indices = [x for where in places for start in where.starts for x, _ in start.terms]
    unknown = any(each.depends_on_data(x) for each in steps[:1] for x in indices)
    boxes = None if unknown else tuple(_box(array.shape, places, each) for each in steps)
    yield Footprint(memory.buffer(array).name, array.shape, array in outputs, boxes)


def _box(shape: ir.Shape, places: list[IndexMap], interval: ranges.Ranges) -> Box:
  def extent(dim: int) -> tuple[int, int]:
    lows, highs = [], []
    for where in places:
      start = where.starts[dim]
      ends = [sorted(factor * end for end in interval(x)) for x, factor in start.terms]
      lows.append(start.constant + sum(low for low, _ in ends) + where.reach(dim)[0])
      highs.append(start.constant + sum(high for _, high in ends) + where.reach(dim)[1])
    low, high = (min(max(end, 0), shape[dim]) for end in (min(lows), max(highs) + 1))
    return low, high

  return tuple(map(extent, range(len(shape))))
