"""Finds the semaphores that every grid step leaves as it found them, which so carry nothing.

Each signal and wait is entered in a ledger under its cell and the branches and loops around it.
A semaphore is balanced if every entry sums to zero, whatever the values in it turn out to be.
"""

import collections
from collections.abc import Hashable

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import Linear
from smalti.mosaic.ir import dtypes

Path = tuple[Hashable, ...]  # The branches and loops around an operation, outermost first.
Ledger = dict[tuple[Path, tuple[Linear, ...]], Linear]


def is_balanced(step: ir.Region, semaphore: ir.Value) -> bool:
  definition = memory.definition(semaphore)
  if definition["space"] != "semaphore" or definition.attrs.get("outlives_call"):
    return False
  ledger = _Accountant(semaphore).ledger(step, 0)
  return ledger == {}


def _renamed(form: Linear, old: ir.Value, new: ir.Value) -> Linear:
  factor = form.factor(old)
  return form + Linear.atom(old) * -factor + Linear.atom(new) * factor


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
    touched = (*memory.refs_read(op), *memory.refs_written(op))
    if not any(self.semaphore in memory.roots(ref) for ref in touched):
      return {}
    base, where = memory.locate(op.operands[0])
    function = op.attrs.get("function") if base is self.semaphore else None
    if function == "smalti_signal":
      return {((), where.starts): Linear.of(op.operands[1])}
    if function == "smalti_wait":
      return {((), where.starts): Linear.of(op.operands[2]) * -1}
    return None

  def _nested(self, op: ir.Op, index: int, depth: int) -> Ledger | None:
    region = op.regions[index]
    inner = self.ledger(region, depth + (op.name == "for"))
    if not inner:
      return inner
    if op.name == "if":
      return {(((op.operands[0], index), *path), cell): n for (path, cell), n in inner.items()}
    if op.name != "for":
      return None
    start, stop = map(Linear.of, op.operands[:2])
    trips, own, shared = stop + start * -1, region.args[0], self.counters[depth]
    defined = {*region.args, *(v for nested in region.walk() for v in nested.results)}
    outer: Ledger = collections.defaultdict(Linear)
    for (path, cell), amount in inner.items():
      varies = any(v in defined for form in (*cell, amount) for v, _ in form.terms)
      if not (path or varies or trips.terms):
        outer[(), cell] += amount * max(0, trips.constant)
      else:
        cell = tuple(_renamed(form, own, shared) for form in cell)
        outer[((start, stop), *path), cell] += _renamed(amount, own, shared)
    return outer
