"""Lowers a `plgpu.kernel`: a grid of clusters, in each a fork of its warpgroups, and of warps."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import jaxprs_in_params

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder, counter
from smalti.pallas.compat import jaxprs, mosaic_gpu
from smalti.pallas.frontend import avals, launchers, locations, names, refs, spinning
from smalti.pallas.frontend.gpu import (  # noqa: F401
  accesses,
  allocation,
  inline,
  layouts,
  mma,
  scheduling,
  stealing,
  tma,
)
from smalti.pallas.frontend.gpu.threads import DIALECT, THREADS, WARPS, Launch, Thread, rule
from smalti.pallas.frontend.lowering import Context, Lowered

_TILED_PRIMITIVES = {"wgmma_ref", "mma", "tcgen05_mma", "async_load", "layout_cast"}


def launch(call: launchers.Call) -> None:
  b, mesh, kernel = call.ctx.b, call.mesh, call.ctx.interface.kernel
  _use_authors_names(call)
  ids = [counter(b.index(0), b.index(size)) for size in mesh.grid]
  shared = Launch(mesh, Builder(ir.Region(), b.loc), Builder(ir.Region(), b.loc))
  shared.lane_semantics = _has_lane_semantics(call.ctx)
  shared.infers_tiling = not shared.lane_semantics and bool(
    _TILED_PRIMITIVES & {name for name, _ in _equations(call.jaxpr)}
  )
  members = shared.cluster_size * shared.warpgroups
  with b.inside(ir.Region(ids)) as step:
    fork = b.fork(members, "warpgroup")
    with fork if members > 1 else contextlib.nullcontext(b.index(0)) as member:
      _run_warpgroup(call, shared, ids, member)
      b.region.ops[:0] = shared.per_warpgroup.region.ops
    allocation.end_blocks(call.ctx, shared)
  step.ops[:0] = shared.per_cluster.region.ops
  for union in shared.unions if call.ctx.semantics.on_chip else ():
    union.require_known_orders(shared, step)
  grid = Builder(ir.Region(), b.loc).op(ops.Grid([*map(b.index, mesh.grid)], step, unordered=True))
  blocks = scheduling.resident_blocks(
    call.ctx.semantics.chip, shared.warpgroups * THREADS, shared.peak_smem_bytes
  )
  resident = max(1, blocks // shared.cluster_size)
  if call.ctx.semantics.for_time:
    needs = shared.cluster_size, shared.warpgroups, shared.peak_smem_bytes
    is_exact = not getattr(call.ctx.interface.compiler_params, "approx_math", False)
    asks = (params["n"] for name, params in _equations(call.jaxpr) if name == "set_max_registers")
    waits = scheduling.may_wait(grid, spinning.find(step))
    kernel.cluster = ir.Cluster(*needs, waits, is_exact, max(asks, default=0))
    scheduling.leave_to_profiler(b, grid, resident, shared.pending)
  else:
    scheduling.schedule(b, grid, resident, "cluster", shared.pending)
  layouts.answer(kernel, shared)


def _has_lane_semantics(ctx: Context) -> bool:
  asked = getattr(ctx.interface.compiler_params, "lowering_semantics", None)
  return (asked or mosaic_gpu.CompilerParams().lowering_semantics).name == "Lane"


def _equations(jaxpr: Any) -> Iterator[tuple[str, Any]]:
  """The name and parameters of each, at any depth."""
  for eqn in jaxpr.eqns:
    yield jaxprs.name_of(eqn.primitive), jaxprs.respelled(eqn).params
    for inner in jaxprs_in_params(eqn.params):
      yield from _equations(inner)


def _use_authors_names(call: launchers.Call) -> None:
  """`plgpu.kernel` calls the operands `refs[i]`. They are its author's first parameters."""
  if (body := names.hidden_body(call.jaxpr)) is None:
    return
  parameters = locations.parameters(body)
  scratch = {re.split(r"\W", name)[0] for name in body.debug_info.arg_names or ()}
  operands = list(itertools.takewhile(lambda name: name not in scratch, parameters))
  found: dict[re.Match[str], ops.Buffer] = {}
  for ref in call.operands:
    buffer = ref.value.made_by(ops.Buffer) if isinstance(ref, refs.Strided) else None
    if buffer and (match := re.fullmatch(r"refs\[(\d+)\](.*)", buffer.name)):
      found[match] = buffer
  if len({match[1] for match in found}) == len(operands):
    for match, buffer in found.items():
      buffer.name = operands[int(match[1])] + match[2]


