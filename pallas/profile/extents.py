"""Guesses how far an index goes, when its end is unknown, from the refs that it indexes."""

import functools

from smalti.mosaic import ir
from smalti.mosaic.analysis import ranges
from smalti.mosaic.ir import ops

_DEPTH = 12  # Of the arithmetic that is seen through.


def steps_that_fit(index: ir.Value, region: ir.Region) -> int | None:
  """How many values from 0 keep inside their arrays all the windows that move with `index`."""
  at_first = ranges.Ranges({index: (0, 0)})

  def room(start: ir.Value, size: int) -> int:
    """A flat table has a row for each value of another index, and the last row ends with it."""
    furthest = at_first(start)[1]
    return size - furthest if 0 <= furthest < size else size

  counts = [
    -(-room(start, size) // slope)
    for op in region.walk()
    if isinstance(op, (ops.View, ops.Block))
    for start, size in zip(op.starts, op.source.shape)
    if (slope := _slope(start, index)) > 0
  ]
  return min(counts, default=None)


def trips_that_fit(loop: ops.While) -> int | None:
  """The same, for any counter that the loop carries."""
  counts = []
  for before, after in zip(loop.body.args, loop.body.yields):
    step = ops.computing(after, "add")
    if step and step.args[0] is before and (increment := step.args[1].known or 0) > 0:
      if (count := steps_that_fit(before, loop.body)) is not None:
        counts.append(-(-count // increment))
  return min(counts, default=None)


def _slope(x: ir.Value, index: ir.Value, depth: int = _DEPTH) -> int:
  """What `x` gains when `index` gains one, or 0 if that is not plain."""
  if x is index or not depth:
    return int(x is index)
  slope = functools.partial(_slope, index=index, depth=depth - 1)
  match x.op:
    case ops.Annotate(source=a) | ops.Elementwise(kind="convert", args=[a]):
      return slope(a)
    case ops.Elementwise(kind="add", args=[a, b]):
      return slope(a) + slope(b)
    case ops.Elementwise(kind="sub", args=[a, b]):
      return slope(a) - slope(b)
    case ops.Elementwise(kind="mul", args=[a, b]):
      return slope(a) * (b.known or 0) + slope(b) * (a.known or 0)
  return 0
