"""In a kernel whose grid runs on one thread, cuts long nests and matmuls into pieces for others.

Each piece is a range of the outermost loop, so every element is computed as it would be alone.

    nest() {shape=(2048, 2048)}
becomes
    nest() {shape=(2048, 2048), pieces=52}

A loop of matmuls with separate results is shared as a whole. Each thread then packs the operands of
its own, which need not pass from cache to cache, and the threads meet only at the loop's end.

    for(0, 8) ^(%j):  %panels = alloc();  nest();  matmul(view(%o, 0, 128 * %j), %a, %panels)
becomes
    shared_products() {count=8} ^(%j):  %panels = alloc();  nest();  matmul(...) {pieces=34}
"""

import math
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu import caches, cost
from smalti.mosaic.cpu.ops import Accumulate, Matmul, Nest, SharedProducts, Write
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder

_WORK_PER_PIECE = 30_000  # In the units of `cost.work`: some ten microseconds.
_MIN_PIECES, _MAX_PIECES = 4, 256
_MAX_STEPS = 4096  # Of a loop that is shared whole, which Ctrl-C cannot cut short.
_MISS = 30  # The wait for a register's worth of a buffer that is not in the core's cache.
# These give the same whenever and wherever they run, and need no runtime.
_PURE = (ops.Constant, ops.Elementwise, ops.View, ops.Regroup, ops.Choose, ops.Table, ops.Alloc)


def run(kernel: ir.Kernel) -> None:
  if kernel.max_workers > 1:
    return
  rewrite.rewrite(kernel.body, _share_products)
  walk = list(kernel.body.walk())
  done = {inner for op in walk if isinstance(op, SharedProducts) for inner in op.body.ops}
  for op in (op for op in walk if op not in done):
    if isinstance(op, Matmul):
      op.pieces = _pieces(op)
    elif isinstance(op, Nest) and op.order and _writes_apart(op, op.order[0]):
      op.pieces = _pieces(op)


def _share_products(b: Builder, loop: ir.Op) -> Sequence[ir.Value] | None:
  if not isinstance(loop, ops.For) or loop.inits or loop.start.known != 0 or not loop.body.ops:
    return None
  count, last = loop.stop.known, loop.body.ops[-1]
  if not (count and isinstance(last, Matmul) and _are_steps_apart(loop, last)):
    return None
  if count > _MAX_STEPS or not (pieces := _pieces(last, count)):
    return None
  last.pieces = pieces
  b.op(SharedProducts(count, loop.body))
  return []


def _are_steps_apart(loop: ops.For, matmul: Matmul) -> bool:
  """Whether each step writes only buffers of its own and its part of a result that none reads."""
  preparation = ir.Region(ops=loop.body.ops[:-1])
  if not all(isinstance(op, (*_PURE, Nest)) for op in preparation.ops):
    return False
  own = {x for op in preparation.ops for x in op.results}
  read = memory.read_roots(preparation.walk()) | memory.roots(matmul.lhs) | memory.roots(matmul.rhs)
  if memory.written_roots(preparation.walk()) - own or memory.roots(matmul.out) & (read | own):
    return False
  base, where = memory.locate(matmul.out)
  if base in own or any(x in own for start in where.starts for x, _ in start.terms):
    return False
  return any(
    stride and abs(start.factor(loop.counter)) > where.reach(d)[1] - where.reach(d)[0]
    for d, (start, stride) in enumerate(zip(where.starts, memory.strides(base)))
  )


def _misses(nest: Nest) -> int:
  roots = {root for op in nest.accesses for root in memory.roots(op.ref)}
  return _MISS * sum(map(caches.outgrows_a_core, roots))


def _writes_apart(nest: Nest, dim: int) -> bool:
  """Whether iterations that differ in `dim` are sure to write to different places."""
  return all(
    isinstance(op, (Write, Accumulate)) and memory.strides(op.ref)[dim] not in (0, None)
    for op in nest.body.ops
    if op.writes
  )


def _pieces(op: Nest | Matmul, steps: int = 1) -> int:
  """Into how many to cut each of `steps` runs of `op`. 0 if they are not worth sharing."""
  if isinstance(op, Matmul):
    shape, dim, each = op.out.shape, 0, op.lhs.shape[1]
  else:
    shape, dim, each = op.shape, op.order[0], cost.of_element(op) + _misses(op)
  work, tiles = math.prod(shape) * each // op.layout.lanes, shape[dim] // op.layout.tile_shape[dim]
  pieces = max(1, min(work // _WORK_PER_PIECE, tiles, _MAX_PIECES // steps))
  return pieces if steps * work >= _MIN_PIECES * _WORK_PER_PIECE and steps * pieces > 1 else 0
