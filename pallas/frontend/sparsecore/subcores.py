"""Rules by which the vector subcores of a core cooperate: barriers, counters and shared VMEM."""

from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import sparsecore
from smalti.pallas.frontend import lowering, peers, refs, semaphores
from smalti.pallas.frontend.lowering import Context, rule
from smalti.pallas.frontend.refs import transforms
from smalti.pallas.frontend.rules import atomics
from smalti.pallas.frontend.sparsecore import members


@rule("sc_barrier")
def _barrier(ctx: Context) -> list[Any]:
  """One cell counts a core's arrivals, and each subcore knows how many it is to wait for."""
  b, member = ctx.b, members.vector_subcore(ctx)
  if member.findings.barrier is None:
    head = Builder(member.core_home, b.loc)
    member.findings.barrier = head.alloc((), dtypes.I64, "the subcore barrier", ir.Space.BARRIER)
    head.store(member.findings.barrier, head.index(0))
  expected = peers.register(ctx, ir.Tile((), dtypes.I64), "the arrivals at the subcore barrier")
  arrivals = b.add(b.load(expected), member.subcore_axis.size)
  b.store(expected, arrivals)
  semaphores.signal(b, member.findings.barrier, 1)
  message = "a vector subcore waits for the others to arrive at a `subcore_barrier`"
  semaphores.wait(b, member.findings.barrier, arrivals, 0, message)
  return []


@rule("sc_fetch_and_add")
def _fetch_and_add(ctx: Context, ref: refs.Ref, x: ir.Value, *where: ir.Value) -> ir.Value:
  b, member, (*indices, subcore) = ctx.b, members.vector_subcore(ctx), where
  named = {member.subcore_axis.name: subcore}
  target = ref.index(b, indices).rebased(lambda own: member.reach(b, own, named, None))
  return atomics.update(b, target, "add", x)


def _own_stripe(ctx: Context, ref: refs.Ref, _: Any) -> refs.Ref:
  """The last dimension is divided among all of the chip's subcores, in the mesh or not."""
  member = members.vector_subcore(ctx)
  width = ref.shape[-1] // sparsecore.info().num_subcores
  start = ctx.b.mul(member.position[member.subcore_axis], width)
  return ref.index(ctx.b, [*(refs.Span(0, n) for n in ref.sizes[:-1]), refs.Span(start, width)])


transforms.TRANSFORMS[sparsecore.SharedMemRefSliceTransform] = _own_stripe
lowering.RESOLVERS[members.DIALECT] = transforms.resolve
