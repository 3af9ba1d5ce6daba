"""Finds the tiles and buffers that may hold tainted values. All others need no shadow."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, carried_scratch, memory, peers
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.sanitize import (
  bit_taint,
  buffers,
  check_grid_steps,
  control_flow,
  origins,
  out_of_bounds_reads,
  probes,
  propagation,
)

Flow = tuple[ir.Value, ir.Value]  # Tiles or roots. The second may be tainted if the first is.

_MOST_LINES = 3  # Of the writes that a report lists.


@dataclasses.dataclass(frozen=True)
class Carried:
  """Scratch whose contents must not count once a parallel axis of `grid` has moved."""

  grid: ops.Grid
  axis: int  # The innermost such.
  origin: origins.Origin


class Taint:
  """Has the tiles and roots that may be tainted in `values`, and why those that start so are."""

  def __init__(self, kernel: ir.Kernel) -> None:
    walk = list(kernel.body.walk())
    self.reached = peers.reached(kernel)
    # Buffers that are seen as elements of several widths. Their shadows have a byte for each byte.
    self.retyped = {buffers.root_of(op.result) for op in walk if _retypes(op)}
    self._exempt = set(self._without_room_for_a_shadow(walk))
    self.fresh = {r: o for r, o in _new_memory(kernel, self.reached) if r not in self._exempt}
    self.carried = {
      root: found for root, found in _carried_scratch(kernel) if root not in self.reached
    }
    self.may_be_out_of_bounds = set(filter(out_of_bounds_reads.is_possible, walk))
    controls = (op for op in walk if isinstance(op, control_flow.Control))
    self.pure = set(filter(control_flow.is_pure, controls))
    moves = [flow for op in walk for flow in _moves(op)]
    flows = [*moves, *(flow for op in walk for flow in self._dependences(op))]
    sources = [*self.fresh, *self.carried, *(op.result for op in self.may_be_out_of_bounds)]
    flows = [flow for flow in flows if self._has_shadow(flow[1])]
    self.values = _reachable(filter(self._has_shadow, sources), flows)
    self.wide = self._partly_tainted(walk, moves)

  def _without_room_for_a_shadow(self, walk: list[ir.Op]) -> Iterator[ir.Value]:
    """The runtime holds the shadows of shared buffers: one byte for each element of a whole one."""
    for root in self.retyped:
      if root in self.reached or not root.made_by(ops.Alloc):
        yield root
    for op in walk:
      if isinstance(op, ops.Block):
        array = op.source
        is_array = op.output and op.result.size == array.size and not bounds.may_overhang(op)
        if op.result in self.retyped or (op.result in self.reached and not is_array):
          yield from (op.result, array) if op.output else (op.result,)

  def _has_shadow(self, x: ir.Value) -> bool:
    counts = x.is_ref and memory.buffer(x).space in (ir.Space.SEMAPHORE, ir.Space.BARRIER)
    return not counts and x not in self._exempt

  def _dependences(self, op: ir.Op) -> Iterator[Flow]:
    """The flows through `op` in which any tainted bit of an element may taint all of another's."""
    if isinstance(op, control_flow.Control):
      if op in self.pure:
        yield from ((x, result) for x in control_flow.conditions(op) for result in op.results)
    elif isinstance(op, (ops.Load, ops.Gather)):
      yield from ((x, op.result) for x in (*op.indices, *buffers.indices_of(op.ref)))
    elif isinstance(op, (ops.Store, ops.Scatter)):
      address = [*op.indices, *buffers.indices_of(op.ref)] if memory.is_temporary(op.ref) else []
      yield from ((x, buffers.root_of(op.ref)) for x in (op.mask, *address) if x)
    elif not op.has_side_effect and op.results and not op.result.is_ref:
      yield from ((x, op.result) for x in op.operands)

  def _partly_tainted(self, walk: list[ir.Op], moves: list[Flow]) -> set[ir.Value]:
    """What needs a wide shadow: it may have clean bits, and later lose its tainted ones."""
    rules = filter(bit_taint.has_rule, walk)
    arithmetic = [(x, op.result) for op in rules for x in op.operands if x.dtype.is_integer]
    flows = [flow for flow in (*moves, *arithmetic) if self.values.issuperset(flow)]
    starts = [*self.retyped, *(op.result for op in walk if bit_taint.makes_clean_bits(op))]
    ends = [*self.retyped, *(x for op in walk if bit_taint.splits_bits(op) for x in op.operands)]
    after = _reachable(starts, flows)
    before = _reachable(ends, (flow[::-1] for flow in flows))
    wide = (after & before & self.values) - self.retyped
    return {x for x in wide if x.dtype is not dtypes.BOOL}


def _reachable(sources: Iterable[ir.Value], flows: Iterable[Flow]) -> set[ir.Value]:
  successors = collections.defaultdict(list)
  for source, target in flows:
    successors[source].append(target)
  found: set[ir.Value] = set()
  pending = list(sources)
  while pending:
    if (value := pending.pop()) not in found:
      found.add(value)
      pending += successors[value]
  return found


