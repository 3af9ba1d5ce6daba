"""Replaces each block with a view of its array, or with a staged copy where a kernel could tell.

A block is staged when it overhangs its array, when it is an input that the kernel or an aliased
output overwrites, when it is an output whose array the kernel also accesses directly, and when it
is reshaped in a way that the array's strides do not allow.
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import dtypes, ops, rewrite
from smalti.mosaic.ir.builder import Builder, Index


def run(kernel: ir.Kernel) -> None:
  def visit(b: Builder, op: ir.Op) -> None:
    if isinstance(op, ops.Grid):
      _place(b, op)

  rewrite.rewrite(kernel.body, visit)


def _place(outside: Builder, grid: ops.Grid) -> None:
  step = grid.step
  blocks = [op for op in step.ops if isinstance(op, ops.Block)]
  walk = list(step.walk())
  written, read = memory.written_roots(walk), memory.read_roots(walk)
  regroups = [op for op in walk if isinstance(op, ops.Regroup)]
  copied = {
    op for op in blocks if _is_overwritten(op, grid, written, read) or _needs_density(op, regroups)
  }
  used = set(step.uses())
  ordered = [i for i, free in zip(step.args, grid.independent) if not free]
  epilogue = Builder(ir.Region())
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
    moved = _has_moved(outside, b, starts, b.all([b.apply("eq", i, 0) for i in ordered]))
    in_buffer, in_array, sizes = _overlap(b, op, buffer)
    with b.when(b.all([staged, moved])):
      with b.when(b.apply("not", whole)):
        b.store(buffer, b.const(op.fill, buffer.dtype, buffer.shape))
      b.copy(in_buffer, in_array, sizes)
    staged_ops[:] = b.region.ops
    if op.output:
      with epilogue.when(staged):
        epilogue.copy(in_array, in_buffer, sizes)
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
  if block.output:  # An aliased input may give the kernel the array itself.
    return array in written or array in read
  if block.result in written or array in written:
    return True
  aliases = [
    op for op in step.ops if isinstance(op, ops.Block) and op.output and op.source is array
  ]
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


def _has_moved(
  outside: Builder, b: Builder, starts: Sequence[ir.Value], first_step: ir.Value
) -> ir.Value:
  """Whether the block is elsewhere than in this task's last step."""
  if first_step.known == 1:
    return first_step
  moved = first_step
  for start in starts:
    if start.known is None:
      last = outside.alloc((), dtypes.I64)
      moved = b.apply("or", moved, b.apply("ne", b.load(last), start))
      b.store(last, start)
  return moved


def _overlap(
  b: Builder, block: ops.Block, buffer: ir.Value
) -> tuple[ir.Value, ir.Value, Sequence[Index]]:
  """The part that a block and its array share: where it starts in each, and its sizes."""
  array, starts = block.source, block.starts
  firsts = [b.apply("max", start, 0) for start in starts]
  offsets, sizes = [], []
  for n, (dim, _) in zip(buffer.shape, block.axes):
    assert dim is not None
    offsets.append(b.sub(firsts[dim], starts[dim]))
    end = b.apply("min", b.add(starts[dim], n), array.shape[dim])
    sizes.append(b.sub(end, firsts[dim]) if array.size else b.index(0))
  in_array = b.slice(array, firsts, buffer.shape, block.axes)
  return b.slice(buffer, offsets, buffer.shape), in_array, sizes
