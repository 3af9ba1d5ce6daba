"""Turns the grid into tasks over its independent axes, each of which loops over the others.

    grid(4, 8) {independent=(True, False)} ^(%i, %k):  ...
becomes
    tasks(4) ^(%i):  for(0, 8) ^(%k):  ...

While the grid is still there, each message gets its kernel, line and grid position.
"""

import contextlib
import math
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.cpu import cost
from smalti.mosaic.cpu.ops import Tasks
from smalti.mosaic.ir import intervals, ops, rewrite
from smalti.mosaic.ir.builder import Builder, counter

# In the units of `cost.work`. Handing out a task takes as long as a few hundred of them, and
# waking a thread as long as a hundred thousand.
_WORK_PER_TASK = 20_000
_WORK_PER_THREAD = 100_000


def run(kernel: ir.Kernel) -> None:
  _locate_errors(kernel, kernel.body, ())

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if not isinstance(op, ops.Grid):
      return None
    kernel.max_workers = _lower(b, op)
    return []

  rewrite.rewrite(kernel.body, visit)
  kernel.stage = ir.Stage.TILES


def _locate_errors(kernel: ir.Kernel, region: ir.Region, ids: Sequence[ir.Value]) -> None:
  for op in region.ops:
    if isinstance(op, ops.Reporting) and op.message:
      position = f", grid position ({', '.join(['{}'] * len(ids))})" if ids else ""
      op.message += ops.escape(f", in kernel `{kernel.name}` at {op.loc}") + position
      op.message += ops.escape(f". {op.hint}") if op.hint else ""
      op.values = [*op.values, *ids]
    for inner in op.regions:
      member = inner.args if isinstance(op, ops.Fork) and op.is_grid_axis else ()
      _locate_errors(kernel, inner, _position(op) if isinstance(op, ops.Grid) else [*ids, *member])


def _position(grid: ops.Grid) -> Sequence[ir.Value]:
  """Of a step in the whole grid, computed at the head of the step."""
  if not grid.starts:
    return grid.step.args
  b = Builder(ir.Region(), grid.loc)
  position = list(map(b.add, grid.step.args, grid.starts))
  grid.step.ops[:0] = b.region.ops
  return position


def _lower(b: Builder, grid: ops.Grid) -> int:
  """Returns how many threads are worth using."""
  step = grid.step
  sizes = [b.apply("max", size, 0) for size in grid.sizes]
  spread = [axis for axis, free in enumerate(grid.independent) if free]
  ordered = [axis for axis in range(len(sizes)) if axis not in spread]
  estimates = [cost.trips(size) for size in sizes]
  work = max(1, cost.work(step) * math.prod(estimates[axis] for axis in ordered))
  workers = work * math.prod(estimates[axis] for axis in spread) // _WORK_PER_THREAD
  count = b.index(1)
  for axis in spread:
    count = b.mul(count, sizes[axis])
  chunk = -(-_WORK_PER_TASK // work)
  workers = min(workers, -(-intervals.of(count)[1] // chunk))

  def steps(flat: ir.Value) -> None:
    ids = dict(zip(spread, b.unravel(flat, [sizes[axis] for axis in spread])))
    with contextlib.ExitStack() as loops:
      ids |= {axis: loops.enter_context(b.loop(sizes[axis])) for axis in ordered}
      for axis, index in ids.items():
        if index.known is None:
          index.bounds = step.args[axis].bounds
      rewrite.substitute(step, {step.args[axis]: index for axis, index in ids.items()})
      b.region.ops += step.ops

  if workers <= 1:
    with b.loop(count) as flat:
      steps(flat)
    return 1
  tasks = b.apply("div", b.add(count, chunk - 1), chunk)
  with b.inside(ir.Region([counter(b.index(0), tasks)])) as task:
    first = b.mul(task.args[0], chunk)
    length = b.apply("min", b.sub(count, first), chunk) if chunk > 1 else 1
    with b.loop(length) as offset:
      steps(b.add(first, offset))
  b.op(Tasks(tasks, task))
  return workers
