"""Shows the race detector every signal, wait and copy, and the accesses that could race.

Copies are still marked `async` here. Memory that one member has to itself, and that no copy
touches, is left alone.
"""

import functools
from collections.abc import Iterator

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir.builder import Builder, Index
from smalti.mosaic.sanitize import accesses, buffers, checks, probes

# `SignalFlags` of probes.h.
_MUST_BE_CONSUMED = 1
_EVENT_FLAGS = {"read": 2, "written": 4}


def run(kernel: ir.Kernel) -> None:
  if checks.of(kernel).races is None:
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
      yield from _shared_roots(inner, set() if op.name in ("fork", "async") else own)


class _Instrumenter:
  def __init__(self, kernel: ir.Kernel) -> None:
    walk = list(kernel.body.walk())
    self.thorough = checks.of(kernel).thorough
    self.reached = buffers.reached_by_peers(kernel)
    self.masks = accesses.load_masks(kernel.body)
    shared = {*_shared_roots(kernel.body, None), *self.reached} & memory.written_roots(walk)
    private_spaces = ("regs", *buffers.INTERNAL_SPACES)
    self.watched = {r for r in shared if buffers.attribute(r, "space") not in private_spaces}
    self.queues = {
      cell for op in walk if op.name == "async" for event, cell in _events(op) if event == "queue"
    }
    # A semaphore that is waited on without a decrement is meant to stay up.
    self.counters = {
      buffers.root_of(op.operands[0])
      for op in walk
      if op.attrs.get("function") == "smalti_wait" and op.operands[2].known == 0
    }

  def is_in_flight(self, op: ir.Op) -> bool:
    return op.name == "async" and (self.thorough or "queue" not in op["events"])

  def before(self, b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    if self.is_in_flight(op):
      queue = next((cell for event, cell in _events(op) if event == "queue"), 0)
      probes.probe(b, "issue", [queue])
    elif op.attrs.get("function") == "smalti_signal":
      self.signal(b, op.operands[0], op.operands[1], None, enclosing)

  def after(self, b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    function = op.attrs.get("function")
    if op.name == "async":
      self.end_copy(Builder(op.regions[0], op.loc), op, enclosing)
    elif function == "smalti_wait":
      probes.probe(b, "waited", op.operands[:3])
    elif function == "smalti_read" and buffers.attribute(op.operands[0], "space") == "semaphore":
      probes.probe(b, "waited", [op.operands[0], op.result, 0])
    elif op.name == "drain" and self.thorough:
      probes.probe(b, "drained", op.operands)
    elif op.name == "store" and buffers.attribute(op.operands[0], "space") == "barrier":
      probes.probe(b, "reset", [op.operands[0], op.operands[0].size])
    elif op.name == "alloc" and op.result in self.queues:
      probes.probe(b, "reset", [op.result, 1])
    elif op.name == "alloc" and op.result in self.watched and op.result not in self.reached:
      probes.probe(b, "forget", probes.identity(b, op.result))
    for access in accesses.of(op, self.masks.get(op)):
      if buffers.root_of(access.ref) in self.watched:
        send = functools.partial(_send, b, access.ref, accesses.describe(access, enclosing))
        accesses.report(b, op, access, send)

  def end_copy(self, b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    for event, cell in _events(op):
      if event != "queue":
        self.signal(b, cell, op.operands[0], event if self.is_in_flight(op) else None, enclosing)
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
    transient = memory.definition(root)["space"] == "semaphore" and root not in self.counters
    consumed = self.thorough and transient and not buffers.attribute(root, "outlives_call")
    flags = _MUST_BE_CONSUMED * consumed + (_EVENT_FLAGS[event] if event else 0)
    index = [start.emit(b) for start in buffers.extent(cell).starts]
    subscript = f"[{', '.join(['{}'] * len(index))}]" if index else ""
    who, members = probes.by_whom(enclosing)
    what = f"{'a copy that signals' if event else 'a signal of'} {buffers.name_of(cell)}{subscript}"
    probes.probe(b, "signal", [cell, amount, flags], what + who, [*index, *members])


def _events(op: ir.Op) -> Iterator[tuple[str, ir.Value]]:
  return zip(op["events"], op.operands[1:])


def _send(
  b: Builder, ref: ir.Value, message: tuple[str, list[ir.Value]], footprint: list[Index]
) -> None:
  probes.probe(b, "access", [*probes.identity(b, ref), *footprint], *message)
