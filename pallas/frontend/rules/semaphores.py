"""Rules that signal, wait on and read semaphores, and that say where a kernel runs."""

from collections.abc import Hashable
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.pallas.frontend import arguments, avals, peers, refs, semaphores
from smalti.pallas.frontend.lowering import Context, Lowered, rule
from smalti.pallas.frontend.refs import transforms


@rule("semaphore_signal", ignores="memory_scope")
def _signal(ctx: Context, *leaves: Lowered, args_tree: Any, device_id_type: Any) -> list[Any]:
  ref, applied, amount, device_id, core_index = args_tree.unflatten(leaves)
  arguments.require_scalars(ctx.b, inc=amount)
  there = peers.address(ctx, device_id, device_id_type, core_index)
  for semaphore in transforms.alternatives(ctx, ref, applied):
    semaphores.signal(ctx.b, there(semaphores.cell(semaphore)), amount)
  return []


@rule("semaphore_wait", ignores="memory_scope")
def _wait(ctx: Context, *leaves: Lowered, args_tree: Any) -> list[Any]:
  ref, applied, amount, decrements = args_tree.unflatten(leaves)
  arguments.require_scalars(ctx.b, value=amount)
  for semaphore in transforms.alternatives(ctx, ref, applied):
    peers.wait(ctx, semaphore, amount, ctx.b.select(decrements, amount, 0))
  return []


@rule("semaphore_read")
def _read(ctx: Context, *leaves: Lowered, args_tree: Any) -> ir.Value:
  semaphore = transforms.resolve(ctx, *args_tree.unflatten(leaves))
  return ctx.b.convert(semaphores.read(ctx.b, semaphores.cell(semaphore)), dtypes.I32)


@rule("get_global")
def _get_global(ctx: Context, *, what: avals.Aval) -> refs.Ref:
  type, name = avals.tile_type(what), f"the global of line {ctx.b.loc.line}"
  return refs.Strided(peers.allocate_for_call(ctx, type, name, avals.memory_space(what)))


@rule("axis_index")
def _axis_index(ctx: Context, *, axis_name: Hashable) -> ir.Value:
  return peers.axis_index(ctx, axis_name)
