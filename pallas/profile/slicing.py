"""The backward slice of a kernel's control: the integers, and the memory, that steer it."""

import collections
from collections.abc import Iterable, Iterator, Mapping

from smalti.mosaic import ir
from smalti.mosaic.ir import ops

# The largest tile of integers that is computed because a scalar follows from it.
MAX_TILE = 1024


def arrays(ref: ir.Value) -> frozenset[ir.Value]:
  """The buffers that `ref` may point into, taking a block for a view of its array."""
  while isinstance(ref.op, ops.Derived):
    ref = ref.op.source
  if op := ref.made_by(ops.Choose):
    return arrays(op.if_true) | arrays(op.if_false)
  return frozenset({ref})


def steering(op: ir.Op) -> Iterable[ir.Value]:
  """The values that decide what `op` does in time."""
  match op:
    case ops.If():
      return [op.condition]
    case ops.For():
      return [op.start, op.stop]
    case ops.While():
      return op.test.yields
    case ops.Block():
      return op.starts
    case ops.Grid() | ops.Async() | ops.Drain():
      return op.operands
    case ops.SemaphoreWait():
      return [op.cell, op.at_least, op.decrement]
    case ops.SemaphoreSignal():
      return op.operands
  return []


def addresses(op: ir.Op) -> Iterator[ir.Value]:
  """The values that say which part of an operand `op` touches. A cache's hits follow from them."""
  if isinstance(op, (ops.Access, ops.Copy)):
    for ref in (*op.reads, *op.writes):
      if any(array.made_by(ops.Operand) for array in arrays(ref)):
        yield from placement(op, ref)
        yield from op.sizes if isinstance(op, ops.Copy) else ()


def placement(op: ir.Op, ref: ir.Value) -> Iterator[ir.Value]:
  """The scalars that the starts of `ref` in its array, and any indices of `op`, are made of."""
  pending, seen = [ref, *getattr(op, "indices", ())], set()
  while pending:
    if (x := pending.pop()) not in seen:
      seen.add(x)
      if not (x.is_ref or x.is_array):
        yield x
      elif x.op and not x.op.regions:
        pending += x.op.operands


class Slicer:
  def __init__(self, kernel: ir.Kernel) -> None:
    self._passed: dict[ir.Value, list[ir.Value]] = {}  # To region arguments and results.
    self._written: dict[ir.Value, list[ir.Value]] = collections.defaultdict(list)  # By buffer.
    for op in kernel.body.walk():
      self._passed.update(_passed(op))
      if isinstance(op, (ops.Writing, ops.Copy)):
        for array in arrays(op.writes[0]):
          self._written[array] += op.operands

  def slice(self, values: Iterable[ir.Value]) -> set[ir.Value]:
    """`values`, and all that they follow from, as far back as floats and large tiles."""
    found: set[ir.Value] = set()
    pending = list(values)
    while pending:
      x = pending.pop()
      if x in found or x.dtype.is_float or (x.is_array and x.size > MAX_TILE):
        continue
      found.add(x)
      pending += self._sources(x)
    return found

  def reached_from(
    self, origins: Mapping[int, ir.Value], within: set[ir.Value]
  ) -> Mapping[ir.Value, list[int]]:
    """For each value of a slice, the keys of the `origins` that it follows from."""
    users = collections.defaultdict(list)
    for x in within:
      for source in self._sources(x):
        users[source].append(x)
    found: dict[ir.Value, list[int]] = collections.defaultdict(list)
    for key, origin in origins.items():
      pending = [origin]
      while pending:
        if key not in found[x := pending.pop()]:
          found[x].append(key)
          pending += users[x]
    return found

  def _sources(self, x: ir.Value) -> list[ir.Value]:
    if x in self._passed:
      return self._passed[x]
    return [*x.op.operands, *self._written.get(x, ())] if x.op else []


def _passed(op: ir.Op) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
  if isinstance(op, ops.If):
    for result, *sources in zip(op.results, op.then.yields, op.otherwise.yields):
      yield result, [op.condition, *sources]
  elif isinstance(op, (ops.For, ops.While)):
    carried = op.body.args[len(op.body.args) - len(op.inits) :]
    tested = op.test.args if isinstance(op, ops.While) else carried
    for *copies, first, later in zip(op.results, carried, tested, op.inits, op.body.yields):
      yield from ((x, [first, later, *copies]) for x in copies)
