"""Where an operand lies in the whole array, if the call is one device's part of a larger one.

Only messages ask, so that they read as on one device.
"""

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder


def whole_shape(array: ir.Value) -> ir.Shape:
  op = array.made_by(ops.Operand)
  return op.shard.whole if op and op.shard else array.shape


def origin(b: Builder, kernel: ir.Kernel, array: ir.Value) -> list[ir.Value]:
  """The index in the whole array of the first element of `array`."""
  op, starts = array.made_by(ops.Operand), [b.index(0)] * array.rank
  if op and op.shard:
    operands = (x for x in kernel.body.ops if isinstance(x, ops.Operand))
    offsets = next(x.result for x in operands if x.index == op.shard.offsets)
    for dim, n, block in op.shard.starts:
      starts[dim] = b.mul(b.index(b.load(b.at(offsets, n))), block)
  return starts
