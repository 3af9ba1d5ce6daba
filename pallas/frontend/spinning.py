"""Lets a loop that spins on memory sleep until that memory is written, so that a deadlock shows.

A loop *spins* if whether it goes on depends on what it reads. Every write to such memory is counted
in one cell. An iteration that leaves the deciding values as they were would repeat for ever, unless
something has been written since it began:

    while (flag == 0):  flag = load(%flags)
becomes
    while (seen = read(%writes); flag == 0):
      new = load(%flags);  if new == flag: wait(%writes, seen + 1)
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, memory
from smalti.mosaic.ir import dtypes, ops, rewrite
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import semaphores

# A loop with any other side effect may end another's wait, or get another answer the next time.
_PRIVATE_EFFECTS = (ops.While, ops.Check, ops.Print, ops.Discard, ops.Free, ops.SemaphoreRead)


@dataclasses.dataclass(frozen=True)
class Spin:
  loop: ops.While
  polled: Sequence[ir.Value]  # The arrays, made outside of it, that decide whether it goes on.
  deciding: Sequence[int]  # Likewise the values that it carries.


def _arrays(ref: ir.Value) -> Iterator[ir.Value]:
  for root in memory.roots(ref):
    is_in_place = isinstance(root.op, ops.Block) and root.op.contents is ops.Contents.IN_PLACE
    yield from _arrays(root.op.source) if is_in_place else [root]  # type: ignore[union-attr]


def find(step: ir.Region) -> list[Spin]:
  loops = (op for op in step.walk() if isinstance(op, ops.While))
  return [spin for spin in map(_slice, loops) if spin.polled]


def _slice(loop: ops.While) -> Spin:
  """Follows the loop's condition back to all that it depends on."""
  parents: dict[ir.Op, ir.Op] = {}
  sources: dict[ir.Value, list[ir.Value]] = {}
  writers: dict[ir.Value, list[ir.Op]] = {}
  for op in [loop, *loop.test.walk(), *loop.body.walk()]:
    parents.update((inner, op) for region in op.regions for inner in region.ops)
    for array in (array for ref in op.writes for array in _arrays(ref)):
      writers.setdefault(array, []).append(op)
    if op is not loop:
      inputs = [*op.operands, *(x for region in op.regions for x in region.yields)]
      inputs += [array for ref in op.reads for array in _arrays(ref)]
      defined = [*op.results, *(x for region in op.regions for x in region.args)]
      sources.update(dict.fromkeys(defined, inputs))
  for *arguments, yielded in zip(loop.test.args, loop.body.args, loop.body.yields):
    sources.update(dict.fromkeys(arguments, [yielded]))

  def causes(write: ir.Op) -> Iterator[ir.Value]:
    yield from write.operands
    yield from (array for ref in write.reads for array in _arrays(ref))
    while (write := parents[write]) is not loop:
      yield from write.operands
      yield from write.test.yields if isinstance(write, ops.While) else ()

  reached: dict[ir.Value, None] = {}
  pending = list(loop.test.yields)
  while pending:
    if (x := pending.pop()) not in reached:
      reached[x] = None
      pending += sources.get(x, ())
      pending += (cause for write in writers.get(x, ()) for cause in causes(write))
  read = {array for op in parents for ref in op.reads for array in _arrays(ref)}
  polled = [x for x in reached if x in read and x not in sources and _can_change(x)]
  pairs = enumerate(zip(loop.test.args, loop.body.args))
  return Spin(loop, polled, [i for i, pair in pairs if not reached.keys().isdisjoint(pair)])


def _can_change(array: ir.Value) -> bool:
  return not array.made_by(ops.Table)


def written_operands(step: ir.Region, spins: Sequence[Spin]) -> set[ir.Value]:
  """The call's arrays that a step may both spin on and write."""
  written = {array for op in step.walk() for ref in op.writes for array in _arrays(ref)}
  return {x for spin in spins for x in spin.polled if x in written and x.made_by(ops.Operand)}


def counter(b: Builder) -> ir.Value:
  """A temporary, since the kernel has no such thing, and it orders none of its accesses."""
  cell = b.alloc((), dtypes.I64, "the count of writes")
  b.store(cell, b.index(0))
  return cell


def instrument(step: ir.Region, spins: Sequence[Spin], writes: ir.Value, hint: str = "") -> None:
  """`writes` is a `counter` that all who can write what `spins` poll share."""
  walk = list(step.walk())
  watched = {array for spin in spins for array in spin.polled}
  in_flight = {inner for op in walk if isinstance(op, ops.Async) for inner in op.accesses.walk()}
  # Another device's writes are not counted.
  is_alone = not any(isinstance(op, ops.RemoteRef) for op in walk)
  sleepers = {spin.loop: spin for spin in spins if is_alone and _may_sleep(spin.loop)}

  def writes_watched(op: ir.Op) -> bool:
    if isinstance(op, ops.SemaphoreRead):
      return False
    accesses = [op, *op.accesses.walk()] if isinstance(op, ops.Async) else [op]
    return any(not watched.isdisjoint(_arrays(ref)) for each in accesses for ref in each.writes)

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if op in in_flight:
      return None
    changes = _changes(b, op) if writes_watched(op) else b.const(0, dtypes.BOOL)
    if isinstance(op, ops.While) and op in sleepers:
      _sleep_when_idle(b, sleepers[op], writes, hint)
    b.region.ops.append(op)
    with b.when(changes):
      semaphores.signal(b, writes, 1)
    return op.results

  rewrite.rewrite(step, visit)


def _may_sleep(loop: ops.While) -> bool:
  inside = [*loop.test.walk(), *loop.body.walk()]
  effects = (op for op in inside if op.has_side_effect or op.synchronizes)
  return all(isinstance(op, _PRIVATE_EFFECTS) for op in effects)


def _differs(b: Builder, x: ir.Value, y: ir.Value, mask: ir.Value | None = None) -> ir.Value:
  if x.dtype.is_float:  # By its bits, a NaN is equal to itself.
    wide = x.dtype if x.dtype.bits >= 8 else dtypes.F32
    x, y = (b.bitcast(b.convert(v, wide), dtypes.unsigned(wide.bits)) for v in (x, y))
  return b.reduce("or", b.all([b.apply("ne", x, y), *filter(None, [mask])]), range(x.rank))


def _changes(b: Builder, write: ir.Op) -> ir.Value:
  """Whether `write` is about to change memory. One may poll with an atomic that does not."""
  if not (isinstance(write, (ops.Store, ops.Scatter)) and write.atomic):
    return b.const(1, dtypes.BOOL)
  read = ops.Gather(write.ref, write.indices) if write.indices else ops.Load(write.ref)
  read.atomic = True
  return _differs(b, b.value(read, write.value.type), write.value, write.mask)


def _sleep_when_idle(outside: Builder, spin: Spin, writes: ir.Value, hint: str) -> None:
  loop, seen = spin.loop, outside.alloc((), dtypes.I64)
  b = Builder(ir.Region(), loop.loc)
  b.store(seen, semaphores.read(b, writes))
  loop.test.ops[:0] = b.region.ops
  b = Builder(loop.body, loop.loc)
  moved = [_differs(b, loop.body.args[i], loop.body.yields[i]) for i in spin.deciding]
  with b.when(b.all([b.apply("not", each) for each in moved])):
    names = " and ".join(dict.fromkeys(map(bounds.describe, spin.polled)))
    message = f"a loop spins on {names}"
    b.op(ops.SemaphoreWait(writes, b.add(b.load(seen), 1), b.index(0), message=message, hint=hint))
