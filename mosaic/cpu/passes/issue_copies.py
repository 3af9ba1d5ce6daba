"""Performs each asynchronous copy where it is issued, and then signals its semaphores.

    async(4096, written=[%done]):  copy(%dst, %src)
becomes
    copy(%dst, %src) {asynchronous=True};  semaphore_signal(%done, 4096)
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder


def run(kernel: ir.Kernel) -> None:
  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if not isinstance(op, ops.Async):
      return [] if isinstance(op, (ops.Drain, ops.Free)) else None
    for copy in (inner for inner in op.walk() if isinstance(inner, ops.Copy)):
      copy.asynchronous = True
    b.region.ops += op.accesses.ops
    for cell in op.signalled:
      b.op(ops.SemaphoreSignal(cell, op.amount))
    return []

  rewrite.rewrite(kernel.body, visit)
