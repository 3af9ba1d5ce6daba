"""Finds at which trips of its loops a write to scratch is never read.

Short loops are run at compile time, on their integers alone. That tells which *slots*, or indices
of a buffer's first dimension, each access touches at each trip. Liveness then goes backwards over
those accesses. A load is no read at a trip where the one store that it feeds is unread itself.

A set of slots is a mask, in which each buffer has a range of bits and each such load has one.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory, peers
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.analysis.ranges import Ranges
from smalti.mosaic.ir import ops

_MOST_OPERATIONS = 30_000  # That unrolling may add. An idle trip matters little in a long loop.
_MOST_SLOTS = 1 << 16  # Of all buffers together.

Trip = tuple[int, ...]  # Of each unrolled loop around an operation, from 0 and outermost first.


@dataclasses.dataclass
class Trips:
  """When one write matters."""

  loops: Sequence[ops.For]
  reached: set[Trip] = dataclasses.field(default_factory=set)  # It may run at these.
  read: set[Trip] = dataclasses.field(default_factory=set)  # What it writes at these may be read.


def sole_stores(body: ir.Region) -> dict[ir.Op, ops.Store]:
  """For each load or computation whose result is used for nothing but one store, that store."""
  goal: dict[ir.Value, ops.Store | None] = {x: None for r in body.regions() for x in r.yields}
  found: dict[ir.Op, ops.Store] = {}
  for op in reversed(list(body.walk())):
    store = op if isinstance(op, ops.Store) else None
    if isinstance(op, (ops.Elementwise, ops.TileOp, ops.Load)) and (store := goal.get(op.result)):
      found[op] = store
    for x in op.operands:
      goal[x] = store if goal.get(x, store) is store else None
  return found


def trips_of_writes(
  kernel: ir.Kernel, buffers: Collection[ir.Value], feeds: Mapping[ir.Op, ops.Store]
) -> dict[ir.Op, Trips]:
  """For the stores and copies to those of `buffers` that can be followed, given `sole_stores`."""
  private = sorted(set(buffers) - _shared(kernel), key=lambda root: root.serial)
  ends = itertools.accumulate(root.shape[0] for root in private)
  first_bits = {root: end - root.shape[0] for root, end in zip(private, ends) if end <= _MOST_SLOTS}
  if not first_bits:
    return {}
  tracer = _Tracer(kernel.body, first_bits, feeds)
  _live_before(list(tracer.trace(kernel.body)), 0)
  return tracer.writes


def _shared(kernel: ir.Kernel) -> set[ir.Value]:
  """The roots that another member or device may read between two writes."""
  forks = (op for op in kernel.body.walk() if isinstance(op, ops.Fork))
  captured = (x for op in forks for x in op.body.captures() if x.is_ref)
  return peers.reached(kernel).union(*map(memory.roots, captured))


@dataclasses.dataclass(frozen=True)
class _Access:
  """Makes `reads` live and `overwrites` dead, unless it serves only `writes` and those are dead."""

  reads: int = 0
  overwrites: int = 0
  writes: int | None = None
  instance: tuple[Trips, Trip] | None = None


@dataclasses.dataclass(frozen=True)
class _Either:
  branches: Sequence[Sequence[_Event]]


@dataclasses.dataclass
class _Repeat:
  """Runs any number of times."""

  body: Sequence[_Event]
  live: int = 0  # Between its trips. It only grows, so nested loops do not start over.


_Event = _Access | _Either | _Repeat


def _live_before(events: Sequence[_Event], live: int) -> int:
  for event in reversed(events):
    if isinstance(event, _Either):
      first, second = (_live_before(branch, live) for branch in event.branches)
      live = first | second
    elif isinstance(event, _Repeat):
      live |= event.live
      while (grown := live | _live_before(event.body, live)) != live:
        live = grown
      event.live = live
    elif event.writes is None or event.writes & live:
      live = live & ~event.overwrites | event.reads
      if event.instance:
        trips, trip = event.instance
        trips.read.add(trip)
  return live


class _Tracer:
  def __init__(
    self, body: ir.Region, first_bits: Mapping[ir.Value, int], feeds: Mapping[ir.Op, ops.Store]
  ) -> None:
    self.first_bits, self.writes = first_bits, dict[ir.Op, Trips]()
    self.ranges, self.position = Ranges({}), dict[ops.For, int]()  # At the trip being traced.
    self.windows = functools.cache(lambda ref, shape: _windows(ref, IndexMap.identity(shape)))
    self.relevant: dict[ir.Region, list[ir.Op]] = {}
    self._select(body)
    self.unrolled, self.budget = set[ir.Op](), _MOST_OPERATIONS
    self._choose_unrolled(body, 1)
    bits = itertools.count(sum(root.shape[0] for root in first_bits))
    self.loads: dict[ir.Op, int] = {}
    self.inputs: dict[ir.Op, int] = collections.defaultdict(int)  # Of each store: its loads' bits.
    for op, store in feeds.items():
      if isinstance(op, ops.Load) and self._is_followed(op.ref) and self._is_followed(store.ref):
        self.loads[op] = 1 << next(bits)
        self.inputs[store] |= self.loads[op]

  def _is_followed(self, ref: ir.Value) -> bool:
    return all(root in self.first_bits for root in memory.roots(ref))

  def _select(self, region: ir.Region) -> bool:
    """Lists the operations that make or touch a followed buffer, or that hold one that does."""
    found = self.relevant[region] = []
    for op in region.ops:
      holds = [self._select(inner) for inner in op.regions]
      if any(holds) or any(root in self.first_bits for x in _refs(op) for root in memory.roots(x)):
        found.append(op)
    return bool(found)

  def _choose_unrolled(self, region: ir.Region, runs: int) -> None:
    for op in self.relevant[region]:
      count = 1
      if isinstance(op, ops.For) and (trips := len(counter_values(op))):
        if (added := runs * (trips - 1) * sum(1 for _ in op.walk())) <= self.budget:
          count, self.budget = trips, self.budget - added
          self.unrolled.add(op)
      for inner in op.regions:
        self._choose_unrolled(inner, runs * count)

  def trace(self, region: ir.Region) -> Iterator[_Event]:
    for op in self.relevant[region]:
      if isinstance(op, ops.For) and op in self.unrolled:
        yield from self._unroll(op)
      elif isinstance(op, ops.If):
        match self.ranges(op.condition):
          case (0, 1):
            yield _Either([list(self.trace(inner)) for inner in op.regions])
          case (holds, _):
            yield from self.trace(op.then if holds else op.otherwise)
      elif op.regions:
        yield _Repeat([_Repeat(list(self.trace(inner))) for inner in op.regions])
      else:
        yield self._access(op)

  def _unroll(self, loop: ops.For) -> Iterator[_Event]:
    carries = zip(loop.body.args[1:], loop.inits, loop.body.yields)
    integers = [c for c in carries if not (c[0].is_array or c[0].dtype.is_float)]
    carried = {arg: self.ranges(init) for arg, init, _ in integers}
    inside = [x for op in loop.body.walk() for x in op.results]
    for trip, i in enumerate(counter_values(loop)):
      self.position[loop] = trip
      self.ranges.assume_anew({**carried, loop.counter: (i, i)}, inside)
      yield from self.trace(loop.body)
      carried = {arg: self.ranges(updated) for arg, _, updated in integers}
    del self.position[loop]

  def _access(self, op: ir.Op) -> _Access:
    if isinstance(op, ops.Store) and self._is_followed(op.ref):
      target, most, reads = op.ref, op.ref.shape, self.inputs[op]
      least = most if op.mask is None else None
    elif isinstance(op, ops.Copy):
      sizes = [self.ranges(size) for size in op.sizes]
      least, most = (tuple(max(0, size[end]) for size in sizes) for end in (0, 1))
      target, reads = op.dst, self._touched(op.src, most)
      if not self._is_followed(target):
        return _Access(reads)
    else:
      slots = 0
      for ref in _refs(op):
        slots |= self._touched(ref, ref.shape)
      if bit := self.loads.get(op):
        return _Access(slots, overwrites=bit, writes=bit)
      return _Access(overwrites=slots) if isinstance(op, ops.Alloc) else _Access(slots)
    trips = self.writes.setdefault(op, Trips(list(self.position)))
    trips.reached.add(trip := tuple(self.position.values()))
    covered = 0 if least is None else self._covered(target, least)
    return _Access(reads, covered, self._touched(target, most), (trips, trip))

  def _touched(self, ref: ir.Value, shape: ir.Shape) -> int:
    """The slots in which so much of `ref` may lie."""
    slots = 0
    for base, where in self.windows(ref, shape):
      if base in self.first_bits:
        (low, high), (before, after) = where.starts[0].interval(self.ranges), where.reach(0)
        slots |= self._mask(base, low + before, high + after + 1)
      else:
        for root in memory.roots(base) & self.first_bits.keys():
          slots |= self._mask(root, 0, root.shape[0])
    return slots

  def _covered(self, ref: ir.Value, shape: ir.Shape) -> int:
    """The slots of which so much of `ref` is sure to have every element."""
    (base, where), *alternatives = self.windows(ref, shape)
    if alternatives or base not in self.first_bits:
      return 0
    (low, high), *others = (start.interval(self.ranges) for start in where.starts)
    walks = [(dim, step, n) for n, (dim, step) in zip(where.shape, where.axes) if dim is not None]
    sizes = {dim: n for dim, step, n in walks if step == 1}
    is_whole = all(
      start == (0, 0) and sizes.get(d, 1) == base.shape[d] for d, start in enumerate(others, 1)
    )
    is_exact = low == high and len(sizes) == len(walks) and 0 not in where.shape
    return self._mask(base, low, low + sizes.get(0, 1)) if is_whole and is_exact else 0

  def _mask(self, root: ir.Value, first: int, end: int) -> int:
    first, end = max(first, 0), min(end, root.shape[0])
    return ((1 << end) - (1 << first)) << self.first_bits[root] if first < end else 0


def counter_values(loop: ops.For) -> range:
  """None of them, unless both ends are known and near enough to unroll."""
  start, stop = loop.start.known, loop.stop.known
  if start is None or stop is None or stop - start > _MOST_OPERATIONS:
    return range(0)
  return range(start, stop)


def _windows(ref: ir.Value, where: IndexMap) -> list[tuple[ir.Value, IndexMap]]:
  """As `memory.locate` of `ref` seen through `where`, for each way that its choices may go."""
  base, outer = memory.locate(ref)
  where = where.then(outer)
  if choice := base.made_by(ops.Choose):
    return _windows(choice.if_true, where) + _windows(choice.if_false, where)
  return [(base, where)]


def _refs(op: ir.Op) -> list[ir.Value]:
  """Those whose memory `op` makes or uses, which an operation that only points into it does not."""
  if isinstance(op, ops.Alloc):
    return [op.result]
  is_alias = isinstance(op, (ops.Derived, ops.Choose)) and op.result.is_ref
  return [] if is_alias else [x for x in op.operands if x.is_ref]
