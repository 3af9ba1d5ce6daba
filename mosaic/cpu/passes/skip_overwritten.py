"""Skips a store to an output block at the steps after which the same store overwrites it.

Kernels that sum over a grid axis often write their result at every step, since that is free on
the chip, where a block only leaves for its array when its index changes.

    grid(%i, %k):                       grid(%i, %k):
      %o = block(%out, %i)                %o = block(%out, %i)
      store(%o, %sum)                     if %k + 1 == 4: store(%o, %sum)
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import blocks, memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder


def run(kernel: ir.Kernel) -> None:
  for grid in [op for op in kernel.body.walk() if isinstance(op, ops.Grid)]:
    _skip_in(grid)


def _skip_in(grid: ops.Grid) -> None:
  step = grid.step
  still = {
    op.result: axes
    for op in blocks.of(grid)
    if op.output and (axes := [a for a in blocks.still_axes(grid, op) if not grid.independent[a]])
  }
  still = {ref: axes for ref, axes in still.items() if _is_only_stored_to(ref, step)}
  stores = {op for op in step.ops if isinstance(op, ops.Store) and op.mask is None}

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if not isinstance(op, ops.Store) or op not in stores:
      return None
    block, where = memory.locate(op.ref)
    if block not in still or not _is_fixed(where):
      return None
    last = [b.apply("eq", b.add(step.args[axis], 1), grid.sizes[axis]) for axis in still[block]]
    with b.when(b.all(last)):
      b.region.ops.append(op)
    return []

  if still:
    rewrite.rewrite(step, visit)


def _is_fixed(where: IndexMap) -> bool:
  return not any(start.terms for start in where.starts)


def _is_only_stored_to(block: ir.Value, step: ir.Region) -> bool:
  """Whether nothing in a step can see what `block`, or its array, holds."""
  own = block.made_by(ops.Block)
  assert own is not None
  array = memory.roots(own.source)
  for op in step.walk():
    touched = {root for x in op.operands if x.is_ref for root in memory.roots(x)}
    if op is not own and not array.isdisjoint(touched):
      return False
    if block in touched and not isinstance(op, (ops.View, ops.Store)):
      return False
  return True
