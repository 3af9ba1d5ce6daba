"""Marks the grid axes whose steps are proved independent. What the kernel claims is not trusted.

    grid(4, 8) ^(%i, %k):  %o = block(%out, %i);  store(%o, add(load(%o), ...))
becomes
    grid(4, 8) {independent=(True, False), ordered_because=(None, "two of its steps may ...")}
"""

from smalti.mosaic import ir
from smalti.mosaic.analysis import independence, memory
from smalti.mosaic.ir import ops


def run(kernel: ir.Kernel) -> None:
  top = set(kernel.body.ops)
  for grid in kernel.body.walk():
    if not isinstance(grid, ops.Grid):
      continue
    if grid in top:
      found = _dependences(grid)
      grid.ordered_because = tuple(d.reason if d else None for d in found)
    else:
      grid.ordered_because = (independence.ON_CORES,) * len(grid.sizes)
    grid.independent = tuple(reason is None for reason in grid.ordered_because)


def _dependences(grid: ops.Grid) -> list[independence.Dependence | None]:
  """Steps write the same to an array that none reads, however often and in whatever order they run.

  So those of a replayable grid need only be shown, afterwards, to have written different places.
  """
  if not grid.replayable:
    return independence.dependences(grid)
  walk = list(grid.step.walk())
  scatters = (op for op in walk if isinstance(op, ops.Scatter))  # Too many places to log.
  excluded = memory.read_roots(walk) | memory.written_roots(scatters)
  logged: dict[ir.Value, None] = {}

  def is_logged(dependence: independence.Dependence) -> bool:
    if dependence.array is None or dependence.array in excluded:
      return False
    logged[dependence.array] = None
    return True

  found = independence.dependences(grid, is_logged)
  if any(found):  # A log takes each thread to run whole steps in order.
    return independence.dependences(grid)
  grid.logged = list(logged)
  return found
