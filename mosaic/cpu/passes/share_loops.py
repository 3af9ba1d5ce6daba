"""In a kernel whose grid runs on one thread, cuts long nests and matmuls into pieces for others.

Each piece is a range of the outermost loop, so every element is computed as it would be alone.

    nest() {shape=(2048, 2048)}
becomes
    nest() {shape=(2048, 2048), pieces=52}
"""

import math

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu import cost
from smalti.mosaic.cpu.ops import Accumulate, Matmul, Nest, Write

_WORK_PER_PIECE = 30_000  # In the units of `cost.work`: some ten microseconds.
_MIN_PIECES, _MAX_PIECES = 4, 256
# The wait for a register's worth of a buffer, and the size from which it is not in a core's cache.
_MISS, _UNCACHED_BYTES = 30, 1 << 20


def run(kernel: ir.Kernel) -> None:
  if kernel.max_workers > 1:
    return
  for op in kernel.body.walk():
    if isinstance(op, Matmul):
      _cut(op, op.out.shape, 0, op.lhs.shape[1])
    elif isinstance(op, Nest) and op.order and _writes_apart(op, op.order[0]):
      _cut(op, op.shape, op.order[0], cost.of_element(op) + _misses(op))


def _misses(nest: Nest) -> int:
  roots = {root for op in nest.accesses for root in memory.roots(op.ref)}
  return _MISS * sum(x.size * x.dtype.itemsize >= _UNCACHED_BYTES for x in roots)


def _writes_apart(nest: Nest, dim: int) -> bool:
  """Whether iterations that differ in `dim` are sure to write to different places."""
  return all(
    isinstance(op, (Write, Accumulate)) and memory.strides(op.ref)[dim] not in (0, None)
    for op in nest.body.ops
    if op.writes
  )


def _cut(op: Nest | Matmul, shape: ir.Shape, dim: int, work_per_element: int) -> None:
  work = math.prod(shape) * work_per_element // op.layout.lanes
  tiles = shape[dim] // op.layout.tile_shape[dim]
  if work >= _MIN_PIECES * _WORK_PER_PIECE and tiles > 1:
    op.pieces = min(work // _WORK_PER_PIECE, tiles, _MAX_PIECES)
