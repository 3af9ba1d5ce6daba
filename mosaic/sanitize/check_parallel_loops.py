"""Checks that no step of a loop which is declared parallel touches what another step writes.

    for(0, 8) {declared_parallel=True} ^(%i):  store(%o[4 * %i : 4 * %i + 8], %x)
becomes
    probe loop(0)
    for(0, 8) ^(%i):  store(%o[4 * %i : 4 * %i + 8], %x);  probe loop_access(0, %i, %o)
"""

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.mosaic.sanitize import accesses, buffers, probes


def run(kernel: ir.Kernel) -> None:
  loops = [op for op in kernel.body.walk() if isinstance(op, ops.For) and op.declared_parallel]
  if not loops or probes.checks_of(kernel).races is None:
    return
  numbers: dict[ir.Op, int] = {loop: number for number, loop in enumerate(loops)}
  watched: dict[ir.Op, set[ir.Value]] = {loop: _outlasting_writes(loop) for loop in loops}
  masks = accesses.load_masks(kernel.body)

  def before(b: Builder, op: ir.Op, _: probes.Enclosing) -> None:
    if watched.get(op):
      probes.probe(b, "loop", [numbers[op]])

  def report(b: Builder, access: accesses.Access, loop: ops.For, where: probes.Enclosing) -> None:
    def send(footprint: list[Index]) -> None:
      what, members = accesses.describe(access, where)
      arguments = [numbers[loop], loop.counter, *probes.identity(b, access.ref), *footprint]
      message = f"{what} in step {{}} of a `parallel_loop`"
      probes.probe(b, "loop_access", arguments, message, [*members, loop.counter])

    accesses.report(b, access, send)

  def after(b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    for loop in (outer for outer in enclosing if isinstance(outer, ops.For) and outer in watched):
      for access in accesses.of(op, masks.get(op)):
        if buffers.root_of(access.ref) in watched[loop]:
          report(b, access, loop, enclosing)

  probes.instrument(kernel.body, before, after)


def _outlasting_writes(loop: ops.For) -> set[ir.Value]:
  """The kernel's own buffers that a step may write, and that are still there for the next."""
  walk = list(loop.body.walk())
  written = memory.written_roots(walk) - {x for op in walk for x in op.results}
  hidden = (ir.Space.STATE, *buffers.INTERNAL_SPACES)
  return {root for root in written if memory.buffer(root).space not in hidden}
