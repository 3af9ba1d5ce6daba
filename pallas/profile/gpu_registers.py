"""How many registers a thread needs, which decides occupancy and spills.

Arithmetic streams through registers, in whatever order the compiler likes. So only the tiles that
are live where a warpgroup synchronises are counted: accumulators, and what it carries past a wait.
"""

from collections.abc import Callable, Iterable

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops

_OTHERS = 24  # For addresses, counters and temporaries.


class Pressure:
  """`at` has the registers that are live where each region needs most."""

  def __init__(self, kernel: ir.Kernel, elements: Callable[[ir.Value], float]) -> None:
    self._elements = elements
    self._cheap: set[ir.Value] = set()  # Tiles that follow from scalars, and can be made again.
    for op in kernel.body.walk():
      if isinstance(op, (ops.Elementwise, ops.TileOp)):
        if all(x in self._cheap or not x.is_array for x in op.operands):
          self._cheap.add(op.result)
    self.at: dict[ir.Op, float] = {}
    self._region(kernel.body, set())
    self.most = max(self.at.values(), default=_OTHERS)

  def _held(self, values: Iterable[ir.Value]) -> set[ir.Value]:
    found = set()
    for x in values:
      if x.is_ref:
        found |= {root for root in memory.roots(x) if memory.buffer(root).space is ir.Space.REGS}
      elif x.is_array and x not in self._cheap:
        while isinstance(x.op, (ops.Annotate, ops.Broadcast)):
          x = x.op.source
        found.add(x)
    return found

  def _region(self, region: ir.Region, after: set[ir.Value]) -> None:
    live, own = after | self._held(region.yields), {}
    for op in reversed(region.ops):
      live -= set(op.results)
      captured = self._held(x for inner in op.regions for x in inner.captures())
      if isinstance(op, (ops.Async, ops.Drain, ops.SemaphoreWait)):
        words = (self._elements(x) * x.dtype.bits / 32 for x in live | captured)
        own[op] = _OTHERS + sum(words)
      else:
        for inner in op.regions:
          self._region(inner, live | captured if op.repeats else live)
      live |= captured | self._held(op.operands)
      if isinstance(op, ops.Store):  # What all of a ref held before is dead.
        live.discard(op.ref)
    if own:
      peak = max(own, key=own.__getitem__)
      self.at[peak] = own[peak]
