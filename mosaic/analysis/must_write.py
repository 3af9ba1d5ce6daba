"""The scan behind `initialization.py`: what is sure to have been written at each point of a kernel.

A fact is a box of some memory, whose corner may be shifted by values that are not known:

    for %i in 0:4:
      store(%t[8 * %i : 8 * %i + 8])      t[0:8] + 8 * %i is written
      load(%t[8 * %i + 3])                covered
                                          t[0:32] is written, now that the loop has ended

A branch keeps the facts that hold on both of its sides. A grid is scanned more than once: as its
first step, as any later one, and as its last.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import boxes, memory, ranges
from smalti.mosaic.analysis.affine import IndexMap, Linear
from smalti.mosaic.analysis.boxes import Box
from smalti.mosaic.ir import intervals, ops


@dataclasses.dataclass(frozen=True)
class _Reshape:
  """One `ref` may be used on both sides of a `Discard`, and is then a reshape of two memories."""

  ref: ir.Value
  of: Memory


# A root, a root as it is from a `Discard` on, or a reshape of a part of either.
Memory = ir.Value | ops.Discard | _Reshape
_Terms = frozenset[tuple[ir.Value, int]]
_Key = tuple[Memory, tuple[_Terms, ...]]  # With the shift along each dimension.
_Bounds = Callable[[ir.Value], intervals.Interval]

_MOST_PIECES = 128  # A strided store, or a loop that leaves gaps, is followed up to so many boxes.


@dataclasses.dataclass(frozen=True)
class _Place:
  memory: Memory
  where: IndexMap


def _whole(held: Memory) -> Box:
  return tuple((0, n) for n in (held if isinstance(held, ir.Value) else held.ref).shape)


def _unshifted(held: Memory) -> _Key:
  return held, (frozenset(),) * len(_whole(held))


class Facts:
  """What a region has written, on top of what was written before it."""

  def __init__(self, before: Facts | None = None) -> None:
    self._before = before
    self.points: dict[_Key, boxes.Points] = {}
    self.added: list[tuple[_Key, Box]] = []

  def _get(self, key: _Key) -> boxes.Points:
    facts: Facts | None = self
    while facts is not None and key not in facts.points:
      facts = facts._before
    return None if facts is None else facts.points[key]

  def covers(self, key: _Key, box: Box) -> bool:
    return boxes.covers(self._get(key), box)

  def covers_all_of(self, held: Memory) -> bool:
    return self.covers(_unshifted(held), _whole(held))

  def add(self, key: _Key, box: Box) -> None:
    old = self._get(key)
    if (new := boxes.union(old, box)) is not old:
      self.points[key] = new
      self.added.append((key, box))


class Scan:
  """Follows the accesses to `roots` in `region`, and notes in `stale` those that come too early.

  Args:
    lasting: Roots that `region` makes, but that keep their contents from one run of it to the next.
    overwriting: Blocks that replace their window of the array. Any other block reads it.
    ignored: Reads whose results nothing uses.
  """

  def __init__(
    self,
    region: ir.Region,
    roots: Collection[ir.Value],
    *,
    lasting: Collection[ir.Value] = (),
    overwriting: Collection[ops.Block] = (),
    ignored: Collection[ir.Op] = (),
  ) -> None:
    self.stale: set[Memory] = set()
    self._overwriting, self._ignored = overwriting, ignored
    self._current: dict[ir.Value, Memory] = {root: root for root in roots}
    self._reshaped: dict[Memory, _Place] = {}  # What each reshape is a reshape of.
    # How many regions lie around each definition. A fact lasts as long as all that it names.
    self._depths: dict[Memory, int] = {}
    self._relevant: dict[ir.Region, list[ir.Op]] = {}
    self._accesses: dict[ir.Op, tuple[list[_Place], list[_Place]]] = {}
    self._discards = 0
    self._prepare(region, 0)
    self._depths.update(dict.fromkeys(lasting, -1))

  # The accesses are found once, since a grid is scanned several times.

  def _prepare(self, region: ir.Region, depth: int) -> bool:
    """Returns whether `region` touches any of the roots. Each argument counts as a region."""
    self._depths.update((arg, depth + i) for i, arg in enumerate(region.args))
    depth += len(region.args)
    relevant = self._relevant[region] = []
    for op in region.ops:
      for result in op.results:
        self._depths[result] = depth
      if isinstance(op, ops.Discard) and op.ref in self._current:
        self._current[op.ref], self._depths[op] = op, depth
        self._discards += 1
      elif op.regions:
        discards = self._discards
        if sum(self._prepare(inner, depth + 1) for inner in op.regions):
          relevant.append(op)
        if op.repeats and self._discards != discards:
          self._note_reads_before_discards(op)
      elif any(accesses := self._places(op)):
        self._accesses[op] = accesses
        relevant.append(op)
    return bool(relevant)

  def _note_reads_before_discards(self, loop: ir.Op) -> None:
    """They see what the trip before has discarded. Only `roll_loops` makes such a loop."""
    read: set[ir.Value] = set()
    discarded: set[ir.Value] = set()
    for op in loop.walk():
      read |= memory.read_roots([op]) - discarded
      if isinstance(op, ops.Discard):
        discarded.add(op.ref)
    self.stale.update(self._current[root] for root in read & discarded if root in self._current)

  def _places(self, op: ir.Op) -> tuple[list[_Place], list[_Place]]:
    """What `op` may read, and what it is sure to write."""
    match op:
      case ops.Block() if op.source in self._current:
        window = [_Place(self._current[op.source], IndexMap.of_window(op))]
        return ([], window) if op in self._overwriting else (window, [])
      case ops.Store(mask=None):
        return [], self._written(op.ref, op.ref.shape)
      case ops.Copy() if None not in (sizes := [size.known for size in op.sizes]):
        return self._read(op.src), self._written(op.dst, [size or 0 for size in sizes])
    refs = op.reads if op not in self._ignored else ()
    return [place for ref in refs for place in self._read(ref)], []

  def _exactly(self, ref: ir.Value) -> _Place | None:
    base, where = memory.locate(ref)
    if base in self._current:
      return _Place(self._current[base], where)
    reshape = base.made_by(ops.Regroup)
    if reshape and reshape.source.dtype is base.dtype and (outer := self._exactly(reshape.source)):
      held = _Reshape(base, outer.memory)
      self._reshaped[held] = outer
      shifts = (value for start in outer.where.starts for value, _ in start.terms)
      self._depths[held] = max(self._depths.get(x, -1) for x in (outer.memory, *shifts))
      return _Place(held, where)
    return None

  def _read(self, ref: ir.Value) -> list[_Place]:
    if not (roots := [root for root in memory.roots(ref) if root in self._current]):
      return []
    if place := self._exactly(ref):
      return [place]
    return [_Place(self._current[root], IndexMap.identity(root.shape)) for root in roots]

  def _written(self, ref: ir.Value, shape: Sequence[int]) -> list[_Place]:
    is_followed = min(shape, default=1) > 0 and any(r in self._current for r in memory.roots(ref))
    if not is_followed or (place := self._exactly(ref)) is None:
      return []
    return [_Place(place.memory, IndexMap.make(shape, place.where.starts, place.where.axes))]

  # Regions.

  def region(self, region: ir.Region, before: Facts, bounds: _Bounds = intervals.of) -> Facts:
    facts = Facts(before)
    for op in self._relevant[region]:
      if op in self._accesses:
        reads, writes = self._accesses[op]
        for place in reads:
          self._check(facts, place, bounds)
        for place in writes:
          self._write(facts, place, bounds)
      elif isinstance(op, ops.If):
        low, high = bounds(op.condition)
        taken = [op.then if value else op.otherwise for value in range(low, high + 1)]
        sides = [self.region(side, facts, bounds) for side in taken]
        both = [f for side in sides for f in side.added if all(s.covers(*f) for s in sides)]
        for key, box in both:
          self._add(facts, key, box, bounds)
      elif isinstance(op, (ops.For, ops.Fork)):
        start, stop = (bounds(op.start)[1], op.stop) if isinstance(op, ops.For) else (0, op.count)
        body = self.region(op.body, facts, bounds)
        self._end_loop(facts, body, op.body.args[0], range(start, bounds(stop)[0]), bounds)
      elif isinstance(op, ops.Grid):
        self._grid(facts, op)
      else:
        for inner in op.regions:
          done = self.region(inner, facts, bounds)
          for key, box in done.added if isinstance(op, ops.Async) else ():
            self._add(facts, key, box, bounds)
    return facts

  def _depth(self, key: _Key, *, but: ir.Value | None = None) -> int:
    shifts = (value for terms in key[1] for value, _ in terms if value is not but)
    return max(self._depths.get(x, -1) for x in (key[0], *shifts))

  def _keep(self, facts: Facts, inner: Facts, depth: int, bounds: _Bounds = intervals.of) -> None:
    """Adds the facts of `inner` that name nothing defined at `depth` or deeper."""
    for key, box in inner.added:
      if self._depth(key) < depth:
        self._add(facts, key, box, bounds)

  def _end_loop(
    self, facts: Facts, body: Facts, counter: ir.Value, trips: range, bounds: _Bounds = intervals.of
  ) -> None:
    """Adds what `body` has written once `counter` has taken at least the values in `trips`."""
    if not trips:
      return
    depth = self._depths[counter]
    self._keep(facts, body, depth, bounds)
    for key, points in body.points.items():
      factors = [dict(terms).get(counter, 0) for terms in key[1]]
      if any(factors) and self._depth(key, but=counter) < depth:
        shifts = tuple(terms - {(counter, factor)} for terms, factor in zip(key[1], factors))
        for box in boxes.parts(points):
          for swept in _swept(box, factors, trips):
            self._add(facts, (key[0], shifts), swept, bounds)

  # Grids.

  def first_and_later_steps(self, step: ir.Region, inner: int, before: Facts) -> Facts:
    """Scans a run of the axes from `inner` on. Returns what holds after any step of that run."""
    ids, carried = step.args[inner:], Facts(before)
    if not ids:
      return self.region(step, before)
    first = self.region(step, before, ranges.Ranges(dict.fromkeys(ids, (0, 0))))
    self._keep(carried, first, self._depths[ids[0]])
    later = self.region(step, carried)
    return _joined(before, carried, later)

  def run_of_steps(self, grid: ops.Grid, inner: int, before: Facts) -> Facts:
    """Scans a run of the axes from `inner` on, which has a step. Returns what holds after it."""
    ids, sizes = grid.step.args[inner:], grid.sizes[inner:]
    facts = self.first_and_later_steps(grid.step, inner, before)
    for counter, size in zip(reversed(ids), reversed(sizes)):
      facts, body = Facts(before), facts
      self._end_loop(facts, body, counter, range(max(1, intervals.of(size)[0])))
    ends = {i: (size.known - 1,) * 2 for i, size in zip(ids, sizes) if size.known}
    if ends:
      stale = set(self.stale)  # Its reads have been checked, against more than is known here.
      last = self.region(grid.step, before, ranges.Ranges(ends))  # type: ignore[arg-type]
      self.stale = stale
      self._keep(facts, last, self._depths[ids[0]])
    return facts

  def _grid(self, facts: Facts, grid: ops.Grid) -> None:
    """A kernel may start afresh at any axis, as with `pl.when(k == 0)`, so each is tried."""
    earlier, unproved, after = self.stale, None, Facts(facts)
    for inner in [a for a, size in enumerate(grid.sizes) if size.known != 1] or [len(grid.sizes)]:
      self.stale = set()
      done = self.run_of_steps(grid, inner, facts)
      unproved = self.stale if unproved is None else unproved & self.stale
      for counter, size in reversed([*zip(grid.step.args[:inner], grid.sizes)]):
        done, body = Facts(facts), done
        self._end_loop(done, body, counter, range(intervals.of(size)[0]))
      for key, box in done.added:
        self._add(after, key, box, intervals.of)
      operands = (held for root, held in self._current.items() if root.made_by(ops.Operand))
      if not unproved and all(map(after.covers_all_of, operands)):
        break
    self.stale = earlier | (unproved or set())
    if all(intervals.of(size)[0] > 0 for size in grid.sizes):
      for key, box in after.added:
        self._add(facts, key, box, intervals.of)

  # Accesses.

  def _add(self, facts: Facts, key: _Key, box: Box, bounds: _Bounds) -> None:
    facts.add(key, box)
    if key[0] in self._reshaped and facts.covers_all_of(key[0]):
      self._write(facts, self._reshaped[key[0]], bounds)

  def _write(self, facts: Facts, place: _Place, bounds: _Bounds) -> None:
    starts = [_without_known(start, bounds) for start in place.where.starts]
    runs = [_runs(place.where, dim, start.constant) for dim, start in enumerate(starts)]
    if math.prod(map(len, runs)) <= _MOST_PIECES:
      for box in itertools.product(*runs):
        self._add(facts, (place.memory, tuple(start.terms for start in starts)), box, bounds)

  def _check(self, facts: Facts, place: _Place, bounds: _Bounds) -> None:
    while not any(facts.covers(*found) for found in _ways_to_cover(place, bounds)):
      if place.memory not in self._reshaped:
        self.stale.add(place.memory)
        return
      place = self._reshaped[place.memory]


def _joined(before: Facts, *parts: Facts) -> Facts:
  joined = Facts(before)
  for key, box in (fact for part in parts for fact in part.added):
    joined.add(key, box)
  return joined


def _without_known(start: Linear, bounds: _Bounds) -> Linear:
  known = {term: ends[0] for term in start.terms if (ends := bounds(term[0]))[0] == ends[1]}
  constant = start.constant + sum(factor * value for (_, factor), value in known.items())
  return Linear(constant, start.terms.difference(known)) if known else start


def _runs(where: IndexMap, dim: int, start: int) -> list[tuple[int, int]]:
  """The unbroken ranges that `where` visits along `dim`, or none if they are too many."""
  walks = sorted((abs(step), n) for n, (d, step) in zip(where.shape, where.axes) if d == dim)
  firsts, length = [start + where.reach(dim)[0]], 1
  for step, n in walks:
    if step <= length:
      length += step * (n - 1)
    elif len(firsts) * n <= _MOST_PIECES:
      firsts = [first + step * i for first in firsts for i in range(n)]
    else:
      return []
  return [(first, first + length) for first in firsts]


def _swept(box: Box, factors: Sequence[int], trips: range) -> Iterator[Box]:
  """Boxes inside the union of `box` shifted by each of `trips` times `factors`."""

  def shifted(trip: int) -> Box:
    return tuple((low + f * trip, high + f * trip) for (low, high), f in zip(box, factors))

  moving = [abs(f) <= high - low for (low, high), f in zip(box, factors) if f]
  if moving == [True]:
    ends = zip(shifted(trips[0]), shifted(trips[-1]))
    yield tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in ends)
  elif len(trips) <= _MOST_PIECES:
    yield from map(shifted, trips)


def _ways_to_cover(place: _Place, bounds: _Bounds) -> Iterator[tuple[_Key, Box]]:
  """Boxes that each hold all of `place`: with none of its shifts kept, then with the older ones."""
  starts = [_without_known(start, bounds) for start in place.where.starts]
  values = sorted({value for start in starts for value, _ in start.terms}, key=lambda v: v.serial)
  for count in range(len(values) + 1):
    shifts, box = [], []
    for dim, (start, (_, n)) in enumerate(zip(starts, _whole(place.memory))):
      kept = frozenset(term for term in start.terms if term[0] in values[:count])
      ends = [sorted(end * f for end in bounds(value)) for value, f in start.terms - kept]
      low, high = (
        start.constant + reach + sum(pair[side] for pair in ends)
        for side, reach in enumerate(place.where.reach(dim))
      )
      shifts.append(kept)
      box.append((low, high + 1) if kept else (max(low, 0), min(high + 1, n)))
    yield (place.memory, tuple(shifts)), tuple(box)
