"""Finds the tiles and buffers that may hold bad values. All others need no shadow."""

import collections
import dataclasses
from collections.abc import Iterator

from smalti.mosaic import ir
from smalti.mosaic.analysis import carried_scratch, memory
from smalti.mosaic.cpu.passes import place_blocks
from smalti.mosaic.ir.builder import Builder
from smalti.mosaic.sanitize import buffers, checks, origins, steps, strays

_MOST_LINES = 3  # Of the writes that a report lists.


@dataclasses.dataclass(frozen=True)
class Carried:
  """Scratch whose contents must not count once a parallel axis of `grid` has moved."""

  grid: ir.Op
  axis: int  # The innermost such.
  origin: origins.Origin


class Suspects:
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
    self.straying = set(filter(strays.may_stray, walk))
    self.values = self._spread(walk)

  def _without_room_for_a_shadow(self, walk: list[ir.Op]) -> Iterator[ir.Value]:
    """The runtime holds the shadows of shared buffers: one byte for each element of a whole one."""
    for root in self.retyped:
      if root in self.reached or not root.made_by("alloc"):
        yield root
    for op in walk:
      if op.name == "block":
        array = op.operands[0]
        is_array = op["output"] and op.result.size == array.size and not _overhangs(op)
        if op.result in self.retyped or (op.result in self.reached and not is_array):
          yield from (op.result, array) if op["output"] else (op.result,)

  def _spread(self, walk: list[ir.Op]) -> set[ir.Value]:
    successors = collections.defaultdict(list)
    for op in walk:
      for source, target in _flows(op):
        successors[source].append(target)
    found: set[ir.Value] = set()
    pending = [*self.fresh, *self.carried, *(op.result for op in self.straying)]
    while pending:
      value = pending.pop()
      internal = value.is_ref and buffers.attribute(value, "space") in ("semaphore", "barrier")
      if value not in found and value not in self._exempt and not internal:
        found.add(value)
        pending += successors[value]
    return found


def _retypes(op: ir.Op) -> bool:
  return op.name == "reinterpret" or (
    op.name == "regroup" and op.result.dtype is not op.operands[0].dtype
  )


def _overhangs(block: ir.Op) -> bool:
  return place_blocks.is_whole(Builder(ir.Region()), block).known != 1


def carried_values(op: ir.Op) -> Iterator[tuple[list[ir.Value], list[ir.Value]]]:
  """For each result of a branch or loop: the values that it may be, and all that stand for it."""
  count = len(op.results)
  yielding = op.regions[1:] if op.name == "while" else op.regions
  for i, result in enumerate(op.results):
    sources, targets = [region.yields[i] for region in yielding], [result]
    if op.name != "if":
      sources.append(op.operands[i - count])
      targets += [region.args[i - count] for region in op.regions]
    yield sources, targets


def _flows(op: ir.Op) -> Iterator[tuple[ir.Value, ir.Value]]:
  """Pairs of tiles and roots, of which the second may be bad if the first is."""
  if op.name in ("if", "for", "while"):
    for sources, targets in carried_values(op):
      yield from ((source, target) for source in sources for target in targets)
  elif op.name in ("load", "gather"):
    ref, *picked = op.operands
    yield from ((x, op.result) for x in (buffers.root_of(ref), *picked, *buffers.indices_of(ref)))
  elif op.name in ("store", "scatter"):
    yield from ((x, buffers.root_of(op.operands[0])) for x in op.operands[1:3])
  elif op.name == "copy":
    yield buffers.root_of(op.operands[1]), buffers.root_of(op.operands[0])
  elif op.name == "block" and op["output"]:
    yield from ((op.operands[0], op.result), (op.result, op.operands[0]))
  elif op.name not in ("call", "probe") and op.results and not op.result.is_ref:
    yield from ((x, op.result) for x in op.operands)


def _regions(kernel: ir.Kernel) -> list[ir.Region]:
  return [kernel.body, *(region for op in kernel.body.walk() for region in op.regions)]


def _scratch(region: ir.Region) -> list[ir.Value]:
  allocs = (op for op in region.ops if op.name == "alloc")
  return [op.result for op in allocs if op["space"] not in buffers.INTERNAL_SPACES]


def _grid_and_its_scratch(region: ir.Region) -> tuple[ir.Op | None, list[ir.Value]]:
  """The grid in `region`, and the scratch of `region` that nothing else uses."""
  grid = next((op for op in region.ops if op.name == "grid"), None)
  others = {x for op in region.ops if op is not grid for x in op.uses()}
  return grid, [ref for ref in _scratch(region) if grid and ref not in others]


def _new_memory(kernel: ir.Kernel) -> Iterator[tuple[ir.Value, origins.Origin]]:
  """The buffers that start out bad, less scratch that is sure to be written before it is read."""
  for op in kernel.body.walk():
    if op.name == "operand" and op["role"] == "output":
      yield op.result, origins.new_memory(op.result)
    elif op.name == "block" and not op["output"] and _overhangs(op):
      yield op.result, origins.padding(op.result)
  for region in _regions(kernel):
    grid, of_grid = _grid_and_its_scratch(region)
    unproved = carried_scratch.carriers(grid.regions[0], -1, of_grid) if grid and of_grid else []
    if rest := [ref for ref in _scratch(region) if ref not in of_grid]:
      unproved += carried_scratch.carriers(region, len(region.args), rest)
    yield from ((ref, origins.new_memory(ref)) for ref in unproved)


def _carried_scratch(kernel: ir.Kernel) -> Iterator[tuple[ir.Value, Carried]]:
  grid, scratch = _grid_and_its_scratch(kernel.body)
  if grid is None or not scratch:
    return
  (step,), parallel = grid.regions, steps.parallel_axes(grid, checks.of(kernel))
  ordered = [a for a, free in enumerate(grid["independent"]) if not free and a not in parallel]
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
    op.name in ("load", "store", "copy")
    and all(i.known is not None for i in buffers.indices_of(ref))
    for op in step.walk()
    for ref in (*memory.refs_read(op), *memory.refs_written(op))
    if buffers.root_of(ref) is root
  )
