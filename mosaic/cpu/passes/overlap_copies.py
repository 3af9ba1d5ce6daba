"""In a kernel whose grid runs on one thread, lets other threads do its asynchronous copies.

Before each access, the kernel waits for the queued copies that overlap it. So copies still seem to
take effect where they are issued, whatever semaphores the kernel waits for. The runtime thus sees
each access to an output that only such copies write, and fills no part that they write first.

    copy(%buffer, %x) {asynchronous=True};  nest():  read(%buffer)
becomes
    copy(%buffer, %x) {queued=True};  await_copies(%buffer) {first=0, end=4096};  nest():  ...
"""

from collections.abc import Iterable

from smalti.mosaic import ir
from smalti.mosaic.analysis import liveness, memory
from smalti.mosaic.cpu.ops import AwaitCopies, Nest, SharedProducts
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder

_WORTHWHILE_BYTES = 2 << 10


def run(kernel: ir.Kernel) -> None:
  walk = list(kernel.body.walk())
  if kernel.max_workers > 1 or any(isinstance(op, ops.Probe) for op in walk):
    return
  # All members and devices share a thread, and so a queue. Only a ref's own strides tell which of
  # a peer's bytes to wait for.
  if any(isinstance(op, ops.Peer) for op in walk):
    if any(None in memory.strides(ref) for op in walk for ref in _refs(op)):
      return
  # Waiting for copies costs more than a scalar access does.
  by_scalars = _roots(op for op in walk if isinstance(op, (ops.Load, ops.Store, ops.SemaphoreOp)))
  copies = [op for op in walk if isinstance(op, ops.Copy) and op.asynchronous]
  queued = {
    op
    for op in copies
    if op.dst.size * op.dst.dtype.itemsize >= _WORTHWHILE_BYTES
    and by_scalars.isdisjoint(_roots([op]))
  }
  if not queued:
    return
  shared = _roots(queued) & memory.written_roots(walk)
  copied = shared - memory.written_roots(op for op in walk if op not in queued)
  operands = (op for op in kernel.body.ops if isinstance(op, ops.Operand) and op.role == "output")
  kernel.awaited = [op.index for op in operands if op.result in copied]
  wholes = (op for op in walk if isinstance(op, (Nest, SharedProducts)))  # No wait can go inside.
  parts = {inner for op in wholes for inner in op.body.walk()}

  def visit(b: Builder, op: ir.Op) -> None:
    if isinstance(op, ops.Copy) and op in queued:
      op.queued = True
    elif op not in parts:
      for ref in dict.fromkeys(_awaited(op)):
        if not shared.isdisjoint(memory.roots(ref)):
          _await_copies(b, ref)

  rewrite.rewrite(kernel.body, visit)
  for region in kernel.body.regions():
    if buffers := {op.result for op in region.ops if isinstance(op, ops.Alloc)} & shared:
      _await_after_last_use(region, buffers)


def _await_after_last_use(region: ir.Region, buffers: set[ir.Value]) -> None:
  """That is when a buffer's memory goes to another."""
  dying_at = liveness.of(region).dying_at
  old, region.ops = region.ops, []
  for op in old:
    region.ops.append(op)
    for holder in dying_at[op]:
      if isinstance(holder, ops.Alloc) and holder.result in buffers:
        _await_copies(Builder(region, op.loc), holder.result)


def _awaited(op: ir.Op) -> list[ir.Value]:
  """Refs that cover what `op` touches, and that exist before it. Control flow has none."""
  if isinstance(op, SharedProducts):
    return [x for x in op.body.captures() if x.is_ref]
  if isinstance(op, Nest) or not op.regions:
    return [ref for inner in op.walk() for ref in _refs(inner)]
  return []


def _refs(op: ir.Op) -> list[ir.Value]:
  return [*op.reads, *op.writes]


def _roots(walk: Iterable[ir.Op]) -> set[ir.Value]:
  return {root for op in walk for ref in _refs(op) for root in memory.roots(ref)}


def _await_copies(b: Builder, ref: ir.Value) -> None:
  strides = memory.strides(ref)
  if None in strides:
    for root in sorted(memory.roots(ref), key=lambda root: root.serial):
      _await_copies(b, root)
    return
  reaches = [(n - 1) * (stride or 0) for n, stride in zip(ref.shape, strides)]
  first, end = sum(r for r in reaches if r < 0), 1 + sum(r for r in reaches if r > 0)
  b.op(AwaitCopies(ref, first * ref.dtype.itemsize, end * ref.dtype.itemsize))
