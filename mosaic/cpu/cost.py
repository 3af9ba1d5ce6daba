"""Rough estimates of how long code takes, in vector instructions."""

from smalti.mosaic import ir
from smalti.mosaic.ir import elementwise, intervals

_LANES = 8
_ASSUMED_TRIPS = 64  # Of a loop whose count is only known at run time.


def trips(count: ir.Value) -> int:
  return max(
    0, intervals.of(count)[1] if count.known else min(intervals.of(count)[1], _ASSUMED_TRIPS)
  )


def work(region: ir.Region) -> int:
  total = 0
  for op in region.ops:
    inner = [work(r) for r in op.regions]
    if op.name in ("for", "fork"):
      total += inner[0] * max(1, trips(op.operands[op.name == "for"]))
    elif op.name == "while":
      total += sum(inner) * _ASSUMED_TRIPS
    elif op.regions:
      total += max(inner)
    elif op.name == "dot":
      total += op.result.size * op.operands[0].shape[-1] // _LANES
    elif op.name in elementwise.OPS:
      total += 1 + op.result.size * elementwise.OPS[op.name].cost // _LANES
    elif op.name in ("load", "store", "copy", "reduce"):
      total += 1 + 2 * op.operands[0].size // _LANES
    elif op.name in ("gather", "scatter"):
      total += 1 + op.operands[-1].size
  return total


def of_element(nest: ir.Op) -> int:
  """The work of a nest for one register of elements."""
  costs = {"constant": 0, "gather": _LANES, "scatter": _LANES}
  return sum(
    elementwise.OPS[op.name].cost if op.name in elementwise.OPS else costs.get(op.name, 1)
    for op in nest.regions[0].ops
  )
