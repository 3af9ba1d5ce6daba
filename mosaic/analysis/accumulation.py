"""Proves that a kernel does nothing but accumulate along the last axes of its grid.

    grid(4, 8) ^(%i, %k):
      if(eq(%k, 0)):  store(%acc, 0)
      store(%acc, add(load(%acc), dot(...)))
      if(eq(%k, 7)):  store(%o, convert(load(%acc)))

Every step but the first may only add to an accumulator, and what it adds must not depend on any.
Each output is an accumulator, or is left as a copy of one. Runs of steps can then start from zero
anywhere, and be added up afterwards. The same holds for maxima and minima.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import carried_scratch, independence, memory, ranges
from smalti.mosaic.analysis.affine import IndexMap, Linear
from smalti.mosaic.ir import builder, intervals, ops

_Bounds = Callable[[ir.Value], intervals.Interval]


@dataclasses.dataclass(frozen=True)
class Accumulation:
  axes: tuple[int, ...]
  kind: str  # "add", "max" or "min".
  # By output array: its block or the scratch buffer, whichever holds the running total.
  accumulators: Mapping[ir.Value, ir.Value]


def find(grid: ops.Grid) -> Accumulation | None:
  """The caller must know that the axes before the accumulation's are independent."""
  step, walk = grid.step, list(grid.step.walk())
  outputs = [op for op in step.ops if isinstance(op, ops.Block) and op.output]
  axes = _stationary_axes(grid, outputs)
  if not axes or not outputs or any(op.orders_steps for op in walk):
    return None
  scratch, blocks = independence.written_scratch(step), [op.result for op in outputs]
  for root in memory.written_roots(walk):
    if root not in blocks and not root.made_by(ops.Alloc):
      return None
  if carried_scratch.carriers(step, axes[0] - 1, scratch):
    return None
  read = memory.read_roots(walk)
  carried = {*carried_scratch.carriers(step, axes[-1], scratch), *read.intersection(blocks)}
  copies = set(blocks) - carried

  last = {step.args[axis]: intervals.of(step.args[axis])[1] for axis in axes}
  kinds: set[str] = set()
  for index, end in last.items():  # A step is not the first if any of its indices is not zero.
    scan = _Scan(carried, copies, ranges.Ranges({index: (1, end)}))
    if not scan.region(step):
      return None
    kinds |= scan.kinds
  at_end = ranges.Ranges({index: (end, end) for index, end in last.items()})
  sources = _final_copies(step, at_end, carried) | {block: block for block in carried}
  if len(kinds) != 1 or not all(block in sources for block in blocks):
    return None
  return Accumulation(axes, kinds.pop(), {op.source: sources[op.result] for op in outputs})


def _stationary_axes(grid: ops.Grid, blocks: Sequence[ops.Block]) -> tuple[int, ...]:
  """The last axes, as many as there are along which none of `blocks` moves."""
  needed = {start for block in blocks for start in block.starts}
  for op in reversed(grid.step.ops):
    if not needed.isdisjoint(op.results):
      needed.update(op.uses())
  axes: list[int] = []
  for axis in reversed(range(len(grid.sizes))):
    size = grid.sizes[axis].known
    if size != 1:
      if not size or grid.step.args[axis] in needed:
        break
      axes.insert(0, axis)
  return tuple(axes)


@dataclasses.dataclass(frozen=True)
class _Total:
  """A window of an accumulator, combined by `kind` with values that depend on no accumulator."""

  root: ir.Value
  where: IndexMap
  kind: str | None = None