def _retypes(op: ir.Op) -> bool:
  return isinstance(op, ops.Reinterpret) or (
    isinstance(op, ops.Regroup) and op.result.dtype is not op.source.dtype
  )


def _moves(op: ir.Op) -> Iterator[Flow]:
  """The flows through `op` that leave an element's bits as they are."""
  if isinstance(op, control_flow.Control):
    for sources, targets in control_flow.carried_values(op):
      # All that stand for a result have shadows of one type, so each leads to the others.
      yield from ((source, target) for source in (*sources, *targets) for target in targets)
  elif isinstance(op, (ops.Load, ops.Gather)):
    yield buffers.root_of(op.ref), op.result
  elif isinstance(op, (ops.Store, ops.Scatter)):
    yield op.value, buffers.root_of(op.ref)
  elif isinstance(op, ops.Copy):
    yield buffers.root_of(op.src), buffers.root_of(op.dst)
  elif isinstance(op, ops.Block) and op.output:
    yield from ((op.source, op.result), (op.result, op.source))
  else:
    yield from ((x, op.result) for x in propagation.moved_operands(op))


def _scratch(region: ir.Region) -> list[ir.Value]:
  allocs = (op for op in region.ops if isinstance(op, ops.Alloc))
  return [op.result for op in allocs if op.space not in buffers.INTERNAL_SPACES]


def _grid_and_its_scratch(region: ir.Region) -> tuple[ops.Grid | None, list[ir.Value]]:
  """The grid in `region`, and the scratch of `region` that nothing else uses."""
  grid = next((op for op in region.ops if isinstance(op, ops.Grid)), None)
  others = {x for op in region.ops if op is not grid for x in op.uses()}
  return grid, [ref for ref in _scratch(region) if grid and ref not in others]


def _new_memory(
  kernel: ir.Kernel, reached: set[ir.Value]
) -> Iterator[tuple[ir.Value, origins.Origin]]:
  """The buffers that start out tainted, less scratch that is surely written before it is read."""
  for op in kernel.body.walk():
    if isinstance(op, ops.Operand) and op.role == "output":
      yield op.result, origins.new_memory(op.result)
    elif isinstance(op, ops.Block) and not buffers.is_output(op.source):
      if not op.is_fetched:
        yield op.result, origins.unfetched(op.result)
        if op.result in reached:  # Its shadow is its array's, which a peer may write first.
          yield op.source, origins.unfetched(op.result)
      elif bounds.may_overhang(op):
        yield op.result, origins.padding(op.result)
  for region in kernel.body.regions():
    grid, of_grid = _grid_and_its_scratch(region)
    unproved = carried_scratch.carriers(grid.step, -1, of_grid) if grid and of_grid else []
    if rest := [ref for ref in _scratch(region) if ref not in of_grid]:
      unproved += carried_scratch.carriers(region, len(region.args), rest)
    origin = origins.new_to_a_core if grid and grid.starts else origins.new_memory
    yield from ((ref, origin(ref)) for ref in unproved)


def _carried_scratch(kernel: ir.Kernel) -> Iterator[tuple[ir.Value, Carried]]:
  grid, scratch = _grid_and_its_scratch(kernel.body)
  if grid is None or not scratch:
    return
  step, parallel = grid.step, check_grid_steps.parallel_axes(grid, probes.checks_of(kernel))
  ordered = [a for a, free in enumerate(grid.independent) if not free and a not in parallel]
  axes_of = collections.defaultdict(list)
  for axis in parallel:
    for ref in carried_scratch.carriers(step, axis, scratch):
      # Inside an ordered axis, each step of a parallel one may keep a part of the scratch for
      # itself from one round to the next. It cannot if all steps use the same places.
      if all(a > axis for a in ordered) or _is_always_used_alike(ref, step):
        axes_of[ref].append(axis)
  for ref, axes in axes_of.items():
    writes = {str(op.loc): op.loc for op in step.walk() if ref in memory.written_roots([op])}
    if writes:
      origin = origins.carried(ref, axes, list(writes.values())[:_MOST_LINES])
      yield ref, Carried(grid, axes[-1], origin)


def _same_at_each_step(step: ir.Region) -> set[ir.Value]:
  """What follows from constants and from the counters of loops between constants."""
  same = {x for x in step.captures() if x.made_by(ops.Constant)}
  for op in step.walk():
    if isinstance(op, ops.For) and same.issuperset((op.start, op.stop)):
      same.add(op.counter)
    elif isinstance(op, (ops.Constant, ops.Table, ops.Elementwise, ops.Derived, ops.Load)):
      same.update(op.results if same.issuperset(op.operands) else ())
  return same


def _is_always_used_alike(root: ir.Value, step: ir.Region) -> bool:
  same = _same_at_each_step(step)
  return all(
    isinstance(op, (ops.Load, ops.Store, ops.Copy))
    and all(i.known is not None or i in same for i in buffers.indices_of(ref))
    for op in step.walk()
    for ref in (*op.reads, *op.writes)
    if buffers.root_of(ref) is root
  )
