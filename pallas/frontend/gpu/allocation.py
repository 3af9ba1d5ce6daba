"""Rules that allocate. As on the chip, a scope's memory is set up once, when the block starts.

An allocation records what a chip would need of it: `bytes`, and whether it is `tiled`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.pallas.compat import mosaic_gpu, unions
from smalti.pallas.frontend import avals, names, peers, refs
from smalti.pallas.frontend.gpu import barriers, queues, ref_unions, storage
from smalti.pallas.frontend.gpu.threads import THREADS, Launch, Thread, rule
from smalti.pallas.frontend.lowering import Context, Lowered
from smalti.pallas.frontend.scratch import allocate, free_scope

_TMEM_LANES, _TMEM_CELL_BYTES = 128, 4
_BARRIER_BYTES = 8


def chip_bytes(aval: avals.Aval) -> int:
  aval = unions.storage_of(aval)
  if avals.is_barrier(aval.dtype):
    return aval.size * _BARRIER_BYTES
  bits = max(avals.tile_type(aval).dtype.bits, 8 * (aval.dtype == bool))
  if isinstance(aval, mosaic_gpu.AbstractTMEMRef):
    *batch, rows, width = aval.shape
    columns = aval.layout.cols_in_shape((rows, math.prod(batch) * width), bits)
    return columns * _TMEM_LANES * _TMEM_CELL_BYTES
  return aval.size * bits // 8


def _shared(ctx: Context, declared: avals.Aval, name: str, transforms: Any, key: Any) -> refs.Ref:
  """This block's part of the allocation that `key` names."""
  aval = unions.storage_of(declared)
  b, thread, space = ctx.b, Thread.of(ctx), avals.memory_space(aval)
  launch = thread.launch
  launch.per_cluster.loc = b.loc

  if avals.is_barrier(aval.dtype):
    cells = launch.once(key, lambda: barriers.counters(thread, aval.shape, name))
    parities = launch.once((key, "parities"), lambda: barriers.private(thread, aval.shape))
    return barriers.Barriers(b, cells, parities, aval.dtype, thread)

  type = avals.tile_type(aval)
  if space is ir.Space.SEMAPHORE:  # Other devices may signal it before its block has started.
    shape = (math.prod(launch.mesh.grid), launch.cluster_size, *type.shape)
    cells = launch.once(
      key, lambda: peers.allocate_for_call(ctx, ir.Tile(shape, type.dtype), name, space)
    )
    return refs.Strided(b.at(cells, thread.cluster, thread.block))

  is_union = unions.is_union(declared)
  members = mosaic_gpu.union_members(declared, transforms) if is_union else {}
  every = [t for member in members.values() for t in member.transforms] if is_union else transforms
  tiled = any(isinstance(t, mosaic_gpu.TilingTransform) for t in every)
  if is_union:
    type = ir.Tile((*type.shape[:-1], type.shape[-1] * type.dtype.itemsize), dtypes.U8)
  allocate = functools.partial(storage.allocate, thread, type.shape, type.dtype, name, space)
  whole = launch.once(key, lambda: allocate(chip_bytes(aval), tiled))
  if not is_union:
    return storage.PerBlock(b, whole, thread, transforms)

  memory.buffer(whole).strides = memory.dense_strides(whole.shape)
  apart = {}
  for i, member in enumerate(members.values()):
    if member.layout is not None and not ref_unions.is_plain_tmem(member):
      dtype = avals.element_type(member.dtype)
      own = functools.partial(storage.allocate, thread, member.shape, dtype, name, space, 0)
      apart[member] = storage.PerBlock(b, launch.once((key, i), own), thread)
  return ref_unions.Union(b, whole, thread, members, apart)


def _in_registers(ctx: Context, aval: avals.Aval, name: str, x: ir.Value | None) -> refs.Ref:
  b, type = ctx.b, avals.tile_type(aval)
  accumulator = isinstance(aval, mosaic_gpu.WGMMAAbstractAccumulatorRef)
  alloc = ops.Alloc(name=name, space=ir.Space.REGS, accumulator=accumulator)
  ref = b.value(alloc, ir.Ref(type.shape, type.dtype))
  b.store(ref, x or b.const(0, type.dtype, type.shape))
  return refs.Strided(ref)


