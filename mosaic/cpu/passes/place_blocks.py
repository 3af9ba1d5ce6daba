"""Replaces each block with a view of its array, or with a staged copy where a kernel could tell.

A block is staged when it overhangs its array, when it is an input that the kernel or an aliased
output overwrites, when it is an output whose array the kernel also accesses directly, and when it
is reshaped in a way that the array's strides do not allow.

    grid(%i):                             %buffer = alloc()
      %x = block(%a, 8 * %i)              grid(%i):
      load(%x)                              if %overhangs:
                                              store(%buffer, nan)
                                              copy(%buffer[...], %a[...])
                                            load(choose(%overhangs, %buffer, view(%a, 8 * %i)))
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import blocks, bounds, memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import dtypes, ops, rewrite
from smalti.mosaic.ir.builder import Builder


def run(kernel: ir.Kernel) -> None:
  def visit(b: Builder, op: ir.Op) -> None:
    if isinstance(op, ops.Grid):
      _place(b, op)

  rewrite.rewrite(kernel.body, visit)


def _place(outside: Builder, grid: ops.Grid) -> None:
  step, epilogue = grid.step, Builder(ir.Region())
  walk = list(step.walk())
  written, read = memory.written_roots(walk), memory.read_roots(walk)
  regroups = [op for op in walk if isinstance(op, ops.Regroup)]
  overwritten = {op for op in blocks.of(grid) if _is_overwritten(op, grid, written, read)}
  copied = overwritten | {op for op in blocks.of(grid) if _needs_density(op, regroups)}
  shared = {op.source for op in blocks.of(grid) if op.output}
  last_steps = {
    op: _ends_a_visit(epilogue, grid, op) for op in blocks.of(grid) if not op.is_fetched
  }
  twins = _kept_padding(outside, grid, written, read)
  used = set(step.uses())
  remote = any(isinstance(op, ops.RemoteRef) for op in walk)
  staged_ops: list[ir.Op] = []  # The step's operations up to the last fetch.

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if not isinstance(op, ops.Block):
      return None
    array, starts = op.source, op.starts
    window = b.slice(array, starts, op.result.shape, op.axes)
    whole = bounds.is_whole(b, op)
    staged = b.const(1, dtypes.BOOL) if op in copied else b.apply("not", whole)
    if staged.known == 0 or op.result not in used:
      return [window]
    outside.loc = epilogue.loc = op.loc
    buffer = outside.alloc(window.shape, window.dtype, op.name, op.space)
    where, twin = IndexMap.of_window(op), twins.get(array)
    may_differ = not op.output and (op in overwritten or array in shared)
    refetched = op.contents is ops.Contents.REFETCHED and may_differ
    with b.when(staged if refetched else b.all([staged, blocks.has_moved(outside, b, grid, op)])):
      with b.when(b.apply("not", whole)):
        if twin is None:
          b.store(buffer, b.const(op.fill, buffer.dtype, buffer.shape))
        else:
          b.copy(buffer, _in_twin(b, twin, op), buffer.shape)
      bounds.copy_overlap(b, buffer, array, where)
    staged_ops[:] = b.region.ops
    if op.output:
      with epilogue.when(epilogue.all([staged, *filter(None, [last_steps.get(op)])])):
        bounds.copy_overlap(epilogue, buffer, array, where, outward=True)
        if twin is not None:
          epilogue.copy(_in_twin(epilogue, twin, op), buffer, buffer.shape)
    return [buffer if staged.known else b.value(ops.Choose(staged, buffer, window), buffer.type)]

  rewrite.rewrite(step, visit)
  step.ops += epilogue.region.ops
  if remote and staged_ops:
    # Devices start together: none may write to another that has yet to fetch its first blocks.
    b = Builder(ir.Region(), grid.loc)
    with b.when(b.all([b.apply("eq", i, 0) for i in step.args])):
      b.op(ops.DeviceBarrier())
    step.ops[len(staged_ops) : len(staged_ops)] = b.region.ops


def _is_overwritten(
  block: ops.Block, grid: ops.Grid, written: set[ir.Value], read: set[ir.Value]
) -> bool:
  """Whether `block` would show, or leave behind, writes if used in place."""
  step = grid.step
  array = block.source
  if block.contents is ops.Contents.IN_PLACE:
    return False
  if block.output:  # An aliased input may give the kernel the array itself.
    return array in written or array in read
  if block.result in written or array in written:
    return True
  aliases = [op for op in blocks.of(grid) if op.output and op.source is array]
  if not aliases:
    return False
  # An update in place is safe if no window comes up twice and each is read before it is written.
  (output,) = aliases
  if any(
    isinstance(op, ops.Peer) and output.result in memory.roots(op.result) for op in step.walk()
  ):
    return True
  if not all(grid.independent) or IndexMap.of(output) != IndexMap.of(block):
    return True
  clobbered = False
  for op in step.ops:
    clobbered = clobbered or output.result in memory.written_roots(op.walk())
    if clobbered and block.result in memory.read_roots(op.walk()):
      return True
  return False


def _needs_density(block: ops.Block, regroups: Sequence[ir.Op]) -> bool:
  array = memory.strides(block.source)
  in_place = memory.strides_along(block.axes, array)
  overhangs = bounds.may_overhang(block)
  return any(
    block.result in memory.roots(op.result)
    and (overhangs or None in memory.strides(op.result, {block.result: in_place}))
    for op in regroups
  )


def _ends_a_visit(b: Builder, grid: ops.Grid, block: ops.Block) -> ir.Value:
  """False at steps after which `block` is sure to stay where it is."""
  inner = blocks.first_inner_axis(grid, block)
  axes = zip(grid.step.args[inner:], grid.sizes[inner:], grid.independent[inner:])
  return b.all([b.apply("eq", b.add(i, 1), size) for i, size, free in axes if not free])


def _kept_padding(
  outside: Builder, grid: ops.Grid, written: set[ir.Value], read: set[ir.Value]
) -> dict[ir.Value, ir.Value]:
  """A padded twin for each array whose padding a later step may read back through a new copy."""
  twins = {}
  ordered = {axis for axis, free in enumerate(grid.independent) if not free}
  for op in blocks.of(grid):
    if op.contents is ops.Contents.REFETCHED and op.output and op.result in written and ordered:
      readers = [x for x in blocks.of(grid) if x.source is op.source and x.result in read]
      stays = readers == [op] and ordered.issubset(blocks.still_axes(grid, op))
      if readers and not stays and bounds.may_overhang(op):
        where = IndexMap.of_window(op)
        sizes = enumerate(zip(op.source.shape, op.padding))
        shape = [n + sum(padding) + where.reach(dim)[1] for dim, (n, padding) in sizes]
        twins[op.source] = outside.spill(outside.const(op.fill, op.source.dtype, shape))
  return twins


def _in_twin(b: Builder, twin: ir.Value, block: ops.Block) -> ir.Value:
  starts = [b.add(start, before) for start, (before, _) in zip(block.starts, block.padding)]
  return b.slice(twin, starts, block.result.shape, block.axes)
