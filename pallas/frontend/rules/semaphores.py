"""Rules that signal, wait on and read semaphores, and that say where a kernel runs."""

from collections.abc import Hashable
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.pallas.compat import operands
from smalti.pallas.frontend import arguments, avals, peers, refs, semaphores
from smalti.pallas.frontend.lowering import Context, Lowered, rule
from smalti.pallas.frontend.refs import transforms


@rule("semaphore_signal", ignores="memory_scope _unsafe_no_write_effect")
def _signal(ctx: Context, *leaves: Lowered, args_tree: Any, device_id_type: Any) -> list[Any]:
  signal = operands.SemaphoreSignal.of(args_tree, leaves)
  arguments.require_scalars(ctx.b, inc=signal.amount)
  there = peers.address(ctx, signal.device_id, device_id_type, signal.core_index)
  for semaphore in transforms.alternatives(ctx, signal.semaphore, signal.transforms):
    semaphores.signal(ctx.b, there(semaphores.cell(semaphore)), signal.amount)
  return []


@rule("semaphore_wait", ignores="memory_scope _unsafe_no_write_effect")
def _wait(
  ctx: Context, *leaves: Lowered, args_tree: Any, decrement: bool | None = None
) -> list[Any]:
  wait = operands.SemaphoreWait.of(args_tree, leaves, decrement)
  arguments.require_scalars(ctx.b, value=wait.amount)
  for semaphore in transforms.alternatives(ctx, wait.semaphore, wait.transforms):
    peers.wait(ctx, semaphore, wait.amount, taken_by(ctx, wait))
  return []


def taken_by(ctx: Context, wait: operands.SemaphoreWait) -> ir.Value | int:
  """What a wait subtracts from its semaphore."""
  if isinstance(wait.decrement, ir.Value):
    return ctx.b.select(wait.decrement, wait.amount, 0)
  return wait.amount if wait.decrement else 0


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
