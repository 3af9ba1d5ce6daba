"""Checks how grid steps share arrays: revisited output blocks, and races along parallel axes."""

import functools

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir.builder import Builder, Index
from smalti.mosaic.passes import schedule_grid
from smalti.mosaic.sanitize import accesses, buffers, checks, probes


def run(kernel: ir.Kernel) -> None:
  wanted = checks.of(kernel)
  for grid in [op for op in kernel.body.walk() if op.name == "grid"]:
    if wanted.parallel_steps:
      _watch_parallel_steps(grid, parallel_axes(grid, wanted))
    if wanted.revisits or wanted.thorough:
      _note_visits(grid, wanted.revisits)


def parallel_axes(grid: ir.Op, wanted: checks.Checks) -> list[int]:
  """The axes whose steps a chip may run at once, and that are not proved independent."""
  axes = [axis for axis, size in enumerate(grid.operands) if size.known != 1]
  if grid.attrs.get("unordered"):
    return axes
  claims = grid.attrs.get("declared") or [None] * len(grid.operands)
  claimed = [a for a in axes if wanted.every_axis_parallel or "parallel" in (claims[a] or "")]
  return [axis for axis in claimed if not grid["independent"][axis]]


def _note_visits(grid: ir.Op, forbid_revisits: bool) -> None:
  """The notes also say which step should have written an element that none did."""
  (step,) = grid.regions

  def after(b: Builder, op: ir.Op, _: probes.Enclosing) -> None:
    is_output = op.name == "block" and op["output"]
    if is_output and buffers.attribute(op.operands[0], "role") == "output":  # And is not aliased.
      where = IndexMap.of(op)
      assert where is not None
      number = b.ravel(step.args, grid.operands)
      arguments: list[Index] = [op.operands[0], number, not forbid_revisits, *probes.box(b, where)]
      probes.probe(b, "visit", arguments, f"the block of {buffers.name_of(op.result)}")

  probes.instrument(step, None, after)


def _watch_parallel_steps(grid: ir.Op, axes: list[int]) -> None:
  (step,) = grid.regions
  walk = list(step.walk())
  # Steps that take a lock or a ticket order themselves, in ways that are not followed here.
  if not axes or any(op.attrs.get("atomic") and op.results and not op.result.rank for op in walk):
    return
  watched = {
    root
    for root in memory.written_roots(walk)
    if memory.definition(root).attrs.get("output")
    or (root.made_by("operand") and not schedule_grid.touches_apart(grid, root))
  }
  masks = accesses.load_masks(step)

  def send(
    b: Builder, access: accesses.Access, enclosing: probes.Enclosing, footprint: list[Index]
  ) -> None:
    key = b.ravel([step.args[a] for a in axes], [grid.operands[a] for a in axes])
    buffer = probes.identity(b, access.ref)
    if block := buffers.root_of(access.ref).made_by("block"):
      # Blocks are told apart by their place in the array, since several may share one buffer.
      buffer[0] = b.slice(block.operands[0], block.operands[1:], (), ())
    probes.probe(
      b, "step_access", [key, *buffer, *footprint], *accesses.describe(access, enclosing)
    )

  def after(b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    for access in accesses.of(op, masks.get(op)):
      if buffers.root_of(access.ref) in watched and not buffers.is_remote(access.ref):
        accesses.report(b, op, access, functools.partial(send, b, access, enclosing))

  probes.instrument(step, None, after)
