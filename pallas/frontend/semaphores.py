"""Semaphores in tile IR. Each is a scalar i64 ref, a cell, that only the runtime changes."""

import contextlib
from collections.abc import Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.pallas.frontend import avals, refs


def lasting(b: Builder, shape: ir.Shape, name: str) -> ir.Value:
  """Cells whose counts outlive the call."""
  alloc = ops.Alloc(name=name, space=ir.Space.SEMAPHORE, outlives_call=True)
  return b.value(alloc, ir.Ref(shape, dtypes.I64))


def cell(semaphore: refs.Ref) -> ir.Value:
  if not isinstance(semaphore, refs.Strided) or semaphore.shape:
    raise avals.Unsupported("an array of semaphores must be indexed with scalars, down to one")
  return semaphore.value


def describe(b: Builder, cell: ir.Value) -> tuple[str, list[ir.Value]]:
  """The cell as its author would write it: a part of a message, and the values that fill it in."""
  (root,) = memory.roots(cell)
  name = ops.escape(memory.buffer(root).name)
  base, where = memory.locate(cell)
  if base is not root or not root.rank:
    return f"semaphore `{name}`", []
  return f"semaphore `{name}[{', '.join(['{}'] * root.rank)}]`", [s.emit(b) for s in where.starts]


def signal(b: Builder, cell: ir.Value, amount: Index) -> None:
  b.op(ops.SemaphoreSignal(cell, b.index(amount)))


def wait(
  b: Builder,
  cell: ir.Value,
  at_least: Index,
  decrement: Index,
  message: str,
  values: Sequence[Index] = (),
) -> None:
  """If the wait cannot end, the deadlock error has `message`, which says who waits on what."""
  shown = [b.index(value) for value in values]
  b.op(
    ops.SemaphoreWait(cell, b.index(at_least), b.index(decrement), message=message, values=shown)
  )


def read(b: Builder, cell: ir.Value) -> ir.Value:
  return b.value(ops.SemaphoreRead(cell), ir.Tile((), dtypes.I64))


@contextlib.contextmanager
def in_flight(
  b: Builder,
  amount: Index,
  *,
  written: ir.Value | None = None,
  read: ir.Value | None = None,
  also_written: Sequence[ir.Value] = (),
) -> Iterator[None]:
  """The accesses made inside are one asynchronous copy.

  It adds `amount` to the cell `read` once it has read its source, and to the cells `written`
  and `also_written` once it has written its destination.
  """
  with b.inside(ir.Region()) as accesses:
    yield
  b.op(ops.Async(b.index(amount), accesses, read, [*filter(None, [written]), *also_written]))
