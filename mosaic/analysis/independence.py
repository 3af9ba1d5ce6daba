"""Proves which axes of a grid have independent steps, and finds how they divide its arrays.

Threads and devices share the steps of a grid by this one proof.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import carried_scratch, carried_semaphores, memory
from smalti.mosaic.analysis.affine import IndexMap, Linear
from smalti.mosaic.ir import ops

# Nothing is proved of a grid that is not at the top of its kernel.
ON_CORES = "it runs on cores that may wait for each other"


class Cause(enum.Enum):
  PRINT = enum.auto()
  EFFECT = enum.auto()  # Any other operation that orders steps.
  ARRAY = enum.auto()
  SCRATCH = enum.auto()


@dataclasses.dataclass(frozen=True)
class Dependence:
  """Why the steps of an axis may have to run in order."""

  axis: int
  cause: Cause
  reason: str
  array: ir.Value | None = None  # That two steps may touch the same part of.


def dependences(
  grid: ops.Grid, is_harmless: Callable[[Dependence], bool] = lambda _: False
) -> list[Dependence | None]:
  """For each axis the first dependence found that is not harmless, or None if there is none."""
  step, walk = grid.step, list(grid.step.walk())
  found: list[Dependence | None] = [None] * len(grid.sizes)

  def open_axes() -> list[int]:
    return [axis for axis, size in enumerate(grid.sizes) if size.known != 1 and not found[axis]]

  def note(axis: int, cause: Cause, reason: str, array: ir.Value | None = None) -> None:
    if not found[axis] and not is_harmless(dependence := Dependence(axis, cause, reason, array)):
      found[axis] = dependence

  for op in walk:
    for axis in open_axes() if op.orders_steps else ():
      cause = Cause.PRINT if isinstance(op, ops.Print) else Cause.EFFECT
      note(axis, cause, f"{op.orders_steps} at {op.loc}")
  if not open_axes():
    return found

  written, read = memory.written_roots(walk), memory.read_roots(walk)
  all_blocks = [op for op in walk if isinstance(op, ops.Block)]
  refetched = None
  for array in (root for root in _shared_roots(step) if root.made_by(ops.Operand)):
    blocks = [op for op in all_blocks if array in memory.roots(op.source)]
    if array not in written and not any(op.output or op.result in written for op in blocks):
      continue
    if grid.unordered and array not in read:
      continue  # Steps with no order race on the chip too, if they write the same place.
    refetched = next((op.result for op in blocks if not op.output), refetched)
    apart = _separating_values(_windows(array, walk), array.rank, step)
    for axis in open_axes():
      if step.args[axis] not in apart:
        reason = f"two of its steps may touch the same part of {_name(array)}"
        note(axis, Cause.ARRAY, reason, array)

  scratch = written_scratch(step)
  for axis in open_axes() if scratch else ():
    for ref in carried_scratch.carriers(step, axis, scratch):
      note(axis, Cause.SCRATCH, f"{_name(ref)} may carry data from one step to the next")

  # An input's block is fetched anew only when its index changes. Where the kernel could tell,
  # no independent axis may move outside an ordered one.
  if refetched is not None:
    for axis in open_axes():
      if any(found[:axis]):
        note(axis, Cause.ARRAY, f"the order of steps decides what {_name(refetched)} holds")
  return found


def written_scratch(step: ir.Region) -> list[ir.Value]:
  """The allocations that outlast a step, and that it may leave changed."""
  written = memory.written_roots(step.walk())
  scratch = [root for root in _shared_roots(step) if root.made_by(ops.Alloc) and root in written]
  return [root for root in scratch if not carried_semaphores.is_balanced(step, root)]


def tilings(grid: ops.Grid, array: ir.Value) -> list[tuple[int, int] | None]:
  """For each axis, (dim, n) if its step i touches `array` only in the i-th n elements of `dim`.

  The steps must have room for all of the dimension, and none may lie past its end.
  """
  candidates = _windows(array, list(grid.step.walk()))
  windows = list(filter(None, candidates))
  found: list[tuple[int, int] | None] = [None] * len(grid.sizes)
  if not windows or len(windows) < len(candidates):
    return found
  for axis, (index, steps) in enumerate(zip(grid.step.args, grid.sizes)):
    for dim, size in enumerate(array.shape):
      n = windows[0].starts[dim].factor(index)
      if n > 0 and -(-size // n) == steps.known:
        low, high = _extent(windows, dim, Linear.atom(index) * n)
        if 0 <= low and high < n:
          found[axis] = dim, n
  return found


def overhung_dims(grid: ops.Grid, array: ir.Value) -> list[int]:
  """The dimensions of `array` past whose end some step's window may reach."""
  windows = list(filter(None, _windows(array, list(grid.step.walk()))))
  return [d for d, n in enumerate(array.shape) if windows and _extent(windows, d, Linear())[1] >= n]


def _name(root: ir.Value) -> str:
  return f"`{memory.buffer(root).name}`"


def _shared_roots(step: ir.Region) -> list[ir.Value]:
  outside = [v for v in step.captures() if v.is_ref]
  return list(dict.fromkeys(root for ref in outside for root in memory.roots(ref)))


def touches_apart(grid: ops.Grid, array: ir.Value) -> bool:
  """Whether no two steps of `grid` can touch the same element of `array`."""
  step = grid.step
  apart = _separating_values(_windows(array, list(step.walk())), array.rank, step)
  return all(index in apart or size.known == 1 for index, size in zip(step.args, grid.sizes))


def _windows(array: ir.Value, walk: Sequence[ir.Op]) -> list[IndexMap | None]:
  """Where a step touches `array`; None for a place that is no window of it."""
  windows = []
  for op in walk:
    if isinstance(op, ops.Block) and array in memory.roots(op.source):
      windows.append(IndexMap.of(op) if op.source is array else None)
    for ref in (*op.reads, *op.writes):
      if array in memory.roots(ref):
        base, where = memory.locate(ref)
        windows.append(where if base is array else None)
  return windows


def _separating_values(
  candidates: Sequence[IndexMap | None], rank: int, step: ir.Region
) -> set[ir.Value]:
  """Values on which two steps must agree for their windows to overlap."""
  windows = list(filter(None, candidates))
  if len(windows) < len(candidates):
    return set()
  agreed = set(step.captures())
  while True:
    found = {
      index
      for index in step.args
      if index not in agreed and any(_separates(index, d, windows, agreed) for d in range(rank))
    }
    if not found:
      return agreed
    agreed |= found


def _separates(
  index: ir.Value, dim: int, windows: Sequence[IndexMap], agreed: set[ir.Value]
) -> bool:
  """Whether one step of `index` moves the windows along `dim` by more than their joint extent."""
  first = windows[0].starts[dim]
  stride = first.factor(index)
  if stride == 0 or any(w.starts[dim].factor(index) != stride for w in windows):
    return False
  common = Linear(0, frozenset(t for t in first.terms if t[0] is index or t[0] in agreed))
  low, high = _extent(windows, dim, common)
  return high - low < abs(stride)


def _extent(windows: Sequence[IndexMap], dim: int, origin: Linear) -> tuple[int, int]:
  """The least and greatest index along `dim` that the windows may reach, counted from `origin`."""
  ends = [((w.starts[dim] + origin * -1).bounds, w.reach(dim)) for w in windows]
  low = min(start[0] + reach[0] for start, reach in ends)
  return low, max(start[1] + reach[1] for start, reach in ends)
