"""When a block moves: at which steps its window is another than at the step before."""

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder


def of(grid: ops.Grid) -> list[ops.Block]:
  return [op for op in grid.step.ops if isinstance(op, ops.Block)]


def still_axes(grid: ops.Grid, block: ops.Block) -> list[int]:
  """The axes along which `block` is sure not to move."""
  step = grid.step
  inside, written = set(step.ops), None
  sources, pending = set(), list(block.starts)
  while pending:
    value = pending.pop()
    if value not in sources and (op := value.op) is not None and op in inside:
      if isinstance(op, ops.Reading):  # Of a prefetched scalar.
        written = memory.written_roots(step.walk()) if written is None else written
        if not written.isdisjoint(memory.roots(op.ref)):
          return []
      elif not isinstance(op, (ops.Elementwise, ops.Constant, ops.Annotate, ops.View)):
        return []
      pending += op.operands
    sources.add(value)
  sized = enumerate(zip(step.args, grid.sizes))
  return [axis for axis, (i, size) in sized if i not in sources or size.known == 1]


def first_inner_axis(grid: ops.Grid, block: ops.Block) -> int:
  """The first of the last axes, along all of which `block` stays. A run of those is one visit."""
  moving = set(range(len(grid.sizes))).difference(still_axes(grid, block))
  return max(moving, default=-1) + 1


def has_moved(outside: Builder, b: Builder, grid: ops.Grid, block: ops.Block) -> ir.Value:
  """Whether `block` is elsewhere than in this thread's last step along the ordered axes.

  `outside` builds before the grid, and `b` in its step.
  """
  ordered = [i for i, free in zip(grid.step.args, grid.independent) if not free]
  moved = b.all([b.apply("eq", i, 0) for i in ordered])
  for start in block.starts if moved.known != 1 else ():
    if start.known is None:
      last = outside.alloc((), dtypes.I64)
      moved = b.apply("or", moved, b.apply("ne", b.load(last), start))
      b.store(last, start)
  return moved
