"""Proves which grid axes have independent steps. What the kernel claims is never taken on trust.

Sets the grid's `independent` attribute, and `ordered_because`, which has a reason for each other
axis.
"""

from collections.abc import Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import carried_scratch, carried_semaphores, memory
from smalti.mosaic.analysis.affine import IndexMap, Linear
from smalti.mosaic.ir import ops


def run(kernel: ir.Kernel) -> None:
  for grid in kernel.body.walk():
    if isinstance(grid, ops.Grid):
      axes = range(len(grid.sizes))
      reasons: dict[int, str] = {}
      if grid not in kernel.body.ops:
        reasons = dict.fromkeys(axes, "it runs on cores that may wait for each other")
      for axis, reason in () if reasons else _dependences(grid):
        if grid.sizes[axis].known != 1:
          reasons.setdefault(axis, reason)
      grid.independent = tuple(axis not in reasons for axis in axes)
      grid.ordered_because = tuple(reasons.get(axis) for axis in axes)


def _name(root: ir.Value) -> str:
  return f"`{memory.buffer(root).name}`"


def _dependences(grid: ops.Grid) -> Iterator[tuple[int, str]]:
  """Each axis whose steps may depend on each other, with a reason. Axes may come up repeatedly."""
  step = grid.step
  axes = [axis for axis, size in enumerate(grid.sizes) if size.known != 1]
  if not axes:
    return
  walk = list(step.walk())
  for op in walk:
    if op.orders_steps:
      yield from ((axis, f"{op.orders_steps} at {op.loc}") for axis in axes)
      return

  written = memory.written_roots(walk)
  outside = [v for v in step.captures() if v.is_ref]
  shared = list(dict.fromkeys(root for ref in outside for root in memory.roots(ref)))
  ordered: set[int] = set()
  refetched = None
  for array in (root for root in shared if root.made_by(ops.Operand)):
    blocks = [op for op in walk if isinstance(op, ops.Block) and array in memory.roots(op.source)]
    if array not in written and not any(op.output or op.result in written for op in blocks):
      continue
    if grid.unordered and array not in memory.read_roots(walk):
      continue  # Steps with no order race on the chip too, if they write the same place.
    refetched = next((op.result for op in blocks if not op.output), refetched)
    apart = _separating_values(_windows(array, walk), array.rank, step)
    for axis in axes:
      if step.args[axis] not in apart:
        ordered.add(axis)
        yield axis, f"two of its steps may touch the same part of {_name(array)}"

  scratch = [root for root in shared if root.made_by(ops.Alloc) and root in written]
  scratch = [root for root in scratch if not carried_semaphores.is_balanced(step, root)]
  for axis in axes:
    if scratch and axis not in ordered:
      for ref in carried_scratch.carriers(step, axis, scratch):
        ordered.add(axis)
        yield axis, f"{_name(ref)} may carry data from one step to the next"

  # An input's block is fetched anew only when its index changes. Where the kernel could tell,
  # no independent axis may move outside an ordered one.
  if refetched is not None and ordered:
    for axis in (axis for axis in axes if axis > min(ordered)):
      yield axis, f"the order of steps decides what {_name(refetched)} holds"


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
  ends = [((w.starts[dim] + common * -1).bounds, w.reach(dim)) for w in windows]
  low = min(start[0] + reach[0] for start, reach in ends)
  high = max(start[1] + reach[1] for start, reach in ends)
  return high - low < abs(stride)
