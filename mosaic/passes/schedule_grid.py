"""Marks the grid axes whose steps are proved independent. What the kernel claims is not trusted.

    grid(4, 8) ^(%i, %k):  %o = block(%out, %i);  store(%o, add(load(%o), ...))
becomes
    grid(4, 8) {independent=(True, False), ordered_because=(None, "two of its steps may ...")}
"""

from smalti.mosaic import ir
from smalti.mosaic.analysis import independence
from smalti.mosaic.ir import ops


def run(kernel: ir.Kernel) -> None:
  top = set(kernel.body.ops)
  for grid in kernel.body.walk():
    if not isinstance(grid, ops.Grid):
      continue
    if grid in top:
      found = independence.dependences(grid)
      grid.ordered_because = tuple(d.reason if d else None for d in found)
    else:
      grid.ordered_because = (independence.ON_CORES,) * len(grid.sizes)
    grid.independent = tuple(reason is None for reason in grid.ordered_because)
