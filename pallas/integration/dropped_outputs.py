"""Makes scratch of an output that the program drops, and whose block never moves.

Older kernels, such as splash attention before JAX 0.12, get their scratch this way. Steps that
share such a block do not race, since nobody reads what the chip writes back.
"""

from smalti.mosaic import ir
from smalti.mosaic.analysis import blocks, bounds
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend.interface import Interface
from smalti.pallas.frontend.semantics import Target


def make_scratch(interface: Interface, dropped: frozenset[int]) -> None:
  kernel = interface.kernel
  if interface.semantics.target not in (Target.MOSAIC_TPU, Target.CPU) or kernel.collective:
    return
  first = len(interface.in_avals)
  outputs = [
    op for op in kernel.body.ops if isinstance(op, ops.Operand) and op.index - first in dropped
  ]
  for output in outputs:
    users = [op for op in kernel.body.walk() if output.result in op.operands]
    if len(users) == 1 and isinstance(block := users[0], ops.Block) and _stays_inside(block):
      _replace(kernel.body, block)
      kernel.body.ops.remove(output)


def _stays_inside(block: ops.Block) -> bool:
  return all(start.known is not None for start in block.starts) and not bounds.may_overhang(block)


def _replace(body: ir.Region, block: ops.Block) -> None:
  def visit(b: Builder, op: ir.Op) -> None:
    if isinstance(op, ops.Grid) and block in blocks.of(op):
      scratch = b.alloc(block.result.shape, block.result.dtype, block.name, block.space)
      op.step.ops.remove(block)
      rewrite.substitute(op.step, {block.result: scratch})

  rewrite.rewrite(body, visit)
