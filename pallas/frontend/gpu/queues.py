"""Marks tensor-core instructions as in flight until they are waited for, for the sanitizer.

Each takes effect when it is issued, and a plain run drops the marks. A warpgroup has a queue for
`wgmma` and one for `tcgen05`, and the instructions of a queue end in order.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Index
from smalti.pallas.frontend.gpu import barriers
from smalti.pallas.frontend.gpu.threads import Thread
from smalti.pallas.frontend.lowering import Context


def _queue(ctx: Context, unit: str) -> ir.Value:
  launch = Thread.of(ctx).launch
  return launch.once(("queue", unit), lambda: launch.per_warpgroup.alloc((), dtypes.I64))


@contextlib.contextmanager
def issued(ctx: Context, unit: str, arrives_at: Sequence[ir.Value] = ()) -> Iterator[None]:
  """The accesses made inside are one instruction, which arrives at some barriers when it ends."""
  b, queue = ctx.b, _queue(ctx, unit)
  amount = b.index(barriers.arrival(Thread.of(ctx)))
  with b.inside(ir.Region()) as accesses:
    yield
  b.op(ops.Async(amount, accesses, written=arrives_at, queue=queue))


def drain(ctx: Context, unit: str, in_flight: Index) -> None:
  ctx.b.op(ops.Drain(_queue(ctx, unit), ctx.b.index(in_flight)))


def follow(ctx: Context, unit: str, accumulator: Hashable) -> None:
  """The instruction just issued needs the result of the last one into the same accumulator.

  So of each accumulator's chain, only the newest counts as in flight.
  """
  b, thread = ctx.b, Thread.of(ctx)
  issues, last = (
    thread.launch.once(("issues", key), lambda: barriers.private(thread, ()))
    for key in (unit, accumulator)
  )
  number = b.add(b.load(issues), 1)
  drain(ctx, unit, b.sub(number, b.load(last)))
  b.store(issues, number)
  b.store(last, number)
