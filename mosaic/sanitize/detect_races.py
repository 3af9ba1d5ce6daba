"""Tells the runtime's race detector of every signal, wait and copy, and of accesses that may race.

Memory that one member has to itself, and that no copy touches, is left alone.

    async(4096, written=[%done]):  copy(%dst, %src)
becomes
    probe issue
    async(4096, written=[%done]):
      copy(%dst, %src);  probe access(%src);  probe access(%dst)
      probe signal(%done);  probe issued
"""

from collections.abc import Iterator

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory, peers
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.mosaic.sanitize import accesses, block_transfers, buffers, probes


def run(kernel: ir.Kernel) -> None:
  if probes.checks_of(kernel).races is None:
    return
  instrumenter = _Instrumenter(kernel)
  probes.instrument(kernel.body, instrumenter.before, instrumenter.after)


def _shared_roots(region: ir.Region, own: set[ir.Value] | None) -> Iterator[ir.Value]:
  """The buffers that are accessed where others may do so too.

  `own` has those that are private to the code around `region`, or is None if all are.
  """
  for op in region.ops:
    if own is not None:
      own.update(op.results)
      yield from (r for a in accesses.of(op) if (r := buffers.root_of(a.ref)) not in own)
    for inner in op.regions:
      yield from _shared_roots(inner, set() if isinstance(op, (ops.Fork, ops.Async)) else own)


class _Instrumenter:
  def __init__(self, kernel: ir.Kernel) -> None:
    walk = list(kernel.body.walk())
    self.thorough = probes.checks_of(kernel).thorough
    self.reached = peers.reached(kernel)
    self.masks = accesses.load_masks(kernel.body)
    shared = {*_shared_roots(kernel.body, None), *self.reached}
    self.transfers = block_transfers.BlockTransfers(kernel, shared)
    shared &= memory.written_roots(walk) | self.transfers.written
    private_spaces = (ir.Space.REGS, *buffers.INTERNAL_SPACES)
    self.watched = {r for r in shared if memory.buffer(r).space not in private_spaces}
    self.queues = {op.queue for op in walk if isinstance(op, ops.Async)}
    # A semaphore that is waited on without a decrement is meant to stay up.
    self.counters = {
      buffers.root_of(op.cell)
      for op in walk
      if isinstance(op, ops.SemaphoreWait) and op.decrement.known == 0
    }

  def is_in_flight(self, op: ops.Async) -> bool:
    return self.thorough or op.queue is None

  def before(self, b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    if isinstance(op, ops.Async) and self.is_in_flight(op):
      probes.probe(b, "issue", [op.queue or 0])
    elif isinstance(op, ops.SemaphoreSignal) and not memory.is_temporary(op.cell):
      self.signal(b, op.cell, op.amount, None, enclosing)
    elif isinstance(op, ops.Grid):
      self.transfers.begin(b, op, enclosing)

  def after(self, b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    if isinstance(op, ops.Async):
      self.end_copy(Builder(op.accesses, op.loc), op, enclosing)
    elif isinstance(op, ops.SemaphoreWait) and not memory.is_temporary(op.cell):
      probes.probe(b, "waited", [op.cell, op.at_least, op.decrement])
    elif isinstance(op, ops.SemaphoreRead) and memory.buffer(op.cell).space is ir.Space.SEMAPHORE:
      probes.probe(b, "waited", [op.cell, op.result, 0])
    elif isinstance(op, ops.Drain) and self.thorough:
      probes.probe(b, "drained", [op.queue, op.count])
    elif isinstance(op, ops.Store) and memory.buffer(op.ref).space is ir.Space.BARRIER:
      probes.probe(b, "reset", [op.ref, op.ref.size])
    elif isinstance(op, ops.Alloc) and op.result in self.queues:
      probes.probe(b, "reset", [op.result, 1])
    elif isinstance(op, ops.Alloc) and op.result in self.watched and op.result not in self.reached:
      probes.probe(b, "forget", probes.identity(b, op.result))
    elif isinstance(op, ops.Block):
      for access in self.transfers.on_entry(b, op):
        self.access(b, access, enclosing)
    elif isinstance(op, ops.Grid):
      end = Builder(op.step, op.loc)
      for access in self.transfers.on_exit(end, op):
        self.access(end, access, enclosing)
    if self.thorough or not isinstance(op, ops.Free):
      for access in accesses.of(op, self.masks.get(op)):
        self.access(b, access, enclosing)

  def access(self, b: Builder, access: accesses.Access, enclosing: probes.Enclosing) -> None:
    def send(footprint: list[Index]) -> None:
      buffer = self.transfers.identity(b, access.ref)
      probes.probe(b, "access", [*buffer, *footprint], *accesses.describe(access, enclosing))

    if buffers.root_of(access.ref) in self.watched:
      accesses.report(b, access, send)

  def end_copy(self, b: Builder, op: ops.Async, enclosing: probes.Enclosing) -> None:
    for event, cells in ("read", filter(None, [op.read])), ("written", op.written):
      for cell in cells:
        self.signal(b, cell, op.amount, event if self.is_in_flight(op) else None, enclosing)
    if self.is_in_flight(op):
      probes.probe(b, "issued")

  def signal(
    self,
    b: Builder,
    cell: ir.Value,
    amount: ir.Value,
    event: str | None,
    enclosing: probes.Enclosing,
  ) -> None:
    root = buffers.root_of(cell)
    transient = memory.buffer(root).space is ir.Space.SEMAPHORE and root not in self.counters
    outlives_call = isinstance(root.op, ops.Alloc) and root.op.outlives_call
    consumed = self.thorough and transient and not outlives_call
    period = root.op.period if self.thorough and isinstance(root.op, ops.Alloc) else 0
    arguments: list[Index] = [cell, amount, consumed, event == "read", event == "written", period]
    index = [start.emit(b) for start in buffers.extent(cell).starts]
    subscript = f"[{', '.join(['{}'] * len(index))}]" if index else ""
    who, members = probes.by_whom(enclosing)
    what = f"{'a copy that signals' if event else 'a signal of'} {buffers.name_of(cell)}{subscript}"
    probes.probe(b, "signal", arguments, what + who, [*index, *members])
