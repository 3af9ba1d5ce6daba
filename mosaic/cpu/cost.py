"""Rough estimates of how long code takes, in vector instructions."""

from smalti.mosaic import ir
from smalti.mosaic.cpu.ops import DotElement, Nest
from smalti.mosaic.ir import intervals, ops

MEMORY_BOUND = 12  # The most work for each element at which a nest still waits for memory.

_LANES = 8
_ASSUMED_TRIPS = 64  # Of a loop whose count is only known at run time.


def trips(count: ir.Value) -> int:
  return max(
    0, intervals.of(count)[1] if count.known else min(intervals.of(count)[1], _ASSUMED_TRIPS)
  )


def work(region: ir.Region) -> int:
  return sum(map(_work, region.ops))


def _work(op: ir.Op) -> int:
  match op:
    case ops.Elementwise():
      return 1 + op.result.size * op.cost // _LANES
    case ops.For(stop=count) | ops.Fork(count=count):
      return work(op.body) * max(1, trips(count))
    case ops.While():
      return (work(op.test) + work(op.body)) * _ASSUMED_TRIPS
    case ops.Dot():
      return op.result.size * op.lhs.shape[-1] // _LANES
    case ops.Load(ref=x) | ops.Store(ref=x) | ops.Copy(dst=x) | ops.Reduce(source=x):
      return 1 + 2 * x.size // _LANES
    case ops.Gather():
      return 1 + op.result.size
    case ops.Scatter():
      return 1 + op.value.size
  return max(map(work, op.regions), default=0)


def of_element(nest: Nest) -> int:
  """The work of a nest for one register of elements."""
  costs: dict[type[ir.Op], int] = {ops.Constant: 0, ops.Gather: _LANES, ops.Scatter: _LANES}
  if nest.dot:
    costs[DotElement] = nest.dot.lhs.shape[1]
  return sum(
    op.cost if isinstance(op, ops.Elementwise) else costs.get(type(op), 1) for op in nest.body.ops
  )
