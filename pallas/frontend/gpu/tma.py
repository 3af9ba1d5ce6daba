"""Rules for asynchronous copies to and from SMEM. Each takes effect when it is issued."""

from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.pallas.frontend import copies, refs, semaphores
from smalti.pallas.frontend.gpu import barriers, storage, windows
from smalti.pallas.frontend.gpu.threads import Thread, axis_names, rule
from smalti.pallas.frontend.gpu.tiling import Tiling
from smalti.pallas.frontend.lowering import Context
from smalti.pallas.frontend.rules import atomics

_REMEMBERED_GROUPS = 64  # More than a wait can leave in flight.


def _addressed(
  ctx: Context, gmem: refs.Ref, tiling: Tiling, action: str
) -> tuple[refs.Ref, windows.Box | None]:
  """The window that a copy reaches when it is given `gmem`, and the same as a box if it is one."""
  box = windows.Box.of(ctx.b, gmem)
  if box is None or not ctx.semantics.on_chip:
    return gmem, box
  box = box.as_jax_addresses_it(ctx.b, tiling, action)
  box.check_alignment(ctx.b, action)
  return box.ref(ctx.b), box


def _is_plain(smem: refs.Ref) -> bool:
  return isinstance(smem, refs.Strided) and smem.value.dtype is smem.dtype


def fetch(ctx: Context, smem: Any, gmem: refs.Ref, tiling: Tiling, mode: str) -> None:
  """The accesses of a copy to `smem`. `mode` is the name of an `OOBFillMode`."""
  b, (gmem, box) = ctx.b, _addressed(ctx, gmem, tiling, "copy from")

  def overhang() -> ir.Value:
    if mode == "ZEROS":
      return b.const(0, smem.dtype, smem.shape)
    unwritten = b.alloc((), smem.dtype, "the overhang of a copy", ir.Space.SMEM)
    return b.broadcast(b.load(unwritten), smem.shape)

  if mode == "PROMISE_IN_BOUNDS":
    copies.copy(b, smem, gmem)
  elif box and _is_plain(smem):
    with b.when(box.overhangs(b)):
      smem.store(b, overhang())
    box.copy(b, smem.value, outward=False)
  else:
    smem.store(b, copies.masked_load(b, gmem, windows.inside(b, gmem), overhang()))


def put(
  ctx: Context, smem: refs.Ref, targets: Sequence[refs.Ref], tiling: Tiling, reduction: str | None
) -> None:
  """Issues one copy to GMEM, which may reach several devices."""
  groups = _Groups(ctx, "copies to GMEM")
  with semaphores.in_flight(ctx.b, 1, written=groups.written, read=groups.read):
    for gmem in targets:
      _write(ctx, smem, gmem, tiling, reduction)
  groups.count_copy()


def _write(ctx: Context, smem: Any, gmem: refs.Ref, tiling: Tiling, reduction: str | None) -> None:
  b, (gmem, box) = ctx.b, _addressed(ctx, gmem, tiling, "copy to")
  if box and ctx.semantics.on_chip:
    if reduction is not None or not box.is_one_run(tiling):
      box.check_tensor_store(b)
    elif not Thread.of(ctx).launch.may_infer_swizzle(smem.shape):
      box.check_bulk_store(b)
  if reduction is not None:
    atomics.update(b, gmem, reduction, smem.load(b), windows.inside(b, gmem))
  elif box and _is_plain(smem):
    box.copy(b, smem.value, outward=True)
  else:
    gmem.store(b, smem.load(b), windows.inside(b, gmem))


@rule(
  "copy_gmem_to_smem",
  takes="src_transforms_treedef dst_transforms_treedef barrier_transforms_treedef",
  ignores="has_user_predicate",
)
def _copy_in(
  ctx: Context,
  src: refs.Ref,
  dst: refs.Ref,
  *rest: Any,
  has_barrier: bool,
  collective_axes: Any,
  leader_tracked: Any,
  oob_mode: Any,
  **params: Any,
) -> list[Any]:
  """In a collective copy each block fetches its own data, and brings its share of the arrival."""
  b, thread, axes = ctx.b, Thread.of(ctx), axis_names(collective_axes)
  trees = (params[f"{name}_transforms_treedef"] for name in ("src", "dst", "barrier"))
  from_gmem, to_smem, to_barrier, predicate = storage.unflatten(rest[has_barrier:], *trees)
  with storage.if_all(b, predicate):
    gmem, smem = storage.resolve(ctx, src, from_gmem), storage.resolve(ctx, dst, to_smem)
    if (dim := getattr(leader_tracked, "axis", None)) is not None:
      part = refs.Span(b.mul(thread.axis_index(b, axes), smem.shape[dim]), smem.shape[dim])
      gmem = gmem.index(b, [*(refs.Span(0, n) for n in smem.shape[:dim]), part])
    if has_barrier:
      blocks = thread.neighbours(b, axes)
      share = barriers.arrival(thread) // len(blocks)
      told = blocks if leader_tracked is None else blocks[:1]
      first, *others = (barriers.cell(ctx, rest[0], to_barrier, block) for block in told)
    else:
      share, first, others = 1, _Groups(ctx, "copies to SMEM").written, []
    with semaphores.in_flight(b, share, written=first, also_written=others):
      mode = "ZEROS" if oob_mode is None else oob_mode.name
      fetch(ctx, smem, gmem, storage.tiling_of(dst, to_smem), mode)
    if not has_barrier:
      _Groups(ctx, "copies to SMEM").count_copy()
      _Groups(ctx, "copies to SMEM").commit()
  return []


