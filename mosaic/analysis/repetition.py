"""Finds the code that Python has unrolled: runs of operations that differ only in constants."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import ops

_LOOKAHEAD = 8  # How many later twins of an operation are tried as the start of the next repeat.


class Signatures:
  """Numbers operations so that twins get the same number. Twins differ in their operands alone."""

  def __init__(self) -> None:
    self._numbers: dict[Hashable, int] = {}
    self._of: dict[ir.Op, int] = {}

  def __call__(self, op: ir.Op) -> int:
    if op not in self._of:
      self._of[op] = self._numbers.setdefault(self._key(op), len(self._numbers))
    return self._of[op]

  def _key(self, op: ir.Op) -> Hashable:
    if not _may_repeat(op):
      return op
    fields = (getattr(op, field.name) for field in op.operand_fields)
    arities = tuple(len(x) if isinstance(x, (list, tuple)) else x is None for x in fields)
    regions = tuple((tuple(map(self, without_constants(r.ops))), len(r.yields)) for r in op.regions)
    return op.mnemonic, op.loc, op.attributes, arities, regions, *(x.type for x in op.results)


def _may_repeat(op: ir.Op) -> bool:
  """Whether running `op` twice is the same as running each of two twins."""
  if isinstance(op, ops.Alloc):
    return op.space is ir.Space.TEMP
  return not (op.is_unique or isinstance(op, (ops.Fork, ops.Grid, ops.BindBarrier)))


def without_constants(code: Sequence[ir.Op]) -> list[ir.Op]:
  """A constant is made once for all of its users, so it counts as a part of each."""
  return [op for op in code if not isinstance(op, ops.Constant)]


@dataclasses.dataclass(frozen=True, order=True)
class Span:
  """Positions from `start` to below `stop`, in which each has a twin `period` further on."""

  period: int
  start: int
  stop: int


def spans(signatures: Sequence[int]) -> list[Span]:
  """The spans of two periods or more, each with its least period, and in the order of those."""
  size, following, last = len(signatures), [0] * len(signatures), dict[int, int]()
  for i in reversed(range(size)):
    following[i], last[signatures[i]] = last.get(signatures[i], size), i
  found: list[Span] = []
  compared: dict[int, int] = {}  # By period: up to where.
  for i in range(size):
    twin, reach = following[i], 0
    for _ in range(_LOOKAHEAD):
      if twin == size:
        break
      period = twin - i
      if compared.get(period, 0) <= i:
        end = i
        while end + period < size and signatures[end] == signatures[end + period]:
          end += 1
        compared[period] = end
        if end - i >= period and end + period > reach:
          found.append(Span(period, i, end + period))
      reach, twin = max(reach, compared[period] + period), following[twin]
  return sorted(found)


def best_start(code: Sequence[ir.Op], span: Span) -> int:
  """Where in its first period to cut `span`, so that the least passes from repeat to repeat."""
  period, window = span.period, range(span.stop - 2 * span.period, span.stop)
  made_at = {x: i for i in window for x in code[i].results}
  last_use = {x: i for i in window[period:] for x in code[i].uses() if x in made_at}
  changes = [0] * (2 * period + 1)
  for x, used in last_use.items():
    weight = period * 8 if x.is_ref else 4 if x.is_array else 1
    changes[made_at[x] + 1 - window.start] += weight
    changes[used + 1 - window.start] -= weight
  crossing = [0] * period
  for i, weight in zip(window, itertools.accumulate(changes)):
    crossing[(i - span.start) % period] += weight
  cuts = range(min(period, span.stop - span.start - 2 * period + 1))
  return span.start + min(cuts, key=crossing.__getitem__)


class Repeat:
  """One period of a span, with the values that it makes and uses, both in program order."""

  def __init__(self, code: Sequence[ir.Op]) -> None:
    self.code = code
    self.made = {x: i for i, x in enumerate(_made(code))}
    self.used = [x for op in code for x in (op.uses() if op.regions else op.operands)]

  def sources(self, previous: "Repeat | None") -> list[Hashable]:
    """Where each use comes from, in terms that are the same for all repeats of a loop.

    That is the number of a value of this repeat, the complement of that of one of the repeat
    before, the type of a constant, or else the value itself.
    """
    own, before = self.made, previous.made if previous else {}
    return [
      own[x]
      if x in own
      else ~before[x]
      if x in before
      else x.type
      if isinstance(x.op, ops.Constant)
      else x
      for x in self.used
    ]


def _made(code: Sequence[ir.Op]) -> Iterator[ir.Value]:
  for op in code:
    if not isinstance(op, ops.Constant):
      yield from op.results
      for region in op.regions:
        yield from region.args
        yield from _made(region.ops)


@dataclasses.dataclass(frozen=True)
class Loop:
  """Repeats that one loop can stand for."""

  start: int
  repeats: list[Repeat]
  sources: list[Hashable]  # Of each repeat but the first.
  inits: dict[int, ir.Value]  # For each value that is carried, by number: what the first one gets.

  @property
  def stop(self) -> int:
    return self.start + len(self.repeats) * len(self.repeats[0].code)

  def constants(self) -> Iterator[tuple[int, list[ir.Value]]]:
    """Each use of a constant that is not the same in all repeats, and those constants."""
    for use, source in enumerate(self.sources):
      if isinstance(source, ir.Tile):
        column = [repeat.used[use] for repeat in self.repeats]
        if len(set(map(_bits, dict.fromkeys(column)))) > 1:
          yield use, column


def _bits(constant: ir.Value) -> Hashable:
  assert isinstance(constant.op, ops.Constant)
  return constant.op.value.tobytes() if constant.dtype.is_float else constant.op.value


def step_of(constants: Sequence[ir.Value]) -> int | None:
  """The difference between neighbours, if they are integers that an i64 holds and it is one."""
  known = [x.known for x in constants if x.known is not None and abs(x.known) < 1 << 62]
  if len(known) < len(constants) or not constants[0].dtype.is_integer:
    return None
  steps = {b - a for a, b in itertools.pairwise(known)}
  return steps.pop() if len(steps) == 1 else None


def loops(code: Sequence[ir.Op], start: int, stop: int, period: int) -> Iterator[Loop]:
  """Cuts the repeats between `start` and `stop` wherever their values do not flow alike."""
  repeats = [Repeat(code[i : i + period]) for i in range(start, stop - period + 1, period)]
  first = 0
  while first + 1 < len(repeats):
    sources, end = repeats[first + 1].sources(repeats[first]), first + 2
    if (inits := _inits(repeats[first], sources)) is None:
      first += 1
      continue
    while end < len(repeats) and repeats[end].sources(repeats[end - 1]) == sources:
      end += 1
    yield Loop(start + first * period, repeats[first:end], sources, inits)
    first = end


def _inits(first: Repeat, sources: Sequence[Hashable]) -> dict[int, ir.Value] | None:
  inits: dict[int, ir.Value] = {}
  made = list(first.made)
  for x, own, source in zip(first.used, first.sources(None), sources, strict=True):
    if isinstance(source, int) and source < 0:
      fits = not x.is_ref and x not in first.made and x.type == made[~source].type
      if not fits or inits.setdefault(~source, x) is not x:
        return None
    elif own != source:
      return None
  return inits
