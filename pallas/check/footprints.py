"""The part of each operand that each of a grid's first steps touches."""

import itertools
from collections.abc import Iterator

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import elementwise, intervals
from smalti.pallas.report.explanation import MOST_STEPS, Box, Footprint


def first_steps(grid: ir.Op) -> list[tuple[int, ...]]:
  """A size that is only known at run time is taken to be 4."""
  sizes = (min(MOST_STEPS, 4 if n.known is None else n.known) for n in grid.operands)
  return list(itertools.islice(itertools.product(*map(range, sizes)), MOST_STEPS))


def of(grid: ir.Op) -> Iterator[Footprint]:
  (step,) = grid.regions
  windows: dict[ir.Value, list[IndexMap]] = {}
  outputs = memory.written_roots(step.walk())
  for op in step.walk():
    refs = op.operands[:1] if op.name == "block" else memory.refs_read(op) + memory.refs_written(op)
    for array, where in map(memory.locate, refs):
      if (operand := array.made_by("operand")) and array.rank:
        if op.name == "block":
          windows.setdefault(array, []).append((IndexMap.of(op) or where).then(where))
          outputs.update([array] * op["output"])
        elif operand["space"] != "smem":
          windows.setdefault(array, []).append(where)
  known: list[dict[ir.Value, intervals.Interval]] = [
    {index: (i, i) for index, i in zip(step.args, ids)} for ids in first_steps(grid)
  ]
  for array, places in windows.items():
    try:
      boxes = tuple(_box(array.shape, places, each) for each in known)
    except (_DependsOnData, RecursionError):
      boxes = None
    yield Footprint(memory.definition(array)["name"], array.shape, array in outputs, boxes)


class _DependsOnData(Exception):
  pass


def _box(shape: ir.Shape, places: list[IndexMap], known: dict[ir.Value, intervals.Interval]) -> Box:
  def extent(dim: int) -> tuple[int, int]:
    lows, highs = [], []
    for where in places:
      start = where.starts[dim]
      ends = [sorted(factor * end for end in _interval(x, known)) for x, factor in start.terms]
      lows.append(start.constant + sum(low for low, _ in ends) + where.reach(dim)[0])
      highs.append(start.constant + sum(high for _, high in ends) + where.reach(dim)[1])
    low, high = (min(max(end, 0), shape[dim]) for end in (min(lows), max(highs) + 1))
    return low, high

  return tuple(map(extent, range(len(shape))))


def _interval(x: ir.Value, known: dict[ir.Value, intervals.Interval]) -> intervals.Interval:
  if x not in known:
    op, found = x.op, None
    if x.known is None and op is not None:
      if op.name in ("load", "gather", "call") or x.dtype.is_float:
        raise _DependsOnData
      if op.name == "annotate":
        found = _interval(op.operands[0], known)
      elif op.name in elementwise.OPS:
        found = intervals.infer(op.name, [_interval(v, known) for v in op.operands], x.dtype)
    known[x] = found or intervals.of(x)
  return known[x]
