"""Runs a kernel on each core of a TensorCoreMesh, and gives each its barrier semaphore."""

import contextlib
import zlib
from collections.abc import Hashable

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import abstract_values
from smalti.pallas.frontend import avals, launchers, peers, refs, semaphores
from smalti.pallas.frontend.lowering import Context, rule
from smalti.pallas.frontend.scratch import allocate


@launchers.launcher("TensorCoreMesh")
def _launch(call: launchers.Call) -> None:
  b, ((name, count),) = call.ctx.b, call.mesh.shape.items()
  with b.fork(count) if count > 1 else contextlib.nullcontext(b.index(0)) as member:
    index = b.convert(member, dtypes.I32)
    ctx = call.ctx.replace(
      program_ids=[index],
      num_programs=[b.const(count, dtypes.I32)],
      axis_indices={name: index},
      axis_sizes={name: count},
      state={peers.Core: peers.Core(name, member, count, b.region)},
    )
    ctx.lower(call.jaxpr, *call.operands, *(allocate(b, *s) for s in call.scratch))
  if count > 1:
    _reject_results_of_each_core(call)


def _reject_results_of_each_core(call: launchers.Call) -> None:
  written = memory.written_roots(call.ctx.b.region.walk())
  for operand, var in zip(call.operands, call.jaxpr.invars):
    own = abstract_values.is_in_memory_of_each_core(var.aval)
    if own and isinstance(operand, refs.Strided) and operand.value in written:
      definition = memory.buffer(operand.value)
      if definition.space is not ir.Space.SEMAPHORE:
        raise avals.Unsupported(
          f"`{definition.name}` is in the memory of each of several cores and outlives the "
          "kernel, but a CPU device has one array for it"
        )


@rule("get_barrier_semaphore")
def _barrier(ctx: Context, *, tag: Hashable = None) -> refs.Ref:
  """What it holds passes to the next kernel that has the same `collective_id` or tag."""
  core, key = peers.core(ctx), getattr(ctx.interface.compiler_params, "collective_id", None)
  if key is None:
    key = -1 - zlib.crc32(repr(tag).encode())
  for op in core.home.ops:
    if isinstance(op, ops.BindBarrier):
      return refs.Strided(op.cell)
  b = Builder(ir.Region(), ctx.b.loc)
  cell = semaphores.lasting(b, (), "the barrier")
  index = core.index if core.count > 1 else 0
  b.op(ops.BindBarrier(cell, b.index(key), b.index(index)))
  core.home.ops[:0] = b.region.ops
  return refs.Strided(cell)
