"""Rolls the code that Python has unrolled back into loops, so that it is compiled once.

    copy(view(%x, 0), ...);  copy(view(%x, 8), ...);  ...;  copy(view(%x, 792), ...)
becomes
    for(0, 100) ^(%i):  copy(view(%x, %i * 8), ...)

What a repeat takes from the one before is carried. Constants that follow no line go in a table,
and a value that is used after the loop goes in a buffer. Inner loops are rolled before outer ones.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.analysis import repetition
from smalti.mosaic.analysis.repetition import Loop
from smalti.mosaic.ir import dtypes, intervals, ops, rewrite
from smalti.mosaic.ir.builder import Builder, counter
from smalti.mosaic.passes import simplify

# In operations. Unrolled code can run faster, so it is left where it compiles quickly.
_SMALLEST_KERNEL, _LEAST_SAVING = 500, 48
# Elementwise work alone is fused into one nest if it stays unrolled, but not through a carry.
_FEWEST_FUSIBLE_REPEATS = 64
_MOST_BUFFERED_BYTES = 4 << 20
_DEEPEST = 4  # Of the loops that are made around each other in one region.
_LONGEST_CYCLE = 4  # Of constants, such as the slots of a ring of buffers.

_Buffered = dict[ir.Value, tuple[ir.Value, int]]  # The buffer that holds a value, and its row.


def run(kernel: ir.Kernel) -> None:
  if sum(1 for _ in kernel.body.walk()) >= _SMALLEST_KERNEL:
    simplify.drop_dead_code(kernel, keep_operands=True)
    for region in reversed(kernel.body.regions()):
      for _ in range(_DEEPEST):
        if not _Roller(region).roll():
          break


class _Roller:
  """Makes one level of loops in a region."""

  def __init__(self, region: ir.Region) -> None:
    self.region, self.code = region, repetition.without_constants(region.ops)
    self.last_use: dict[ir.Value, int] = {}
    self.replaced: dict[ir.Value, ir.Value] = {}
    self.buffered: _Buffered = {}

  def roll(self) -> bool:
    if not (loops := self._choose()):
      return False
    constants: list[ir.Op] = [op for op in self.region.ops if isinstance(op, ops.Constant)]
    b, done = Builder(ir.Region(ops=constants)), 0
    for loop in loops:
      b.region.ops += self.code[done : loop.start]
      self._emit(b, loop)
      done = loop.stop
    self.region.ops = b.region.ops + self.code[done:]
    if self.replaced:
      rewrite.substitute(self.region, self.replaced)
    if self.buffered:
      _load_before_each_use(self.region, self.buffered)
    return True

  def _choose(self) -> list[Loop]:
    """Loops that do not overlap, in program order. Short bodies go before long ones."""
    if len({op.loc for op in self.code}) == len(self.code):
      return []
    sizes = [
      0,
      *itertools.accumulate(sum(1 for _ in op.walk()) if op.regions else 1 for op in self.code),
    ]
    if sizes[-1] <= _LEAST_SAVING:
      return []
    chosen: list[Loop] = []
    for span in repetition.spans(list(map(repetition.Signatures(), self.code))):
      after = bisect.bisect(chosen, span.start, key=lambda loop: loop.stop)
      overlaps = after < len(chosen) and chosen[after].start < span.stop
      if not overlaps and sizes[span.stop] - sizes[span.start + span.period] >= _LEAST_SAVING:
        chosen[after:after] = filter(None, (self._fitted(x, sizes) for x in self._loops_in(span)))
    return chosen

  def _loops_in(self, span: repetition.Span) -> Iterator[Loop]:
    start = repetition.best_start(self.code, span)
    for loop in repetition.loops(self.code, start, span.stop, span.period):
      # Analyses see through a line and not through a table, so a cycle is kept whole.
      columns = [column for _, column in loop.constants()]
      cycles = range(1, min(_LONGEST_CYCLE, len(loop.repeats) // 4) + 1)
      cycle = next((n for n in cycles if all(_are_lines(c, n) for c in columns)), 1)
      if cycle == 1:
        yield loop
      else:
        yield from repetition.loops(self.code, loop.start, loop.stop, span.period * cycle)

  def _escaping(self, loop: Loop) -> Iterator[tuple[int, int, ir.Value]]:
    """The values that are used after the loop, each after its repeat and its number in that."""
    if not self.last_use:
      self.last_use = {x: i for i, op in enumerate(self.code) for x in op.uses()}
      self.last_use |= dict.fromkeys(self.region.yields, len(self.code))
    stop = loop.stop
    for row, repeat in enumerate(loop.repeats):
      yield from ((row, n, x) for x, n in repeat.made.items() if self.last_use.get(x, 0) >= stop)

  def _fitted(self, loop: Loop, sizes: Sequence[int]) -> Loop | None:
    """`loop`, or all of it but its last repeat, if that is possible and pays."""
    escaping = list(self._escaping(loop))
    if any(x.is_ref for _, _, x in escaping) and len(loop.repeats) > 2:
      loop = Loop(loop.start, loop.repeats[:-1], loop.sources, loop.inits)
      escaping = list(self._escaping(loop))
    count, body = len(loop.repeats), loop.repeats[0].code
    saving = sizes[loop.stop] - sizes[loop.start + len(body)] - 2 * len(escaping)
    early = {n: x for row, n, x in escaping if row < count - 1}
    room = count * sum(x.size * x.dtype.itemsize for x in early.values())
    if (
      any(x.is_ref for _, _, x in escaping) or saving < _LEAST_SAVING or room > _MOST_BUFFERED_BYTES
    ):
      return None
    ends_fusion = any(map(_ends_fusion, body))
    return loop if ends_fusion or count >= _FEWEST_FUSIBLE_REPEATS else None

  def _emit(self, b: Builder, loop: Loop) -> None:
    """The first repeat becomes the body."""
    first, count, escaping = loop.repeats[0], len(loop.repeats), list(self._escaping(loop))
    b.loc = first.code[0].loc
    # What is used after the loop is replaced there, so the body needs values of its own for that.
    renamed = {x: _new_result(x) for row, _, x in escaping if row == 0}
    made = [renamed.get(x, x) for x in first.made]
    for x, twins in zip(made, zip(*(repeat.made for repeat in loop.repeats))):
      x.bounds = _hull(twins)
    carried = {n: ir.Value(x.type, bounds=_hull([x, made[n]])) for n, x in loop.inits.items()}
    stacked = {n for row, n, _ in escaping if row < count - 1}
    buffers = {
      n: b.alloc((count if n in stacked else 1, *made[n].shape), made[n].dtype)
      for n in dict.fromkeys(n for _, n, _ in escaping if n in stacked or n not in carried)
    }
    zero, end = b.index(0), b.index(count)
    with b.inside(ir.Region([counter(zero, end), *carried.values()])) as body:
      i = body.args[0]
      uses = {
        use: carried[~s] for use, s in enumerate(loop.sources) if isinstance(s, int) and s < 0
      }
      uses |= {use: _at_step(b, column, i) for use, column in loop.constants()}
      numbers = itertools.count()
      _map_uses(first.code, lambda x: uses.get(next(numbers)) or renamed.get(x, x))
      body.ops += first.code
      for n, buffer in buffers.items():
        b.store(b.at(buffer, i if n in stacked else 0), made[n])
      body.yields = [made[n] for n in carried]
    # A constant that only the first repeat uses may have been made in one of its regions.
    inits = [
      b.const(x.op.value, x.dtype) if isinstance(x.op, ops.Constant) else x
      for x in loop.inits.values()
    ]
    op = b.op(ops.For(zero, end, inits, body), *(x.type for x in body.yields))
    results = dict(zip(carried, op.results))
    for row, n, x in escaping:
      if n in buffers:
        self.buffered[x] = buffers[n], row if n in stacked else 0
      else:
        self.replaced[x], results[n].bounds = results[n], x.bounds


def _new_result(old: ir.Value) -> ir.Value:
  new = ir.Value(old.type, old.op, old.bounds)
  assert old.op is not None
  old.op.results = [new if x is old else x for x in old.op.results]
  return new


def _ends_fusion(op: ir.Op) -> bool:
  return bool(op.has_side_effect or op.writes or op.regions) or isinstance(
    op, (ops.Dot, ops.Reduce)
  )


def _are_lines(column: Sequence[ir.Value], cycle: int) -> bool:
  return all(repetition.step_of(column[i::cycle]) is not None for i in range(cycle))


def _hull(values: Iterable[ir.Value]) -> intervals.Interval | None:
  bounds = [x.bounds for x in values]
  known = [each for each in bounds if each is not None]
  if len(known) < len(bounds):
    return None
  return min(low for low, _ in known), max(high for _, high in known)


def _at_step(b: Builder, column: Sequence[ir.Value], i: ir.Value) -> ir.Value:
  """The constant of repeat `i`. Nothing is folded, so that loops with other constants are twins."""
  dtype, bounds = column[0].dtype, _hull(column)

  def apply(kind: str, type: ir.Type, bounds: intervals.Interval | None, *xs: ir.Value) -> ir.Value:
    result = b.value(ops.Elementwise(kind, xs), type)
    result.bounds = bounds
    return result

  if (step := repetition.step_of(column)) is None:
    array = np.array([x.op.value for x in column if isinstance(x.op, ops.Constant)], dtype.numpy)
    element = b.load(b.at(b.table(array, dtype), i))
    element.bounds = bounds
    return element
  reach = step * (len(column) - 1)
  moved = apply("mul", i.type, (min(0, reach), max(0, reach)), i, b.index(step))
  wide = apply("add", i.type, bounds, moved, b.index(column[0].known or 0))
  return wide if dtype is dtypes.I64 else apply("convert", column[0].type, bounds, wide)


def _map_uses(code: Sequence[ir.Op], function: Callable[[ir.Value], ir.Value]) -> None:
  """In the order of `uses`."""
  for op in code:
    op.map_operands(function)
    for region in op.regions:
      _map_uses(region.ops, function)
      region.yields = [function(x) for x in region.yields]


def _load_before_each_use(region: ir.Region, buffered: _Buffered) -> None:
  """There the loads are a part of the user's repeat, if it is in one."""
  old, region.ops = region.ops, []
  b = Builder(region)

  def loaded(uses: Iterable[ir.Value]) -> dict[ir.Value, ir.Value]:
    found = {x: b.load(b.at(*buffered[x])) for x in dict.fromkeys(uses) if x in buffered}
    for x, load in found.items():
      load.bounds = x.bounds
    return found

  for op in old:
    b.loc = op.loc
    if loads := loaded(op.uses()):
      _map_uses([op], lambda x: loads.get(x, x))
    region.ops.append(op)
  loads = loaded(region.yields)
  region.yields = [loads.get(x, x) for x in region.yields]
