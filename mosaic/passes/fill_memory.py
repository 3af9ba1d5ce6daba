"""Stores the kernel's `fill` in scratch and output blocks that may be read or left unwritten.

    %t = alloc()                            %t = alloc()
    grid(%i, %k):                           store(%t, nan)
      %o = block(%out, %i) {undefined}      grid(%i, %k):
      store(%o, load(%o) + load(%t))          %o = block(%out, %i) {undefined}
                                              if %k == 0: store(%o, nan)
                                              store(%o, load(%o) + load(%t))

It runs once the grid is scheduled, so a fill orders no steps. Nor does it make results depend on
the threads: scratch that a step may read unwritten has already put the whole grid on one.

The arrays of the results are filled by the caller, since every thread runs all of the kernel.
"""

from smalti.mosaic import ir
from smalti.mosaic.analysis import blocks, initialization, memory, peers
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder

_NEVER_UNDEFINED = (ir.Space.TEMP, ir.Space.SEMAPHORE, ir.Space.BARRIER)


def run(kernel: ir.Kernel) -> None:
  reached = peers.reached(kernel)
  allocs = (op for op in kernel.body.walk() if isinstance(op, ops.Alloc))
  fills = {
    op.result: (op.fill or kernel.fill).of(op.result.dtype)
    for op in allocs
    if op.space not in _NEVER_UNDEFINED
  }
  stale = initialization.read_before_written(kernel.body, fills.keys() - reached)
  if any(isinstance(op, ops.Fork) for op in kernel.body.walk()):
    # The member that discards a buffer may be on another branch than the one that reads it.
    stale |= {op.ref for op in stale if isinstance(op, ops.Discard)}
  filled: dict[ir.Value, ir.Value] = {}  # For each buffer that peers reach, a flag beside it.

  def fill_once(b: Builder, ref: ir.Value, root: ir.Value) -> None:
    """A peer may write to a buffer before its owner has got as far as making it."""
    flag = peers.beside(b, ref, filled[root])
    with b.when(b.apply("eq", b.load(flag), 0)):
      _fill(b, flag, 1)
      _fill(b, peers.beside(b, ref, root), fills[root])

  for region in kernel.body.regions():
    old, region.ops = region.ops, []
    b = Builder(region)
    for op in old:
      b.loc = op.loc
      if isinstance(op, ops.Grid):
        _fill_blocks(b, op, reached)
      if not isinstance(op, ops.Discard):
        region.ops.append(op)
      match op:
        case ops.Discard() if op in stale:
          _fill(b, op.ref, fills[op.ref])
        case ops.Alloc() if op.result in stale:
          _fill(b, op.result, fills[op.result])
        case ops.Alloc() if op.result in fills and op.result in reached:
          filled[op.result] = b.alloc((), dtypes.I64, space=ir.Space.SEMAPHORE)
          fill_once(b, op.result, op.result)
        case ops.Peer() if (root := memory.buffer(op.result).result) in filled:
          fill_once(b, op.result, root)


def _fill(b: Builder, ref: ir.Value, value: float) -> None:
  b.store(ref, b.const(value, ref.dtype, ref.shape))


def _fill_blocks(outside: Builder, grid: ops.Grid, reached: set[ir.Value]) -> None:
  step, every = grid.step, blocks.of(grid)
  unfetched = [op for op in every if not op.is_fetched]
  overwritten = initialization.overwritten_blocks(grid) if unfetched else set()
  doubtful = [op for op in unfetched if op not in overwritten and op.result not in reached]
  carrying = [
    op
    for op in doubtful
    if op.contents is ops.Contents.PREVIOUS and blocks.first_inner_axis(grid, op)
  ]
  if carrying:
    reason = f"`{carrying[0].name}` may keep what an earlier step wrote"
    grid.independent = tuple(size.known == 1 for size in grid.sizes)
    grid.ordered_because = tuple(None if free else reason for free in grid.independent)

  before, after = Builder(ir.Region(), grid.loc), Builder(ir.Region(), grid.loc)
  for op in doubtful:
    block, before.loc = op.result, op.loc
    with before.when(_begins_a_visit(outside, before, grid, op)):
      if op in carrying:
        kept = outside.spill(outside.const(op.fill, block.dtype, block.shape))
        before.store(block, before.load(kept))
        after.store(kept, after.load(block))
      else:
        _fill(before, block, op.fill)
  _fill_remote_blocks(before, grid, [op for op in unfetched if op.result in reached])
  if before.region.ops:
    start = step.ops.index(every[-1]) + 1
    step.ops[start:start] = before.region.ops
    step.ops += after.region.ops


def _begins_a_visit(outside: Builder, b: Builder, grid: ops.Grid, block: ops.Block) -> ir.Value:
  """Whether `block` has moved since the step before this one in row-major order.

  A thread takes steps in another order, if an independent axis lies inside an ordered one.
  """
  moved, ids = blocks.has_moved(outside, b, grid, block), grid.step.args
  for axis, size in enumerate(grid.sizes):
    if grid.independent[axis] and not all(grid.independent[:axis]):
      advanced = [b.apply("gt", size, 1), *(b.apply("eq", i, 0) for i in ids[axis + 1 :])]
      moved = b.apply("or", moved, b.all(advanced))
  return moved


def _fill_remote_blocks(b: Builder, grid: ops.Grid, reached: list[ops.Block]) -> None:
  """A later fill could wipe out what a peer has sent, so these are filled as the devices start.

  That only has to hide an aliased input: any other array is filled already.
  """
  arrays = [op.source.made_by(ops.Operand) for op in reached]
  aliased = [op for op, array in zip(reached, arrays) if array and array.role == "input"]
  if aliased and any(isinstance(op, ops.RemoteRef) for op in grid.step.walk()):
    with b.when(b.all([b.apply("eq", i, 0) for i in grid.step.args])):
      for op in aliased:
        _fill(b, op.result, op.fill)
      b.op(ops.DeviceBarrier())
