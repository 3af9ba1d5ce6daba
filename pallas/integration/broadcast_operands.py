"""Passes an operand that XLA would broadcast as it is before that, with strides of zero.

TPU kernels take a row's statistics or segment ids repeated over 128 lanes, so their wrappers
broadcast them just before the call. On a CPU that would be 128 times the memory traffic.
"""

from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu.passes import place_blocks
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend.interface import Interface

# Below this it is cheaper to broadcast than to risk compiling one kernel in two ways.
_WORTHWHILE_BYTES = 64 << 10
_READS_BY_INDEX = ("view", "load", "gather")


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
  if "checks" in kernel.attrs:  # The sanitizer tells elements apart by their addresses.
    return
  for op in kernel.body.ops:
    if op.name != "operand" or op["index"] >= len(sources) or op["index"] in interface.aliases:
      continue
    ref, index = op.result, op["index"]
    if ref.size * ref.dtype.itemsize < _WORTHWHILE_BYTES:
      continue
    shape = sources[index] or ref.shape
    if shape != ref.shape == interface.in_avals[index].shape and _takes_any_strides(kernel, ref):
      dense = memory.dense_strides(shape)
      op.attrs["strides"] = tuple(0 if n == 1 else s for n, s in zip(shape, dense))
      interface.narrowed[index] = shape


def _takes_any_strides(kernel: ir.Kernel, array: ir.Value) -> bool:
  """Whether the kernel only reads `array`, by index, and through blocks that are used in place."""
  roots = {array}
  for op in kernel.body.walk():
    if not any(x.is_ref and not roots.isdisjoint(memory.roots(x)) for x in op.operands):
      continue
    if op.name == "block" and place_blocks.is_whole(Builder(ir.Region()), op).known == 1:
      roots.add(op.result)
    elif op.name not in _READS_BY_INDEX:
      return False
  return True
