"""Barriers. Each is a counter of arrivals that only goes up, and a phase ends at each multiple.

As on the chip, a waiter keeps one bit: whether the phase that it waits for next is odd or even.
Warps wait on their own too, so a warpgroup keeps that bit for each of its four.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.pallas.frontend import avals, refs, semaphores
from smalti.pallas.frontend.gpu import storage
from smalti.pallas.frontend.gpu.threads import WARPS, Thread, axis_names, rule
from smalti.pallas.frontend.lowering import Context
from smalti.pallas.frontend.refs import transforms

_ALL_WARPS = (1 << WARPS) - 1
_NAMED_BARRIERS = 16


def counters(
  thread: Thread, shape: ir.Shape, name: str, space: ir.Space = ir.Space.BARRIER
) -> ir.Value:
  """Cells for each block, which are zero when its cluster starts."""
  b, cells = thread.launch.per_cluster, storage.allocate(thread, shape, dtypes.I64, name, space)
  b.store(cells, b.const(0, dtypes.I64, cells.shape))
  return cells


def private(thread: Thread, shape: ir.Shape) -> ir.Value:
  """What a warpgroup remembers of its own waits, zero at first."""
  b = thread.launch.per_warpgroup
  return b.spill(b.const(0, dtypes.I64, shape))


def arrival(thread: Thread) -> int:
  """What one arrival counts for. The blocks that make a copy together each bring a share of it."""
  return thread.launch.cluster_size


class Barriers(storage.PerBlock):
  """An array of barriers of JAX's `kind`."""

  def __init__(
    self, b: Builder, cells: ir.Value, parities: ir.Value, kind: Any, thread: Thread
  ) -> None:
    super().__init__(b, cells, thread)
    self.parities, self.kind = refs.Strided(parities), kind
    self.groups = [axis_names(axes) for axes in getattr(kind, "collective_axes", ())]
    blocks = 1 + sum(thread.axis_size(b, axes) - 1 for axes in self.groups)
    self.period = kind.num_arrivals * blocks * arrival(thread)
    if allocation := cells.made_by(ops.Alloc):
      allocation.period = self.period


def _single(b: Builder, ref: refs.Ref) -> ir.Value:
  if not isinstance(ref, refs.Strided) or ref.value.size != 1:
    raise ValueError(f"{b.loc} needs one barrier, but has an array of shape {ref.shape}. Index it.")
  return b.at(ref.value, *[0] * len(ref.shape))


def cell(
  ctx: Context, barriers: refs.Ref, applied: Sequence[Any], block: ir.Value | None = None
) -> ir.Value:
  if not isinstance(barriers, Barriers):
    raise avals.Unsupported("it needs a `plgpu.Barrier` or `plgpu.ClusterBarrier`")
  return _single(ctx.b, storage.resolve(ctx, barriers, applied, block))


def arrive_at(
  ctx: Context, barriers: Barriers, applied: Sequence[Any], blocks: Sequence[ir.Value | None]
) -> None:
  for block in blocks:
    semaphores.signal(ctx.b, cell(ctx, barriers, applied, block), arrival(Thread.of(ctx)))


def arrive(ctx: Context, barriers: Barriers, applied: Sequence[Any]) -> None:
  """A cluster barrier hears of it in each block that differs in at most one group of axes."""
  b, thread = ctx.b, Thread.of(ctx)
  if getattr(barriers.kind, "leader_tracked", False):
    arrive_at(ctx, barriers, applied, thread.neighbours(b, axis_names(barriers.groups))[:1])
    return
  if len(barriers.groups) > 1:
    # Such a barrier does not hold all blocks back. On the chip they keep in step by themselves.
    b.op(ops.Yield())
  arrive_at(ctx, barriers, applied, [None])
  for axes in barriers.groups:
    for block in thread.neighbours(b, axes):
      with b.when(b.apply("ne", block, thread.block)):
        arrive_at(ctx, barriers, applied, [block])


@rule("barrier_arrive", ignores="has_user_predicate")  # The leaves that are left over tell.
def _arrive(ctx: Context, barriers: Barriers, *leaves: Any, transforms_treedef: Any) -> list[Any]:
  applied, predicate = storage.unflatten(leaves, transforms_treedef)
  with storage.if_all(ctx.b, predicate):
    arrive(ctx, barriers, applied)
  return []


