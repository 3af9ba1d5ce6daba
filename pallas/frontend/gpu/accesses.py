"""Rules that load, store and update from registers, and those for semaphores and fences."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import mosaic_gpu, operands
from smalti.pallas.frontend import lowering, peers, refs, semaphores
from smalti.pallas.frontend.gpu import barriers, devices
from smalti.pallas.frontend.gpu.threads import Thread, rule
from smalti.pallas.frontend.lowering import Context
from smalti.pallas.frontend.rules import atomics, memory, reductions
from smalti.pallas.frontend.rules.semaphores import taken_by

_BARRIER_SEMAPHORES = 1024


# `optimized` only refuses an access whose threads conflict over SMEM's banks.
rule("load", ignores="optimized")(memory.get)
rule("store", "async_store_tmem", ignores="optimized")(memory.store)


@rule("async_load")
def _load_tmem(
  ctx: Context, ref: refs.Ref, *leaves: Any, tree: Any, reduce: str | None = None
) -> Any:
  b, x = ctx.b, memory.get(ctx, ref, *leaves, tree=tree)
  if reduce is None:
    return [x] if ctx.eqn.primitive.multiple_results else x
  compared = b.apply("abs", x) if reduce.startswith("abs") else x
  return [x, b.reduce(reduce.removeprefix("abs"), compared, [x.rank - 1])]


@rule(
  *(f"mosaic_gpu_reduce_{name}" for name in ("sum", "prod", "min", "max")),
  ignores="accumulator_ilp",
)
def _reduce(ctx: Context, x: ir.Value, *, axes: Sequence[int]) -> ir.Value:
  b, kind = ctx.b, reductions.KINDS[ctx.eqn.primitive.name.rpartition("_")[2]]
  return b.convert(b.reduce(kind, reductions.widened(b, x), axes), x.dtype)


@rule("mgpu_atomic_store", ignores="optimized")
def _atomic(ctx: Context, *leaves: Any, args_tree: Any, atomic_type: Any) -> list[Any]:
  ref, applied, x = args_tree.unflatten(leaves)
  atomics.update(ctx.b, ctx.window(ref, applied), atomic_type.value, x)
  return []


@rule("multimem_store")
def _multimem_store(
  ctx: Context, x: ir.Value, ref: refs.Ref, *leaves: Any, transforms_tree: Any, collective_axes: Any
) -> list[Any]:
  for each in devices.on_each(ctx, ref, collective_axes):
    ctx.window(each, transforms_tree.unflatten(leaves)).store(ctx.b, x)
  return []


@rule("multimem_load_reduce")
def _multimem_load_reduce(
  ctx: Context, ref: refs.Ref, *leaves: Any, tree: Any, collective_axes: Any, reduction_op: str
) -> ir.Value:
  b, everywhere = ctx.b, devices.on_each(ctx, ref, collective_axes)
  xs = [reductions.widened(b, memory.get(ctx, each, *leaves, tree=tree)) for each in everywhere]
  combine = functools.partial(atomics.combine, b, reduction_op)
  return b.convert(functools.reduce(combine, xs), ctx.out.dtype)


@rule("semaphore_signal_parallel")
def _signal_parallel(ctx: Context, *leaves: Any, args_tree: Any) -> list[Any]:
  for ref, applied, amount, device_id in zip(*args_tree.unflatten(leaves), strict=True):
    there = devices.on_peer(ctx, ref, device_id, mosaic_gpu.DeviceIdType.MESH)
    semaphores.signal(ctx.b, semaphores.cell(ctx.window(there, applied)), amount)
  return []


@rule("semaphore_signal_multicast")
def _signal_multicast(
  ctx: Context, *leaves: Any, args_tree: Any, collective_axes: Any
) -> list[Any]:
  ref, applied, amount = args_tree.unflatten(leaves)
  for each in devices.on_each(ctx, ref, collective_axes):
    semaphores.signal(ctx.b, semaphores.cell(ctx.window(each, applied)), amount)
  return []


@rule("semaphore_wait", ignores="memory_scope _unsafe_no_write_effect")
def _semaphore_wait(
  ctx: Context, *leaves: Any, args_tree: Any, decrement: bool | None = None
) -> list[Any]:
  wait = operands.SemaphoreWait.of(args_tree, leaves, decrement)
  cell = semaphores.cell(ctx.window(wait.semaphore, wait.transforms))
  what, indices = semaphores.describe(ctx.b, cell)
  barriers.wait(ctx, cell, wait.amount, what, indices, taken_by(ctx, wait))
  return []


@rule("get_barrier_semaphore")
def _barrier_semaphores(ctx: Context) -> refs.Ref:
  """What they hold passes to the next kernel that has the same `collective_id`."""
  key = getattr(ctx.interface.compiler_params, "collective_id", None)
  if key is None:
    raise ValueError(f"{ctx.b.loc} needs a `collective_id` in the kernel's `CompilerParams`.")

  def bind() -> ir.Value:
    b = Builder(ir.Region(), ctx.b.loc)
    shape = (_BARRIER_SEMAPHORES,)
    cells = semaphores.lasting(b, shape, "the barrier")
    with b.loop(_BARRIER_SEMAPHORES) as i:
      b.op(ops.BindBarrier(b.at(cells, i), b.index(key), i))
    peers.core(ctx).home.ops[:0] = b.region.ops
    return cells

  return refs.Strided(Thread.of(ctx).launch.once("barrier semaphores", bind))


@rule(
  "debug_print",
  takes="in_tree static_args has_placeholders",
  ignores="logging_record np_printoptions ordered partitioned",
)
def _print(ctx: Context, *values: ir.Value, fmt: str, **params: Any) -> list[Any]:
  """A GPU prints an array an element a line, each after its index."""
  b, common = ctx.b, lowering.common_rule("debug_print")
  if len(values) != 1 or not values[0].is_array or fmt.count("{}") != 1 or params["static_args"]:
    return common(ctx, *values, fmt=fmt, **params)
  stored = b.spill(values[0])
  with contextlib.ExitStack() as loops:
    index = [loops.enter_context(b.loop(n)) for n in stored.shape]
    shown = (*index, b.load(b.at(stored, *index)))
    line = fmt.replace("{}", f"[{', '.join(['{}'] * len(index))}]: {{}}")
    common(ctx, *shown, fmt=line, **{**params, "in_tree": jax.tree.structure((shown, {}))})
  return []


@rule(
  "async_prefetch",
  ignores="ref_transforms_treedef has_user_predicate collective_axes leader_tracked",
)
@rule("set_max_registers", ignores="n action")
@rule("commit_smem", "commit_tmem", "wait_load_tmem")
@rule("griddepcontrol_launch_dependents", "griddepcontrol_wait")
def _already_so(ctx: Context, *_: Any) -> list[Any]:
  """Hints, and fences for operations that here take effect when they are issued."""
  return []