def scope(
  ctx: Context, wanted: Sequence[tuple[avals.Aval, str]], transforms: Sequence[Any], shared: bool
) -> tuple[Context, list[refs.Ref]]:
  """Refs of the `wanted` types and names, and the context in which they are live.

  Scopes that ask for the same thing at the same depth get the same memory, even in different
  warpgroups, and a barrier keeps its phase from one to the next.
  """
  made = []
  for (stored, name), recorded in zip(wanted, transforms, strict=True):
    aval, applied = mosaic_gpu.as_declared(stored, recorded)
    space, thread = avals.memory_space(aval), Thread.of(ctx)
    if space is ir.Space.REGS:
      made.append(_in_registers(ctx, aval, name, None))
      continue
    if thread.launch.warpgroups > 1 and not shared and space is not ir.Space.SEMAPHORE:
      if unions.is_union(aval) or avals.is_barrier(aval.dtype):
        axis = thread.launch.mesh.thread_name
        raise avals.Unsupported(f"`{name}` must be allocated with `collective_axes={axis!r}`")
      made.append(allocate(ctx.b, aval, name))
      continue
    key = (len(thread.live), name, aval, str(aval), applied)
    made.append(_shared(ctx, aval, name, applied, key))
    live = (*thread.live, (space, chip_bytes(aval)))
    used = sum(size for where, size in live if where == "smem")
    thread.launch.peak_smem_bytes = max(used, thread.launch.peak_smem_bytes)
    ctx = thread.enter(ctx, live=live)
  return ctx, made


def _discard(ctx: Context, made: Sequence[refs.Ref]) -> None:
  """What an earlier entry of a scope has left in its memory does not count.

  Not so in a cluster, where another block may have written to it for this entry already.
  """
  b, thread = ctx.b, Thread.of(ctx)
  own = [ref for ref in made if isinstance(ref, storage.PerBlock)]
  data = [ref.whole for ref in own if not isinstance(ref, barriers.Barriers)]
  if data and thread.launch.cluster_size == 1 and thread.warp is None:
    with b.when(b.apply("eq", thread.warpgroup, 0)):
      for ref in data:
        b.op(ops.Discard(ref))
    if thread.launch.warpgroups > 1:
      everyone = thread.launch.warpgroups * THREADS
      barriers.meet(ctx, 0, everyone, "the others to enter a collective `run_scoped`")


@rule("run_scoped")
def _run_scoped(
  ctx: Context, *consts: Lowered, jaxpr: Any, collective_axes: Any, ref_transforms: Any
) -> Sequence[Lowered]:
  launch, first = Thread.of(ctx).launch, len(jaxpr.invars) - len(ref_transforms)
  if ctx.semantics.interpreter_params:  # Each block has memory of its own all the same.
    collective_axes = tuple(a for a in collective_axes if a not in launch.mesh.cluster_names)
  if collective_axes not in ((), (launch.mesh.thread_name,)):
    raise avals.Unsupported("only the warpgroups of one block can share an allocation")
  if collective_axes and launch.warpgroups > 1:
    everyone = launch.warpgroups * THREADS
    barriers.meet(ctx, 0, everyone, "the others to enter a collective `run_scoped`")
  wanted = list(zip((v.aval for v in jaxpr.invars), names.of_refs(jaxpr)))[first:]
  inner, made = scope(ctx, wanted, ref_transforms, bool(collective_axes))
  _discard(ctx, made)
  results = inner.lower(jaxpr, *consts, *made)
  # Memory that others share, or write from another block, is in use until they leave too.
  if launch.cluster_size == 1 and (launch.warpgroups == 1 or not collective_axes):
    free_scope(ctx.b, [ref for ref, (aval, _) in zip(made, wanted) if _is_in_smem(aval)])
  return results


def _is_in_smem(aval: avals.Aval) -> bool:
  return avals.memory_space(aval) is ir.Space.SMEM and not avals.is_barrier(
    unions.storage_of(aval).dtype
  )


def end_blocks(ctx: Context, launch: Launch) -> None:
  """Frees a cluster's SMEM once its warpgroups have ended, for the next cluster to take.

  There is no next one in a persistent kernel. Its grid has a block for each of the chip's cores, or
  its clusters steal work, and so end only when none is left to start.
  """
  b, chip = ctx.b, ctx.semantics.chip
  while b.region.ops and isinstance(b.region.ops[-1], ops.Free):  # Scopes that end with the block.
    b.region.ops.pop()
  one_for_each_core = chip and math.prod(launch.mesh.grid) == chip.cores // launch.cluster_size
  if not (one_for_each_core or launch.pending):
    for op in launch.per_cluster.region.ops:
      if isinstance(op, ops.Alloc) and op.space is ir.Space.SMEM:
        b.op(ops.Free(op.result, "the end of a block"))


@rule("run_state", ignores="which_linear")
def _run_state(
  ctx: Context, *args: Lowered, jaxpr: Any, is_initialized: Sequence[bool]
) -> Sequence[Lowered]:
  if not all(is_initialized):
    raise avals.Unsupported("a ref in a GPU's registers needs an initial value")
  states = [
    _in_registers(ctx, var.aval, name, arg) if isinstance(arg, ir.Value) else arg
    for arg, var, name in zip(args, jaxpr.invars, names.of_refs(jaxpr), strict=True)
  ]
  ctx.lower(jaxpr, *states)
  queues.drain(ctx, "wgmma", 0)
  return [state if state is arg else state.load(ctx.b) for state, arg in zip(states, args)]
