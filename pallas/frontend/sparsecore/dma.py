"""Rules for what SparseCore adds to a TPU's copies: lists of rows, and copies with no semaphore."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import indexing, sparsecore
from smalti.pallas.compat.operands import DmaStart
from smalti.pallas.frontend import avals, copies, peers, refs, semaphores
from smalti.pallas.frontend.lowering import Context, Lowered, rule
from smalti.pallas.frontend.refs import transforms
from smalti.pallas.frontend.rules import atomics
from smalti.pallas.frontend.sparsecore.members import DIALECT, Member
from smalti.pallas.frontend.tpu import dma

_COUNT = ir.Tile((), dtypes.I64)
_AWAITED = "the bytes awaited"


@dataclasses.dataclass(frozen=True)
class _Rows:
  """The rows of `table` that `offsets` lists, less those that it lists as `ignored`."""

  table: refs.Ref
  offsets: refs.Ref
  ignored: int | None


def _is_list(index: Any) -> bool:
  if isinstance(index, sparsecore.Indices):
    return True
  return transforms.is_ref(index) or (isinstance(index, ir.Value) and index.rank == 1)


def _is_indirect(ref: Any) -> bool:
  _, applied = indexing.unwrapped(ref)
  if not applied or not isinstance(applied[-1], indexing.NDIndexer) or not applied[-1].indices:
    return False
  first, *rest = applied[-1].indices
  return _is_list(first) and not any(map(_is_list, rest))


def _rows(ctx: Context, ref: Any) -> _Rows:
  base, (*earlier, indexer) = indexing.unwrapped(ref)
  (first, *rest), ignored = indexer.indices, None
  if isinstance(first, sparsecore.Indices):
    first, ignored = first.values, first.ignored_value
  if isinstance(first, ir.Value):
    first = refs.Strided(ctx.b.spill(first))
  offsets, table = transforms.resolve(ctx, first), transforms.resolve(ctx, base, earlier)
  if len(offsets.shape) != 1 or not offsets.dtype.is_integer:
    raise avals.Unsupported("the indices of a copy must be integers, in one dimension")
  columns = [transforms.lower_index(ctx, index) for index in rest]
  return _Rows(table.index(ctx.b, [refs.Span(0, table.sizes[0]), *columns]), offsets, ignored)


def _copy_rows(b: Builder, rows: _Rows, local: refs.Ref, *, gathers: bool, add: bool) -> None:
  """In the order of the list, so of several rows with one index the last stays."""
  count = rows.offsets.sizes[0]
  if not local.shape or (isinstance(count, int) and count != local.shape[0]):
    raise ValueError(f"The copy at {b.loc} has {count} indices for a ref of shape {local.shape}.")
  if not (isinstance(count, int) and isinstance(local.sizes[0], int)):
    message = "out of bounds copy: it has {} indices for {} rows"
    same = b.apply("eq", b.index(count), b.index(local.sizes[0]))
    b.check(same, message, [count, local.sizes[0]])
  with b.loop(count) as i:
    with copies.failing_reads(b):
      offset = rows.offsets.index(b, [i]).load(b)
    is_listed = b.const(1, dtypes.BOOL)
    if rows.ignored is not None:
      is_listed = b.apply("ne", offset, rows.ignored)
    with b.when(is_listed), atomics.marked(b) if add else contextlib.nullcontext():
      far, near = rows.table.index(b, [offset]), local.index(b, [i])
      copies.copy(b, *((near, far) if gathers else (far, near)), add=add)


@contextlib.contextmanager
def _fenced(ctx: Context, amount: ir.Value, read: ir.Value | None) -> Iterator[None]:
  """As `semaphores.in_flight`, for a copy that a wait with no semaphore waits for."""
  b = ctx.b
  issued, written = _stream(ctx, "written")
  b.store(issued, b.add(b.load(issued), amount))
  if read is None:
    issued, read = _stream(ctx, "read")
    b.store(issued, b.add(b.load(issued), amount))
    if ctx.semantics.sanitize:
      ends = _member(ctx).findings.unsignalled
      ends.append(peers.register(ctx, _COUNT, f"the end of copy {len(ends)}"))
      b.store(ends[-1], b.load(issued))
  with semaphores.in_flight(b, amount, written=written, read=read):
    yield


def _stream(ctx: Context, event: str) -> tuple[ir.Value, ir.Value]:
  """The bytes of this member's copies with no semaphore: those issued, and a cell of those done."""
  issued = peers.register(ctx, _COUNT, f"the bytes to be {event}")
  return issued, peers.register(ctx, _COUNT, f"the bytes {event}", ir.Space.BARRIER)


