"""Gives an interval to each counter that a loop carries and that wraps around to its start.

A pipeline counts its grid so. Once `simplify` has spread the intervals, its blocks are seen to be
whole and in range.

    for(0, 12, 0) ^(%trip, %j):  %next = add(%j, 1);  yield select(eq(%next, 4), 0, %next)
becomes
    for(0, 12, 0) ^(%trip, %j in [0, 3]):  ...
"""

from smalti.mosaic import ir
from smalti.mosaic.analysis import ranges
from smalti.mosaic.ir import intervals, ops


def run(kernel: ir.Kernel) -> None:
  for loop in kernel.body.walk():
    if isinstance(loop, ops.For):
      for init, carried, updated in zip(loop.inits, loop.body.args[1:], loop.body.yields):
        if bounds := _invariant(init, carried, updated):
          carried.bounds = bounds


def _invariant(init: ir.Value, carried: ir.Value, updated: ir.Value) -> intervals.Interval | None:
  """The guess is all from the start to just below the limit. Induction must confirm it."""
  if carried.rank or not carried.dtype.is_integer or not (wrap := ops.computing(updated, "select")):
    return None
  condition, restart, stepped = wrap.args
  test = ops.computing(condition, "eq")
  if not test or test.args[0] is not stepped or (limit := test.args[1].known) is None:
    return None
  low, high = min(intervals.of(x)[0] for x in (init, restart)), limit - 1
  if low >= high or any(intervals.of(x)[1] > high for x in (init, restart)):
    return None
  least, most = ranges.Ranges({carried: (low, high)})(stepped)
  return (low, high) if low <= least and most <= limit else None
