"""Numbers the buffers, and starts the sanitizer's runtime right after the operands.

    %o = operand();  %t = alloc()
becomes
    %o = operand() {number=0};  probe start(%origins, ..., %o);  %t = alloc() {number=1}
"""

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.analysis import shards
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder
from smalti.mosaic.sanitize import probes


def run(kernel: ir.Kernel) -> None:
  roots = [op for op in kernel.body.walk() if isinstance(op, (ops.Operand, ops.Alloc, ops.Block))]
  for number, op in enumerate(roots):
    op.number = number
  operands = [op for op in kernel.body.ops if isinstance(op, ops.Operand)]
  b = Builder(ir.Region(ops=list(operands)), kernel.loc)
  origins = b.table(np.zeros(1, np.uint8), dtypes.U8)
  # Naming the outputs keeps one that the kernel never touches from being dropped.
  outputs = [op.result for op in operands if op.role == "output"]
  races = probes.checks_of(kernel).races
  probes.probe(b, "start", [origins, races is not None, races == "warn", *outputs])
  for array in (op.result for op in operands if op.shard):
    origin = probes.listed(shards.origin(b, kernel, array))
    probes.probe(b, "shard", [*probes.identity(b, array), *origin])
  kernel.body.ops = b.region.ops + [op for op in kernel.body.ops if not isinstance(op, ops.Operand)]


def set_origins(kernel: ir.Kernel, origins: bytes) -> None:
  """Gives the runtime the table of taint's origins, which is only known after a later pass."""
  start = next(op for op in kernel.body.ops if isinstance(op, ops.Probe) and op.function == "start")
  b = Builder(ir.Region(), kernel.loc)
  _, *others = start.arguments
  start.arguments = [b.table(np.frombuffer(origins, np.uint8), dtypes.U8), *others]
  kernel.body.ops[:0] = b.region.ops
