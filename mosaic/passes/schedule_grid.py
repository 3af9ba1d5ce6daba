"""Marks the grid axes whose steps are proved independent. What the kernel claims is not trusted.

    grid(4, 8) ^(%i, %k):  %o = block(%out, %i);  store(%o, add(load(%o), ...))
becomes
    grid(4, 8) {independent=(True, False), ordered_because=(None, "two of its steps may ...")}
"""

from smalti.mosaic import ir
from smalti.mosaic.analysis import independence, loggable, memory
from smalti.mosaic.ir import ops


def run(kernel: ir.Kernel) -> None:
  top = set(kernel.body.ops)
  for grid in kernel.body.walk():
    if not isinstance(grid, ops.Grid):
      continue
    if grid in top:
      found = _dependences(grid, loggable.arrays(kernel))
      grid.ordered_because = tuple(d.reason if d else None for d in found)
    else:
      grid.ordered_because = (independence.ON_CORES,) * len(grid.sizes)
    grid.independent = tuple(reason is None for reason in grid.ordered_because)


def _dependences(grid: ops.Grid, arrays: set[ir.Value]) -> list[independence.Dependence | None]:
  """That the steps write different places of `arrays` may be left for a log to show."""
  logged: dict[ir.Value, None] = {}
  if arrays and _updates_in_place(grid):
    arrays = set()

  def is_logged(dependence: independence.Dependence) -> bool:
    if dependence.array is None or dependence.array not in arrays:
      return False
    logged[dependence.array] = None
    return True

  found = independence.dependences(grid, is_logged)
  if logged and any(found):  # Only a grid that is wholly independent can be run twice.
    return independence.dependences(grid)
  grid.logged = list(logged)
  return found


def _updates_in_place(grid: ops.Grid) -> bool:
  """Whether running it again could give another result."""
  walk = list(grid.step.walk())
  return any(map(memory.is_operand, memory.read_roots(walk) & memory.written_roots(walk)))
