"""Rules with which a cluster cancels a pending one, and does its work.

The response holds the number of that cluster in the grid, as the first eight of its bytes.
"""

import math
from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import refs, semaphores
from smalti.pallas.frontend.gpu import barriers, scheduling, storage
from smalti.pallas.frontend.gpu.threads import Thread, axis_names, rule
from smalti.pallas.frontend.lowering import Context
from smalti.pallas.frontend.rules import arith

_RESPONSE_BYTES = 16


def _shifts(b: Builder, response: refs.Ref) -> ir.Value:
  if math.prod(response.shape) * response.dtype.bits != 8 * _RESPONSE_BYTES:
    raise ValueError(
      f"{b.loc} needs one `TryClusterCancelResult`, but has the shape {response.shape}."
    )
  return b.mul(b.iota((math.prod(response.shape),), 0, dtypes.I64), response.dtype.bits)


@rule("try_cluster_cancel")
def _try_cancel(
  ctx: Context,
  response: refs.Ref,
  barrier: barriers.Barriers,
  *leaves: Any,
  result_transforms_tree: Any,
  barrier_transforms_tree: Any,
  collective_axes: Any = None,
) -> list[Any]:
  """The first along `collective_axes`, by default all, asks. Each block gets the response."""
  b, thread = ctx.b, Thread.of(ctx)
  launch, mesh = thread.launch, thread.launch.mesh
  to_response, to_barrier, _ = storage.unflatten(
    leaves, result_transforms_tree, barrier_transforms_tree
  )
  axes = axis_names(
    (mesh.thread_name, mesh.cluster_names) if collective_axes is None else collective_axes
  )
  cluster_axes = [axis for axis in axes if axis != mesh.thread_name]
  blocks = thread.neighbours(b, cluster_axes)
  expects = b.apply("eq", thread.warpgroup if mesh.thread_name in axes else 0, 0)

  with b.when(b.apply("not", expects)):
    barriers.arrive_at(ctx, barrier, to_barrier, [None])
  with b.when(expects):
    first, *others = (barriers.cell(ctx, barrier, to_barrier, block) for block in blocks)
    share = barriers.arrival(thread) // len(blocks)
    with semaphores.in_flight(b, share, written=first, also_written=others):
      with b.when(b.apply("eq", thread.axis_index(b, cluster_axes), 0)):
        taken = b.index(math.prod(mesh.grid))
        if not ctx.semantics.interpreter_params:  # JAX's interpreter never cancels a cluster.
          launch.pending = launch.pending or scheduling.Pending()
          taken = launch.pending.take(b)
        for block in blocks:
          target = storage.resolve(ctx, response, to_response, block)
          parts = b.convert(b.apply("shr_logical", taken, _shifts(b, target)), target.dtype)
          target.store(b, b.reshape(parts, target.shape))
  return []


@rule("query_cluster_cancel")
def _query_cancel(
  ctx: Context, response: refs.Ref, *leaves: Any, grid_names: Sequence[Any], transforms_tree: Any
) -> list[ir.Value]:
  b, mesh = ctx.b, Thread.of(ctx).launch.mesh
  source = ctx.window(response, transforms_tree.unflatten(leaves))
  shifts, total = _shifts(b, source), math.prod(mesh.grid)
  parts = b.bitcast(b.reshape(source.load(b), shifts.shape), dtypes.unsigned(source.dtype.bits))
  taken = b.reduce("or", b.apply("shl", b.index(parts), shifts), [0])
  succeeded = b.all([b.apply("ge", taken, 0), b.apply("lt", taken, total)])
  place = dict(zip(mesh.grid_names, b.unravel(b.clamp(taken, 0, total - 1), mesh.grid)))
  if unknown := [name for name in grid_names if name not in place]:
    raise ValueError(f"{b.loc} names the axis {unknown[0]!r}, but the grid has {mesh.grid_names}.")
  ids = (b.convert(place[name], dtypes.I32) for name in grid_names)
  return [*(arith.poison_where(b, b.apply("not", succeeded), i) for i in ids), succeeded]
