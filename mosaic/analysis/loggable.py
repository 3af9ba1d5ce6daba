"""Finds the arrays of which a log of the writes can tell, after a run, what no proof could before.

That is whether two steps wrote the same place, and which places none wrote. Nothing reads such an
array, so neither the order of its writes nor its first contents can change what the steps do.
"""

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops

_SHORTEST_RUN = 32  # In bytes. To log less takes longer than threads save.


def arrays(kernel: ir.Kernel) -> set[ir.Value]:
  """The operands that only a replayable grid touches, and that it only writes, in long runs."""
  grids = [op for op in kernel.body.ops if isinstance(op, ops.Grid) and op.replayable]
  if not grids:
    return set()
  fit = {op for grid in grids for op in grid.step.walk() if _writes_runs(op)}
  walk = list(kernel.body.walk())
  excluded = memory.read_roots(walk) | memory.written_roots(op for op in walk if op not in fit)
  return {root for root in memory.written_roots(fit) - excluded if root.made_by(ops.Operand)}


def _writes_runs(op: ir.Op) -> bool:
  if not (isinstance(op, ops.Copy) or (isinstance(op, ops.Store) and op.mask is None)):
    return False
  (ref,) = op.writes
  dims = zip(ref.shape, memory.strides(ref))
  return any(stride == 1 and n * ref.dtype.itemsize >= _SHORTEST_RUN for n, stride in dims)
