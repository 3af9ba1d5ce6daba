"""Checks how grid steps share arrays: revisited output blocks, and races along parallel axes.

An axis that is claimed to be parallel, and is not proved so, has its accesses to outputs recorded.

    grid(4) {declared=('parallel',)} ^(%i):  %o = block(%out, 0);  store(%o, %x)
becomes
    grid(4) ^(%i):  %o = block(%out, 0);  probe visit(%out, %i)
                    store(%o, %x);  probe step_access(%i, %o)
"""

import functools

from smalti.mosaic import ir
from smalti.mosaic.analysis import independence, memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.mosaic.ir.checks import Checks
from smalti.mosaic.sanitize import accesses, buffers, probes


def run(kernel: ir.Kernel) -> None:
  wanted = probes.checks_of(kernel)
  for grid in [op for op in kernel.body.walk() if isinstance(op, ops.Grid)]:
    if wanted.parallel_steps:
      _watch_parallel_steps(grid, parallel_axes(grid, wanted))
    if wanted.revisits or wanted.thorough:
      _log_visits(grid, wanted.revisits)


def parallel_axes(grid: ops.Grid, wanted: Checks) -> list[int]:
  """The axes whose steps a chip may run at once, and that are not proved independent."""
  axes = [axis for axis, size in enumerate(grid.sizes) if size.known != 1]
  if grid.unordered:
    return axes
  claims = grid.declared or [None] * len(grid.sizes)
  claimed = [a for a in axes if wanted.every_axis_parallel or "parallel" in (claims[a] or "")]
  return [axis for axis in claimed if not grid.independent[axis]]


def _log_visits(grid: ops.Grid, forbid_revisits: bool) -> None:
  """The log also say which step should have written an element that none did."""
  step = grid.step

  def after(b: Builder, op: ir.Op, _: probes.Enclosing) -> None:
    if isinstance(op, ops.Block) and op.output and buffers.is_output(op.source):
      where = IndexMap.of_window(op)
      number = b.ravel(step.args, grid.sizes)
      arguments: list[Index] = [
        *probes.identity(b, op.source),
        number,
        not forbid_revisits,
        *probes.box(b, where),
      ]
      probes.probe(b, "visit", arguments, f"the block of {buffers.name_of(op.result)}")

  probes.instrument(step, None, after)


def _is_block_of_a_result(root: ir.Value) -> bool:
  """A shadow has blocks too, which are no part of the kernel as written."""
  block = root.made_by(ops.Block)
  return block is not None and block.output and block.source.made_by(ops.Operand) is not None


def _watch_parallel_steps(grid: ops.Grid, axes: list[int]) -> None:
  step = grid.step
  walk = list(step.walk())
  # Steps that take a lock or a ticket order themselves, in ways that are not followed here.
  if not axes or any(
    isinstance(op, ops.Reading) and op.atomic and not op.result.rank for op in walk
  ):
    return
  watched = {
    root
    for root in memory.written_roots(walk)
    if _is_block_of_a_result(root)
    or (root.made_by(ops.Operand) and not independence.touches_apart(grid, root))
  }
  masks = accesses.load_masks(step)

  def send(
    b: Builder, access: accesses.Access, enclosing: probes.Enclosing, footprint: list[Index]
  ) -> None:
    key = b.ravel([step.args[a] for a in axes], [grid.sizes[a] for a in axes])
    buffer = probes.identity(b, access.ref)
    if block := buffers.root_of(access.ref).made_by(ops.Block):
      # Blocks are told apart by their place in the array, since several may share one buffer.
      buffer[0] = b.slice(block.source, block.starts, (), ())
    probes.probe(
      b, "step_access", [key, *buffer, *footprint], *accesses.describe(access, enclosing)
    )

  def after(b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    for access in accesses.of(op, masks.get(op)):
      if buffers.root_of(access.ref) in watched and not buffers.is_remote(access.ref):
        accesses.report(b, access, functools.partial(send, b, access, enclosing))

  probes.instrument(step, None, after)
