"""Merges two nests that update the same memory in turn, so that it is read and written once.

    nest():  write(%acc, mul(read(%acc), %scale))
    matmul(%product, ...)
    nest():  write(%acc, add(read(%acc), read(%product)))
becomes
    matmul(%product, ...)
    nest():  write(%acc, add(mul(read(%acc), %scale), read(%product)))
"""

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu import cost
from smalti.mosaic.cpu.ops import Nest, Read, Write
from smalti.mosaic.ir import ops, rewrite

_FARTHEST = 4  # Over how many other accesses of memory a nest moves.


def run(kernel: ir.Kernel) -> None:
  for region in kernel.body.regions():
    recent: list[ir.Op] = []
    merged = set()
    for op in region.ops:
      if any(inner.has_side_effect or inner.synchronizes for inner in op.walk()):
        recent = []
      elif op.regions or op.reads or op.writes:
        if isinstance(op, Nest) and (earlier := _earlier_update(op, recent)):
          _merge(earlier, op)
          merged.add(earlier)
          recent.remove(earlier)
        recent = [*recent[-_FARTHEST:], op]
    region.ops = [op for op in region.ops if op not in merged]


def _update(op: ir.Op) -> Write | None:
  """The write of a nest that has no other effect, and reads that buffer only where it writes."""
  if not isinstance(op, Nest) or not isinstance(write := op.body.ops[-1], Write):
    return None
  if write.mask or 0 in (s for n, s in zip(op.shape, memory.strides(write.ref)) if n > 1):
    return None
  for inner in op.body.ops[:-1]:
    if memory.has_effect(inner) or isinstance(inner, ops.Gather):
      return None
    if _reads_buffer_of(inner, write) and memory.locate(inner.reads[0]) != memory.locate(write.ref):
      return None
  return write


def _reads_buffer_of(op: ir.Op, write: Write) -> bool:
  return not memory.read_roots([op]).isdisjoint(memory.roots(write.ref))


def _earlier_update(nest: Nest, recent: list[ir.Op]) -> Nest | None:
  """A nest that writes just what `nest` writes, and that can wait until then."""
  if (write := _update(nest)) is None:
    return None
  read: set[ir.Value] = set()
  written: set[ir.Value] = set()
  for op in reversed(recent):
    if isinstance(op, Nest) and (other := _update(op)):
      if memory.locate(other.ref) == memory.locate(write.ref):
        is_short = cost.of_element(op) + cost.of_element(nest) <= cost.MEMORY_BOUND
        is_unseen = memory.roots(write.ref).isdisjoint(read | written)
        has_its_inputs = written.isdisjoint(memory.read_roots(op.walk()))
        return op if is_short and is_unseen and has_its_inputs else None
    read |= memory.read_roots(op.walk())
    written |= memory.written_roots(op.walk())
  return None


def _merge(earlier: Nest, nest: Nest) -> None:
  *first, write = earlier.body.ops
  assert isinstance(write, Write)
  reads = [op for op in nest.body.ops if isinstance(op, Read) and _reads_buffer_of(op, write)]
  rewrite.substitute(nest.body, {op.result: write.value for op in reads})
  nest.body.ops[:0] = first