def _run_warpgroup(
  call: launchers.Call, shared: Launch, ids: Sequence[ir.Value], member: ir.Value
) -> None:
  b, mesh = call.ctx.b, call.mesh
  block, warpgroup = b.unravel(member, (shared.cluster_size, shared.warpgroups))
  places = [*ids, *b.unravel(block, mesh.cluster), warpgroup]
  indices = [b.convert(place, dtypes.I32) for place in places]
  ctx = call.ctx.replace(
    dialect=DIALECT,
    program_ids=indices[: len(ids)],
    num_programs=[b.const(size, dtypes.I32) for size in mesh.grid],
    axis_indices=dict(zip(mesh.shape, indices)),
    axis_sizes=dict(mesh.shape),
    state={Thread: Thread(shared, b.ravel(ids, mesh.grid), block, warpgroup)},
  )
  ctx, scratch = allocation.scope(ctx, call.scratch, [()] * len(call.scratch), shared=True)
  ctx.lower(call.jaxpr, *call.operands, *scratch)


def run_step(ctx: Context, jaxpr: Any, arguments: Sequence[Lowered], called: Sequence[str]) -> None:
  """Lowers the body of a `pallas_call` as that of a block with one warpgroup.

  The scratch among `arguments` that is no plain array, such as a barrier, is made anew.
  """
  b, zero = ctx.b, ctx.b.index(0)
  prologue = Builder(ir.Region(), b.loc)
  thread = Thread(
    Launch(mosaic_gpu.Mesh(), prologue, prologue, _has_lane_semantics(ctx)), zero, zero, zero
  )
  ctx, arguments = thread.enter(ctx.replace(dialect=DIALECT)), list(arguments)
  with b.inside(ir.Region()) as body:
    for i, (aval, name) in enumerate(zip((v.aval for v in jaxpr.invars), called)):
      if avals.is_barrier(aval.dtype) or isinstance(aval, mosaic_gpu.WGMMAAbstractAccumulatorRef):
        ctx, (arguments[i],) = allocation.scope(ctx, [(aval, name)], [()], shared=True)
    ctx.lower(jaxpr, *arguments)
  if thread.launch.pending:
    raise avals.Unsupported("only a `plgpu.kernel` has clusters to cancel")
  b.region.ops += prologue.region.ops + body.ops
  layouts.answer(ir.Kernel(ctx.interface.kernel.name, b.loc, b.region), thread.launch)


@rule(
  "mpmd_map",
  ignores="""
    compiler_params cost_estimate debug external_meshes input_output_aliases interpret metadata name
  """,
  assumes={"out_avals": ()},
)
def _warp_map(
  ctx: Context, *args: Lowered, meshes: Sequence[Any], jaxprs: Sequence[Any]
) -> list[Any]:
  b, thread = ctx.b, Thread.of(ctx)
  if len(meshes) > 1 or not isinstance(meshes[0], mosaic_gpu.WarpMesh) or thread.warp is not None:
    raise avals.Unsupported("inside a GPU kernel, only a warpgroup can be mapped over a `WarpMesh`")
  with b.fork(WARPS, "warp") as warp:
    name = meshes[0].axis_name
    inner = thread.enter(ctx, warp=warp).replace(
      axis_indices={**ctx.axis_indices, name: b.convert(warp, dtypes.I32)},
      axis_sizes={**ctx.axis_sizes, name: WARPS},
    )
    inner.lower(jaxprs[0], *args)
  return []
