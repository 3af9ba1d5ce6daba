"""Passes an operand that XLA would broadcast as it is before that, with strides of zero.

TPU kernels take a row's statistics or segment ids repeated over 128 lanes, so their wrappers
broadcast them just before the call. On a CPU that would be 128 times the memory traffic.
"""

from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, memory
from smalti.mosaic.ir import ops
from smalti.pallas.frontend.interface import Interface

# Below this it is cheaper to broadcast than to risk compiling one kernel in two ways.
_WORTHWHILE_BYTES = 64 << 10
_READS_BY_INDEX = (ops.View, ops.Reading)


def source_shape(operand: Any) -> ir.Shape | None:
  """If an MLIR value is a broadcast: its shape, but 1 in each dimension along which it repeats."""
  producer = operand.owner
  if getattr(producer, "name", None) != "stablehlo.broadcast_in_dim":
    return None
  sizes = dict(zip(producer.attributes["broadcast_dimensions"], producer.operands[0].type.shape))
  return tuple(sizes.get(d, 1) for d in range(operand.type.rank))


def narrow(interface: Interface, sources: Sequence[ir.Shape | None]) -> None:
  """`sources` has the `source_shape` of each of the call's operands."""
  kernel = interface.kernel
  if kernel.checks:  # The sanitizer tells elements apart by their addresses.
    return
  for op in kernel.body.ops:
    if not isinstance(op, ops.Operand) or op.index >= len(sources) or op.index in interface.aliases:
      continue
    ref, index = op.result, op.index
    if ref.size * ref.dtype.itemsize < _WORTHWHILE_BYTES:
      continue
    shape = sources[index] or ref.shape
    if shape != ref.shape == interface.in_avals[index].shape and _takes_any_strides(kernel, ref):
      dense = memory.dense_strides(shape)
      op.strides = tuple(0 if n == 1 else s for n, s in zip(shape, dense))
      interface.narrowed[index] = shape


def _takes_any_strides(kernel: ir.Kernel, array: ir.Value) -> bool:
  """Whether the kernel only reads `array`, by index, and through blocks that are used in place."""
  roots = {array}
  for op in kernel.body.walk():
    if not any(x.is_ref and not roots.isdisjoint(memory.roots(x)) for x in op.operands):
      continue
    if isinstance(op, ops.Block) and not bounds.may_overhang(op):
      roots.add(op.result)
    elif not isinstance(op, _READS_BY_INDEX):
      return False
  return True