@rule("copy_smem_to_gmem", ignores="has_user_predicate")
def _copy_out(
  ctx: Context,
  src: refs.Ref,
  dst: refs.Ref,
  *leaves: Any,
  src_transforms_treedef: Any,
  dst_transforms_treedef: Any,
  commit_group: bool,
  reduction_op: str | None,
) -> list[Any]:
  b, groups = ctx.b, _Groups(ctx, "copies to GMEM")
  trees = src_transforms_treedef, dst_transforms_treedef
  from_smem, to_gmem, predicate = storage.unflatten(leaves, *trees)
  with storage.if_all(b, predicate):
    smem, targets = storage.resolve(ctx, src, from_smem), storage.everywhere(ctx, dst, to_gmem)
    put(ctx, smem, targets, storage.tiling_of(src, from_smem), reduction_op)
  if commit_group:
    groups.commit()
  return []


@rule("async_store_smem", ignores="optimized")
def _store_to_block(
  ctx: Context,
  x: ir.Value,
  ref: refs.Ref,
  barrier: refs.Ref,
  index: ir.Value,
  *leaves: Any,
  ref_transforms_treedef: Any,
  barrier_transforms_treedef: Any,
  cluster_dim: Any,
  atomic: str | None,
) -> list[Any]:
  b, thread = ctx.b, Thread.of(ctx)
  trees = ref_transforms_treedef, barrier_transforms_treedef
  to_smem, to_barrier, _ = storage.unflatten(leaves, *trees)
  block = thread.neighbour(b, [cluster_dim], [index])
  target = storage.resolve(ctx, ref, to_smem, block)
  cell = barriers.cell(ctx, barrier, to_barrier, block)
  with semaphores.in_flight(b, barriers.arrival(thread), written=cell):
    if atomic is None:
      target.store(b, x)
    else:
      atomics.update(b, target, atomic, x)
  return []


class _Groups:
  """A warpgroup's copies that no barrier tracks. It waits for all but its last few groups.

  Such a wait blocks only in a profile. Elsewhere it says which copies are no longer in flight.
  """

  def __init__(self, ctx: Context, name: str) -> None:
    b, thread = ctx.b, Thread.of(ctx)

    def allocate() -> list[ir.Value]:
      cells = barriers.counters(thread, (thread.launch.warpgroups, 2), name)
      return [cells, barriers.private(thread, ()), barriers.private(thread, (_REMEMBERED_GROUPS,))]

    # The ring holds how many copies had been issued when each group was committed.
    cells, self._count, self._ring = thread.launch.once(name, allocate)
    own = b.at(storage.PerBlock(b, cells, thread).value, thread.warpgroup)
    self._ctx, self._name, self.read, self.written = ctx, name, b.at(own, 0), b.at(own, 1)

  def _entry(self, group: ir.Value) -> ir.Value:
    return self._ctx.b.at(self._ring, self._ctx.b.apply("and", group, _REMEMBERED_GROUPS - 1))

  def _issued(self) -> ir.Value:
    thread = Thread.of(self._ctx)
    return thread.launch.once((self._name, "issued"), lambda: barriers.private(thread, ()))

  def count_copy(self) -> None:
    """In a profile copies take time, so `written` is behind the number that were issued."""
    if self._ctx.semantics.for_time:
      b = self._ctx.b
      b.store(self._issued(), b.add(b.load(self._issued()), 1))

  def commit(self) -> None:
    b, for_time = self._ctx.b, self._ctx.semantics.for_time
    count = b.load(self._count)
    issued = b.load(self._issued()) if for_time else semaphores.read(b, self.written)
    b.store(self._entry(count), issued)
    b.store(self._count, b.add(count, 1))

  def wait(self, cell: ir.Value, allowed: int) -> None:
    b = self._ctx.b
    last = b.sub(b.load(self._count), min(allowed + 1, _REMEMBERED_GROUPS))
    barriers.wait(self._ctx, cell, b.load(self._entry(last)), f"its {self._name}")


@rule("commit_group")
def commit_copies_out(ctx: Context) -> list[Any]:
  _Groups(ctx, "copies to GMEM").commit()
  return []


@rule("wait_smem_to_gmem")
def wait_for_copies_out(ctx: Context, *, n: int, wait_read_only: bool) -> list[Any]:
  groups = _Groups(ctx, "copies to GMEM")
  groups.wait(groups.read, n)
  if not wait_read_only:
    groups.wait(groups.written, n)
  return []


@rule("wait_gmem_to_smem")
def _wait_in(ctx: Context, *, n: int) -> list[Any]:
  groups = _Groups(ctx, "copies to SMEM")
  groups.wait(groups.written, n)
  return []