class _Scan:
  """Follows what depends on the accumulators through a step. Methods return whether all is well."""

  def __init__(self, carried: Collection[ir.Value], copies: Collection[ir.Value], bounds: _Bounds):
    self.carried, self.copies, self.bounds = carried, copies, bounds
    self.tainted: dict[ir.Value, _Total | None] = {}  # None for one that depends in another way.
    self.kinds: set[str] = set()

  def region(self, region: ir.Region) -> bool:
    return all(map(self._op, region.ops))

  def _op(self, op: ir.Op) -> bool:
    tainted = [x for x in op.operands if x in self.tainted]
    if isinstance(op, ops.If) and not tainted:
      taken = _branches(op, self.bounds)
      is_sound = all(map(self.region, taken))
      for result, *yields in zip(op.results, *(branch.yields for branch in taken)):
        self._merge(result, yields)
      return is_sound
    if isinstance(op, ops.For) and op.start not in tainted and op.stop not in tainted:
      return self._loop(op)
    if any(root in self.carried for root in memory.written_roots([op])):
      return isinstance(op, ops.Store) and op.mask not in tainted and self._store(op)
    if isinstance(op, ops.Store) and all(root in self.copies for root in memory.roots(op.ref)):
      return True  # The last step overwrites it.
    if any(root in self.carried for root in memory.read_roots([op])):
      if not isinstance(op, ops.Reading):
        return False
      base, where = memory.locate(op.ref)
      is_window = isinstance(op, ops.Load) and base in self.carried
      self.tainted[op.result] = _Total(base, where) if is_window else None
      return True
    if op.regions:
      is_sound = not tainted and all(map(self.region, op.regions))
      return is_sound and not any(x in self.tainted for inner in op.regions for x in inner.yields)
    if isinstance(op, ops.Elementwise) and tainted:
      self._elementwise(op, tainted)
    elif tainted:
      self.tainted.update(dict.fromkeys(op.results))
      return not (memory.has_effect(op) or any(result.is_ref for result in op.results))
    return True

  def _store(self, op: ops.Store) -> bool:
    total = self.tainted.get(op.value)
    if total is None or (total.root, total.where) != memory.locate(op.ref):
      return False
    self.kinds.update(filter(None, [total.kind]))
    return True

  def _loop(self, op: ops.For) -> bool:
    """Each carried value must stay the total that it starts as, or stay untainted."""
    args = op.body.args[1:]
    for arg, init in zip(args, op.inits):
      self._merge(arg, [init])
    if not self.region(op.body):
      return False
    for result, arg, yielded in zip(op.results, args, op.body.yields):
      self._merge(result, [arg, yielded])
      if result in self.tainted and self.tainted[result] is None:
        return False
    # Later trips get totals that the body has combined already, perhaps by another kind.
    later = {arg: self.tainted[x] for arg, x in zip(args, op.results) if x in self.tainted}
    if all(self.tainted[arg] == total for arg, total in later.items()):
      return True
    self.tainted.update(later)
    return self.region(op.body)

  def _merge(self, result: ir.Value, choices: Sequence[ir.Value]) -> None:
    """`result` is one of `choices`."""
    if not any(x in self.tainted for x in choices):
      return
    totals = [total for x in choices if (total := self.tainted.get(x))]
    windows, kinds = {(t.root, t.where) for t in totals}, {t.kind for t in totals} - {None}
    agree = len(totals) == len(choices) and len(windows) == 1 and len(kinds) <= 1
    self.tainted[result] = _Total(*windows.pop(), next(iter(kinds), None)) if agree else None

  def _elementwise(self, op: ops.Elementwise, tainted: Sequence[ir.Value]) -> None:
    first = op.args[0]
    if op.kind == "select" and first not in tainted:
      low, high = self.bounds(builder.splat_source(first) or first)
      self._merge(op.result, [op.args[2 - chosen] for chosen in range(low, high + 1)])
      return
    total = self.tainted[tainted[0]] if len(tainted) == 1 else None
    kind = "add" if op.kind == "sub" and first in tainted else op.kind
    if total and kind in ("add", "max", "min") and total.kind in (None, kind):
      self.tainted[op.result] = dataclasses.replace(total, kind=kind)
    else:
      self.tainted[op.result] = total if _only_rounds(op) else None


def _only_rounds(op: ir.Op | None) -> bool:
  """Whether `op` converts between floats that are wide enough for all to do that alike."""
  if not isinstance(op, ops.Elementwise) or op.kind != "convert":
    return False
  return all(x.dtype.is_float and x.dtype.bits >= 16 for x in (*op.args, op.result))


def _branches(op: ops.If, bounds: _Bounds) -> list[ir.Region]:
  """Those that may run."""
  low, high = bounds(op.condition)
  return [op.then if taken else op.otherwise for taken in range(low, high + 1)]


def _certain(region: ir.Region, bounds: _Bounds) -> Iterator[ir.Op]:
  """The operations of `region`, with those of each branch that is sure to run in its place."""
  for op in region.ops:
    if isinstance(op, ops.If) and len(taken := _branches(op, bounds)) == 1:
      yield from _certain(taken[0], bounds)
    else:
      yield op


def _whole(ref: ir.Value) -> ir.Value | None:
  """The buffer of which `ref` shows all elements in their order, if there is one."""
  base, where = memory.locate(ref)
  walked = [axis for axis in where.axes if axis[0] is not None]
  in_order = walked == [(d, 1) for d, n in enumerate(base.shape) if n != 1]
  starts_at_zero = all(start == Linear() for start in where.starts)
  return base if in_order and starts_at_zero and ref.size == base.size else None


def _final_copies(
  step: ir.Region, bounds: _Bounds, carried: Collection[ir.Value]
) -> dict[ir.Value, ir.Value]:
  """For each buffer that the step leaves as a copy of an accumulator, that accumulator."""
  # The values that each buffer is known to equal.
  equals: dict[ir.Value, list[ir.Value]] = collections.defaultdict(list)
  for op in _certain(step, bounds):
    for root in memory.written_roots(op.walk()):
      equals.pop(root, None)
    if isinstance(op, ops.Load) and (buffer := _whole(op.ref)):
      equals[buffer].append(op.result)
    elif isinstance(op, ops.Store) and op.mask is None and (buffer := _whole(op.ref)):
      equals[buffer].append(op.value)
  holder = {value: root for root in carried for value in equals[root]}
  found = {}
  for buffer, values in equals.items():
    for value in values:
      while value not in holder and (value.made_by(ops.Reshape) or _only_rounds(value.op)):
        (value,) = memory.definition(value).operands
      if value in holder:
        found[buffer] = holder[value]
  return found
