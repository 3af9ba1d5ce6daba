"""Decides how the blocks of a GPU's grid run. Under Mosaic GPU, read *cluster* for *block*.

Most grids stay as they are. But a chip holds many blocks at once, and starts a pending one when one
of those ends. Blocks that may wait on each other, or that take pending work, can tell.
"""

import math
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import independence, memory
from smalti.mosaic.ir import dtypes, ops, rewrite
from smalti.mosaic.ir.builder import Builder, counter
from smalti.pallas import chips
from smalti.pallas.frontend import spinning

# What one core holds at once, if registers allow.
_THREADS_PER_CORE, _BLOCKS_PER_CORE = 2048, 32
# In a grid that fits the chip, nothing is pending. Blocks that take work get this many each.
_STEPS_OF_A_THIEF = 3


def resident_blocks(chip: chips.Chip | None, threads: int, smem_bytes: int = 0) -> int:
  """The most that `chip`, or any GPU if it is none, could hold at once."""
  gpus = [each for each in chips.CHIPS.values() if each.platform == "gpu"]

  def on(gpu: chips.Chip) -> int:
    limits = _THREADS_PER_CORE // threads, _BLOCKS_PER_CORE, gpu.smem_bytes // max(1, smem_bytes)
    return gpu.cores * max(1, min(limits))

  return max(map(on, [chip] if chip in gpus else gpus))  # type: ignore[list-item]


class Pending:
  """The blocks that have not started, by their row-major numbers: the next, and every so many."""

  def __init__(self) -> None:
    self._home = Builder(ir.Region())
    self._next, self._stride = (self._home.alloc((), dtypes.I64) for _ in range(2))

  def start(self, b: Builder, first: ir.Value, stride: int) -> None:
    b.region.ops += self._home.region.ops
    b.store(self._next, first)
    b.store(self._stride, b.index(stride))

  def take(self, b: Builder) -> ir.Value:
    """The number of the next, which is beyond the grid once none is left."""
    taken = b.load(self._next)
    b.store(self._next, b.add(taken, b.load(self._stride)))
    return taken


def schedule(
  b: Builder, grid: ops.Grid, resident: int | None, member: str, stolen_from: Pending | None = None
) -> None:
  """Appends `grid`, or what runs its steps as a chip that holds `resident` of them does.

  Without `resident`, as in an interpreter, a step starts only when the last one has ended.
  """
  step, sizes = grid.step, [size.known or 0 for size in grid.sizes]
  total, spins = math.prod(sizes), spinning.find(step)
  together = may_wait(grid, spins) and total > 1 and resident is not None
  resident = min(total, resident or total)

  if spins:
    home = b if together else Builder(ir.Region(), b.loc)
    hint = f"The chip holds at most {resident} of the {total} {member}s at once."
    spinning.instrument(step, spins, spinning.counter(home), hint * (together and resident < total))
    step.ops[:0] = [] if together else home.region.ops

  pending = stolen_from or Pending()
  if together:
    rewrite.rewrite(step, _use_whole_arrays)
    pending.start(b, b.index(resident), 1)
    with b.fork(resident, member) as first:
      _run_in_turn(b, grid, sizes, first, pending)
  elif stolen_from and total:
    thieves = resident if resident < total else -(-total // _STEPS_OF_A_THIEF)
    _steal(b, grid, thieves, pending)
  elif not stolen_from:
    b.region.ops.append(grid)


def leave_to_profiler(
  b: Builder, grid: ops.Grid, resident: int, stolen_from: Pending | None
) -> None:
  """Appends a grid of the blocks that start. The profiler's model of the chip says when."""
  if not stolen_from:
    b.region.ops.append(grid)
  elif total := math.prod(size.known or 0 for size in grid.sizes):
    _steal(b, grid, min(resident, total), stolen_from)


def may_wait(grid: ops.Grid, spins: Sequence[spinning.Spin]) -> bool:
  """Whether one block may wait for another."""
  polled = spinning.written_operands(grid.step, spins)
  waits = any(map(_watches_semaphore, grid.step.walk()))
  return waits or not all(independence.touches_apart(grid, array) for array in polled)


def _steal(b: Builder, grid: ops.Grid, thieves: int, pending: Pending) -> None:
  """Each thief has a share of the pending blocks to itself, so that threads need not agree."""
  with b.inside(ir.Region([counter(b.index(0), b.index(thieves))])) as thief:
    pending.start(b, b.add(thief.args[0], thieves), thieves)
    _run_in_turn(b, grid, [size.known or 0 for size in grid.sizes], thief.args[0], pending)
  b.op(ops.Grid([b.index(thieves)], thief, unordered=True))


def _use_whole_arrays(b: Builder, op: ir.Op) -> list[ir.Value] | None:
  """The sanitizer follows an array from one member of a fork to another, but not a block."""
  if isinstance(op, ops.Block) and op.contents is ops.Contents.IN_PLACE:
    if op.result.type == op.source.type and all(start.known == 0 for start in op.starts):
      return [op.source]
  return None


def _watches_semaphore(op: ir.Op) -> bool:
  if not isinstance(op, (ops.SemaphoreWait, ops.SemaphoreRead)):
    return False
  return memory.buffer(op.cell).space is ir.Space.SEMAPHORE


def _run_in_turn(
  b: Builder, grid: ops.Grid, sizes: Sequence[int], first: ir.Value, pending: Pending
) -> None:
  """Runs the block `first`, and then pending ones while any is left. Each is a one-step grid."""
  total = math.prod(sizes)

  def run(number: ir.Value) -> list[ir.Value]:
    ids, zero, one = b.unravel(b.clamp(number, 0, total - 1), sizes), b.index(0), b.index(1)
    rewrite.substitute(grid.step, dict(zip(grid.step.args, ids)))
    step = ir.Region([counter(zero, one) for _ in sizes])
    step.ops = grid.step.ops
    b.op(ops.Grid([one] * len(sizes), step, unordered=True, starts=ids))
    return [pending.take(b)]

  b.while_([first], lambda number: [b.apply("lt", number, total)], run)
