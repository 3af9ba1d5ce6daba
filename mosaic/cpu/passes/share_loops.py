"""In a kernel whose grid runs on one thread, cuts long nests and matmuls into pieces for others.

Each piece is a range of the outermost loop, so every element is computed as it would be alone.
"""

import math

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu import cost

_WORK_PER_PIECE = 30_000  # In the units of `cost.work`: some ten microseconds.
_MIN_PIECES, _MAX_PIECES = 4, 256


def run(kernel: ir.Kernel) -> None:
  if kernel.attrs["max_workers"] > 1:
    return
  for op in kernel.body.walk():
    if op.name == "matmul":
      out, lhs = op.operands[:2]
      _cut(op, out.shape, 0, lhs.shape[1])
    elif op.name == "nest" and op["order"] and _writes_apart(op, op["order"][0]):
      _cut(op, op["shape"], op["order"][0], cost.of_element(op))


def _writes_apart(nest: ir.Op, dim: int) -> bool:
  """Whether iterations that differ in `dim` are sure to write to different places."""
  return all(
    op.name in ("write", "accumulate") and memory.strides(op.operands[0])[dim] not in (0, None)
    for op in nest.regions[0].ops
    if memory.refs_written(op)
  )


def _cut(op: ir.Op, shape: ir.Shape, dim: int, work_per_element: int) -> None:
  work = math.prod(shape) * work_per_element // op["layout"].lanes
  tiles = shape[dim] // op["layout"].tile_shape[dim]
  if work >= _MIN_PIECES * _WORK_PER_PIECE and tiles > 1:
    op.attrs["pieces"] = min(work // _WORK_PER_PIECE, tiles, _MAX_PIECES)
