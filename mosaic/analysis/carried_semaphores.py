"""Finds the semaphores that every grid step leaves as it found them, which so carry nothing.

Each signal and wait is entered in a ledger under its cell and the branches and loops around it.
A semaphore is balanced if every entry sums to zero, whatever the values in it turn out to be.
"""

import collections
from collections.abc import Hashable

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import Linear
from smalti.mosaic.ir import dtypes, ops

Path = tuple[Hashable, ...]  # The branches and loops around an operation, outermost first.
Ledger = dict[tuple[Path, tuple[Linear, ...]], Linear]

_MOST_ENTRIES = 4096  # That one loop is spelled out to.


def is_balanced(step: ir.Region, semaphore: ir.Value) -> bool:
  alloc = semaphore.made_by(ops.Alloc)
  if alloc is None or alloc.space is not ir.Space.SEMAPHORE or alloc.outlives_call:
    return False
  ledger = _Accountant(semaphore).ledger(step, 0)
  return ledger == {}


def _with(form: Linear, old: ir.Value, new: Linear) -> Linear:
  factor = form.factor(old)
  return form + Linear.atom(old) * -factor + new * factor


class _Accountant:
  def __init__(self, semaphore: ir.Value) -> None:
    self.semaphore = semaphore
    # One name for the counters of all loops at a depth, so that two loops can cancel.
    self.counters: dict[int, ir.Value] = collections.defaultdict(
      lambda: ir.Value(ir.Tile((), dtypes.I64))
    )

  def ledger(self, region: ir.Region, depth: int) -> Ledger | None:
    """The entries that do not cancel, or None if the semaphore is used in another way."""
    total: Ledger = collections.defaultdict(Linear)
    for op in region.ops:
      parts = [self._own(op), *(self._nested(op, i, depth) for i in range(len(op.regions)))]
      for part in parts:
        if part is None:
          return None
        for key, amount in part.items():
          total[key] += amount
    return {key: amount for key, amount in total.items() if amount != Linear()}

  def _own(self, op: ir.Op) -> Ledger | None:
    touched = (*op.reads, *op.writes)
    if not any(self.semaphore in memory.roots(ref) for ref in touched):
      return {}
    if not isinstance(op, (ops.SemaphoreSignal, ops.SemaphoreWait)):
      return None
    base, where = memory.locate(op.cell)
    if base is not self.semaphore:
      return None
    if isinstance(op, ops.SemaphoreSignal):
      return {((), where.starts): Linear.of(op.amount)}
    return {((), where.starts): Linear.of(op.decrement) * -1}

  def _nested(self, op: ir.Op, index: int, depth: int) -> Ledger | None:
    region = op.regions[index]
    inner = self.ledger(region, depth + (isinstance(op, ops.For)))
    if not inner:
      return inner
    if isinstance(op, ops.If):
      return {(((op.condition, index), *path), cell): n for (path, cell), n in inner.items()}
    if not isinstance(op, ops.For):
      return None
    start, stop = Linear.of(op.start), Linear.of(op.stop)
    trips, own, shared = stop + start * -1, op.counter, Linear.atom(self.counters[depth])
    defined = {*region.args, *(v for nested in region.walk() for v in nested.results)}
    outer: Ledger = collections.defaultdict(Linear)
    for (path, cell), amount in inner.items():
      varying = {v for form in (*cell, amount) for v, _ in form.terms if v in defined}
      if not (path or varying or trips.terms):
        outer[(), cell] += amount * max(0, trips.constant)
      elif (
        varying == {own}
        and not (path or start.terms or stop.terms)
        and trips.constant * len(inner) <= _MOST_ENTRIES
      ):
        # Trip by trip, so that it cancels with other loops or with code that is in none.
        for trip in map(Linear, range(start.constant, stop.constant)):
          outer[(), tuple(_with(form, own, trip) for form in cell)] += _with(amount, own, trip)
      else:
        cell = tuple(_with(form, own, shared) for form in cell)
        outer[((start, stop), *path), cell] += _with(amount, own, shared)
    return outer
