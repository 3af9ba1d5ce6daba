"""Rules for a TPU's copies. A DMA semaphore counts bytes, so one wait may cover several copies."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.pallas.compat.operands import DmaStart, DmaWait
from smalti.pallas.frontend import copies, peers, refs, semaphores
from smalti.pallas.frontend.lowering import Context, Lowered, rule
from smalti.pallas.frontend.refs import transforms
from smalti.pallas.frontend.semantics import Target


def cases(ctx: Context, *operands: Any) -> Iterator[tuple[Any, ...]]:
  """Each combination of the refs that `operands` may select, under its condition."""
  if not operands:
    yield ()
    return
  for first in [None] if operands[0] is None else transforms.alternatives(ctx, operands[0]):
    yield from ((first, *rest) for rest in cases(ctx, *operands[1:]))


def unless_empty(b: Builder, *amounts: Index) -> AbstractContextManager[None]:
  """Kernels skip a step by giving it no bytes, and may then name a semaphore that is not there."""
  return b.when(b.apply("not", b.all([b.apply("eq", amount, 0) for amount in amounts])))


@rule("dma_start", ignores="priority _unsafe_no_write_effect")
def _start(ctx: Context, *leaves: Lowered, tree: Any, device_id_type: Any, add: bool) -> list[Any]:
  b, start = ctx.b, DmaStart.of(tree, leaves)
  there = peers.address(ctx, start.device_id, device_id_type)
  operands = start.source, start.destination, start.destination_semaphore, start.source_semaphore
  # JAX's interpreter makes a remote copy a collective: every device has done all that comes before
  # it, then all read their sources, and all have written before any goes on.
  in_step = start.device_id is not None and ctx.semantics.target is Target.HLO_INTERPRETER
  for src, dst, arrival, departure in cases(ctx, *operands):
    if in_step:
      src = _snapshot(b, src) if {*_roots(src)} & {*_roots(dst)} else src
      b.op(ops.Lockstep())
    dst = dst.rebased(there)
    written = arrival and there(semaphores.cell(arrival))
    read = departure and semaphores.cell(departure)
    amount = copies.byte_count(b, dst)
    with (
      unless_empty(b, amount, copies.byte_count(b, src)),
      semaphores.in_flight(b, amount, written=written, read=read),
    ):
      copies.copy(b, dst, src, add=add)
    if in_step:
      b.op(ops.Lockstep())
  return []


def _snapshot(b: Builder, ref: refs.Ref) -> refs.Ref:
  if not all(isinstance(n, int) for n in ref.sizes):
    return ref  # The interpreter takes no such copy.
  copy = refs.Strided(b.alloc(ref.shape, ref.dtype))
  copies.copy(b, copy, ref)
  return copy


def _roots(ref: refs.Ref) -> list[ir.Value]:
  roots: list[ir.Value] = []

  def note(value: ir.Value) -> ir.Value:
    roots.extend(memory.roots(value))
    return value

  ref.rebased(note)
  return roots


@rule("dma_wait", ignores="device_id_type _unsafe_no_write_effect")
def _wait(ctx: Context, *leaves: Lowered, tree: Any, is_wait_send: bool) -> list[Any]:
  wait = DmaWait.of(tree, leaves)
  if wait.semaphore is not None:
    wait_for_bytes(ctx, wait.ref, wait.semaphore, is_wait_send)
  return []


def wait_for_bytes(ctx: Context, ref: Any, semaphore: Any, is_source: bool) -> None:
  purpose = f" for the bytes of a copy to {'leave' if is_source else 'arrive'}"
  for side, chosen in cases(ctx, ref, semaphore):
    amount = copies.byte_count(ctx.b, side)
    with unless_empty(ctx.b, amount):
      peers.wait(ctx, chosen, amount, amount, purpose)


@rule("has_memory_space")
def _has_memory_space(ctx: Context, ref: refs.Ref, *, memory_space: Any) -> ir.Value:
  """An array that nothing constrains is in HBM."""
  space = ctx.interface.outer_space(_roots(ref)[0])
  actual = "hbm" if space in ("any", "default", "device") else space
  return ctx.b.const(actual == memory_space.name.lower(), dtypes.BOOL)