class Phase:
  """The phase of one barrier that a thread waits for next."""

  def __init__(self, ctx: Context, barriers: Barriers, applied: Sequence[Any]) -> None:
    b, warp = ctx.b, Thread.of(ctx).warp
    self.ctx, self.cell = ctx, cell(ctx, barriers, applied)
    # The read comes first, since it checks the barrier's index.
    ended = b.apply("div", semaphores.read(b, self.cell), barriers.period)
    self._parities = _single(b, transforms.resolve(ctx, barriers.parities, applied))
    self._awaited = b.load(self._parities)
    self._mine = b.index(_ALL_WARPS) if warp is None else b.apply("shl", 1, warp)
    current = b.mul(b.apply("and", ended, 1), _ALL_WARPS)
    passed = b.apply("and", b.apply("xor", self._awaited, current), self._mine)
    self.is_over = b.apply("eq", passed, self._mine)
    self._end = b.mul(b.select(self.is_over, ended, b.add(ended, 1)), barriers.period)

  def wait(self) -> None:
    b = self.ctx.b
    b.store(self._parities, b.apply("xor", self._awaited, self._mine))
    root, where = memory.locate(self.cell)
    own = where.starts[Thread.of(self.ctx).launch.cluster_size > 1 :]
    indices = f"[{', '.join(['{}'] * len(own))}]" if own else ""
    name = f"barrier `{ops.escape(memory.buffer(root).name)}{indices}`"
    wait(self.ctx, self.cell, self._end, name, [start.emit(b) for start in own])


def wait(
  ctx: Context,
  cell: ir.Value,
  at_least: Index,
  what: str,
  values: Sequence[Index] = (),
  decrement: Index = 0,
) -> None:
  """A wait that names its thread in a deadlock error."""
  who, place = Thread.of(ctx).describe()
  semaphores.wait(ctx.b, cell, at_least, decrement, f"{who} waits on {what}", [*place, *values])


@rule("barrier_wait")
def _wait(ctx: Context, barriers: Barriers, *leaves: Any, transforms_treedef: Any) -> list[Any]:
  Phase(ctx, barriers, transforms_treedef.unflatten(leaves)).wait()
  return []


@rule("barrier_arrive_and_wait", takes="transforms_treedef")
def _arrive_and_wait(ctx: Context, *args: Any, **params: Any) -> list[Any]:
  return _arrive(ctx, *args, **params) + _wait(ctx, *args, **params)


@rule("barrier_test")
def _test(ctx: Context, barriers: Barriers, *leaves: Any, transforms_treedef: Any) -> ir.Value:
  """A test that succeeds counts as the wait. One that fails lets the other threads run."""
  b, phase = ctx.b, Phase(ctx, barriers, transforms_treedef.unflatten(leaves))
  with b.when(phase.is_over):
    phase.wait()
  with b.when(b.apply("not", phase.is_over)):
    b.op(ops.Yield())
  return phase.is_over


def meet(ctx: Context, number: Index, lanes: Index, what: str, *, waits: bool = True) -> None:
  """Arrives at one of the block's numbered barriers, which opens when `lanes` threads have.

  The count may differ each time, so each barrier has a record of where its last phase ended.
  """
  b, thread = ctx.b, Thread.of(ctx)

  def allocate() -> list[ir.Value]:
    shape = (_NAMED_BARRIERS,)
    return [
      counters(thread, shape, "bar.sync", space) for space in (ir.Space.BARRIER, ir.Space.TEMP)
    ]

  arrived, opened = (
    b.at(storage.PerBlock(b, cells, thread).value, number)
    for cells in thread.launch.once("numbered barriers", allocate)
  )
  semaphores.signal(b, arrived, thread.lanes)
  end = b.add(b.load(opened), b.index(lanes))
  with b.when(b.apply("ge", semaphores.read(b, arrived), end)):
    b.store(opened, end)
  if waits:
    wait(ctx, arrived, end, what, [number] * what.count("{}"))
