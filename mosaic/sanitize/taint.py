"""Finds the tiles and buffers that may hold tainted values. All others need no shadow."""

import collections
import dataclasses
from collections.abc import Iterator

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, carried_scratch, memory
from smalti.mosaic.ir import ops
from smalti.mosaic.sanitize import buffers, check_grid_steps, origins, out_of_bounds_reads, probes

_MOST_LINES = 3  # Of the writes that a report lists.


@dataclasses.dataclass(frozen=True)
class Carried:
  """Scratch whose contents must not count once a parallel axis of `grid` has moved."""

  grid: ops.Grid
  axis: int  # The innermost such.
  origin: origins.Origin


class Taint:
  def __init__(self, kernel: ir.Kernel) -> None:
    walk = list(kernel.body.walk())
    self.reached = buffers.reached_by_peers(kernel)
    # Buffers that are seen as elements of several widths. Their shadows have a byte for each byte.
    self.retyped = {buffers.root_of(op.result) for op in walk if _retypes(op)}
    self._exempt = set(self._without_room_for_a_shadow(walk))
    self.fresh = {root: o for root, o in _new_memory(kernel) if root not in self._exempt}
    self.carried = {
      root: found for root, found in _carried_scratch(kernel) if root not in self.reached
    }
    self.may_be_out_of_bounds = set(filter(out_of_bounds_reads.is_possible, walk))
    self.values = self._spread(walk)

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

  def _spread(self, walk: list[ir.Op]) -> set[ir.Value]:
    successors = collections.defaultdict(list)
    for op in walk:
      for source, target in _flows(op):
        successors[source].append(target)
    found: set[ir.Value] = set()
    pending = [*self.fresh, *self.carried, *(op.result for op in self.may_be_out_of_bounds)]
    while pending:
      value = pending.pop()
      internal = value.is_ref and memory.buffer(value).space in (
        ir.Space.SEMAPHORE,
        ir.Space.BARRIER,
      )
      if value not in found and value not in self._exempt and not internal:
        found.add(value)
        pending += successors[value]
    return found


def _retypes(op: ir.Op) -> bool:
  return isinstance(op, ops.Reinterpret) or (
    isinstance(op, ops.Regroup) and op.result.dtype is not op.source.dtype
  )


def carried_values(
  op: ops.If | ops.For | ops.While,
) -> Iterator[tuple[list[ir.Value], list[ir.Value]]]:
  """For each result of a branch or loop: the values that it may be, and all that stand for it."""
  count = len(op.results)
  yielding = (op.body,) if isinstance(op, ops.While) else op.regions
  for i, result in enumerate(op.results):
    sources, targets = [region.yields[i] for region in yielding], [result]
    if not isinstance(op, ops.If):
      sources.append(op.inits[i])
      targets += [region.args[i - count] for region in op.regions]
    yield sources, targets


def _flows(op: ir.Op) -> Iterator[tuple[ir.Value, ir.Value]]:
  """Pairs of tiles and roots, of which the second may be tainted if the first is."""
  if isinstance(op, (ops.If, ops.For, ops.While)):
    for sources, targets in carried_values(op):
      yield from ((source, target) for source in sources for target in targets)
  elif isinstance(op, (ops.Load, ops.Gather)):
    ref, picked = op.ref, op.indices
    yield from ((x, op.result) for x in (buffers.root_of(ref), *picked, *buffers.indices_of(ref)))
  elif isinstance(op, (ops.Store, ops.Scatter)):
    yield from ((x, buffers.root_of(op.ref)) for x in (op.value, op.mask) if x)
  elif isinstance(op, ops.Copy):
    yield buffers.root_of(op.src), buffers.root_of(op.dst)
  elif isinstance(op, ops.Block) and op.output:
    yield from ((op.source, op.result), (op.result, op.source))
  elif not op.has_side_effect and op.results and not op.result.is_ref:
    yield from ((x, op.result) for x in op.operands)


def _scratch(region: ir.Region) -> list[ir.Value]:
  allocs = (op for op in region.ops if isinstance(op, ops.Alloc))
  return [op.result for op in allocs if op.space not in buffers.INTERNAL_SPACES]


def _grid_and_its_scratch(region: ir.Region) -> tuple[ops.Grid | None, list[ir.Value]]:
  """The grid in `region`, and the scratch of `region` that nothing else uses."""
  grid = next((op for op in region.ops if isinstance(op, ops.Grid)), None)
  others = {x for op in region.ops if op is not grid for x in op.uses()}
  return grid, [ref for ref in _scratch(region) if grid and ref not in others]


def _new_memory(kernel: ir.Kernel) -> Iterator[tuple[ir.Value, origins.Origin]]:
  """The buffers that start out tainted, less scratch that is surely written before it is read."""
  for op in kernel.body.walk():
    if isinstance(op, ops.Operand) and op.role == "output":
      yield op.result, origins.new_memory(op.result)
    elif isinstance(op, ops.Block) and not op.output and bounds.may_overhang(op):
      yield op.result, origins.padding(op.result)
  for region in kernel.body.regions():
    grid, of_grid = _grid_and_its_scratch(region)
    unproved = carried_scratch.carriers(grid.step, -1, of_grid) if grid and of_grid else []
    if rest := [ref for ref in _scratch(region) if ref not in of_grid]:
      unproved += carried_scratch.carriers(region, len(region.args), rest)
    yield from ((ref, origins.new_memory(ref)) for ref in unproved)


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


def _is_always_used_alike(root: ir.Value, step: ir.Region) -> bool:
  return all(
    isinstance(op, (ops.Load, ops.Store, ops.Copy))
    and all(i.known is not None for i in buffers.indices_of(ref))
    for op in step.walk()
    for ref in (*op.reads, *op.writes)
    if buffers.root_of(ref) is root
  )