def _member(ctx: Context) -> Member:
  return ctx.state[peers.Core]


def check_all_awaited(ctx: Context) -> None:
  """At a member's end. A copy that has a semaphore leaves a count there if nothing waits for it."""
  b = Builder(ctx.b.region)
  for end in _member(ctx).findings.unsignalled:
    b.loc = memory.definition(end).loc
    awaited = b.apply("le", b.load(end), b.load(peers.register(ctx, _COUNT, _AWAITED)))
    b.check(awaited, "a copy is still in flight at the end", hint="Wait for it first.")


@rule("dma_start", dialect=DIALECT, ignores="priority _unsafe_no_write_effect")
def _start(ctx: Context, *leaves: Lowered, tree: Any, device_id_type: Any, add: bool) -> list[Any]:
  b, start = ctx.b, DmaStart.of(tree, leaves)
  gathers, scatters = _is_indirect(start.source), _is_indirect(start.destination)
  if gathers or scatters:
    if (gathers and scatters) or start.device_id is not None:
      raise avals.Unsupported("a gather or scatter has indices on one side, and stays on its core")
    if start.destination_semaphore is None or start.source_semaphore is not None:
      raise avals.Unsupported("a gather or scatter takes `sem`, and no `src_sem`")
    far, near = (start.source, start.destination)[:: 1 if gathers else -1]
    rows = _rows(ctx, far)
    for local, semaphore in dma.cases(ctx, near, start.destination_semaphore):
      amount = copies.byte_count(b, local)
      with (
        dma.unless_empty(b, amount),
        semaphores.in_flight(b, amount, written=semaphores.cell(semaphore)),
      ):
        _copy_rows(b, rows, local, gathers=gathers, add=add)
  elif start.destination_semaphore is None:
    there = peers.address(ctx, None, device_id_type)
    operands = start.source, start.destination, start.source_semaphore
    for src, dst, departure in dma.cases(ctx, *operands):
      amount = copies.byte_count(b, dst)
      dst, read = dst.rebased(there), departure and semaphores.cell(departure)
      with dma.unless_empty(b, amount, copies.byte_count(b, src)), _fenced(ctx, amount, read):
        copies.copy(b, dst, src, add=add)
  else:
    ctx.lower_commonly(*leaves)
  return []


@rule("dma_wait", dialect=DIALECT, ignores="device_id_type _unsafe_no_write_effect")
def _wait(ctx: Context, *leaves: Lowered, tree: Any, is_wait_send: bool) -> list[Any]:
  b, copy = ctx.b, DmaStart.of(tree, leaves)  # For the sending side, JAX has swapped the two ends.
  local = [ref for ref in (copy.source, copy.destination) if not _is_indirect(ref)]
  if len(local) == 1:  # Its one semaphore counts the bytes of the side that has no indices.
    semaphore = copy.source_semaphore if is_wait_send else copy.destination_semaphore
    if semaphore is None:
      raise avals.Unsupported("a gather or scatter takes `sem`")
    dma.wait_for_bytes(ctx, local[0], semaphore, is_wait_send)
  elif copy.destination_semaphore is None:
    issued, done = _stream(ctx, "read" if is_wait_send else "written")
    b.op(ops.SemaphoreWait(done, b.load(issued), b.index(0)))
    if ctx.semantics.sanitize:
      b.store(peers.register(ctx, _COUNT, _AWAITED), b.load(_stream(ctx, "read")[0]))
  else:
    ctx.lower_commonly(*leaves)
  return []
