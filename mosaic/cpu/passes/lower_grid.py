"""Turns the grid into tasks over its independent axes, each of which loops over the others."""

import contextlib
import math
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.cpu import cost
from smalti.mosaic.ir import intervals, ops, rewrite
from smalti.mosaic.ir.builder import Builder

# In the units of `cost.work`. Handing out a task takes as long as a few hundred of them, and
# waking a thread as long as a hundred thousand.
_WORK_PER_TASK = 20_000
_WORK_PER_THREAD = 100_000


def run(kernel: ir.Kernel) -> None:
  kernel.attrs["max_workers"] = 1
  _locate_errors(kernel, kernel.body, ())

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if op.name != "grid":
      return None
    kernel.attrs["max_workers"] = _lower(b, op)
    return []

  rewrite.rewrite(kernel.body, visit)


def _locate_errors(kernel: ir.Kernel, region: ir.Region, ids: Sequence[ir.Value]) -> None:
  """Adds the kernel, source line and grid position to every message but those that are printed."""
  for op in region.ops:
    if "message" in op.attrs and not op.attrs.get("verbatim"):
      position = f", grid position ({', '.join(['{}'] * len(ids))})" if ids else ""
      op.attrs["message"] += ops.escape(f", in kernel `{kernel.name}` at {op.loc}") + position
      op.attrs["message"] += ops.escape(f". {op['hint']}") if "hint" in op.attrs else ""
      op.operands += ids
    for inner in op.regions:
      _locate_errors(kernel, inner, inner.args if op.name == "grid" else ids)


def _lower(b: Builder, grid: ir.Op) -> int:
  """Returns how many threads are worth using."""
  (step,) = grid.regions
  sizes = [b.apply("max", size, 0) for size in grid.operands]
  spread = [axis for axis, free in enumerate(grid["independent"]) if free]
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
  with b.loop(b.apply("div", b.add(count, chunk - 1), chunk), "tasks") as task:
    first = b.mul(task, chunk)
    length = b.apply("min", b.sub(count, first), chunk) if chunk > 1 else 1
    with b.loop(length) as offset:
      steps(b.add(first, offset))
  return workers
