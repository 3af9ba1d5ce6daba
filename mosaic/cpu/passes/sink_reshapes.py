"""Moves the reshape of `jnp.tile` past elementwise work, into the store or reduction at its end.

There it vanishes, since a ref can be split for free. Left in place it would cost a buffer.
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis.affine import IndexMap, reshape_groups, split_axes
from smalti.mosaic.ir import elementwise, rewrite
from smalti.mosaic.ir.builder import Builder

_SHORTEST_ROW = 32  # Splitting rows into shorter ones would waste lanes.


def run(kernel: ir.Kernel) -> None:
  sunk: set[ir.Value] = set()

  def split_shape(x: ir.Value) -> ir.Shape | None:
    op = x.made_by("reshape")
    if op is None or IndexMap.of(op) is not None:
      return None
    (source,) = op.operands
    tiled = x in sunk or source.made_by("broadcast")
    merges = split_axes(x.shape, source.shape) is not None
    return source.shape if tiled and merges and source.shape[-1] >= _SHORTEST_ROW else None

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    shape = next(filter(None, map(split_shape, op.operands)), None)
    if shape is None:
      return None
    if op.name in elementwise.OPS:
      split = b.apply(op.name, *(b.reshape(x, shape) for x in op.operands), dtype=op.result.dtype)
      sunk.add(merged := b.reshape(split, op.result.shape))
      return [merged]
    if op.name == "reduce":
      (x,) = op.operands
      groups = reshape_groups(x.shape, shape)
      dims = [d for old, new in groups if old[0] in op["dims"] for d in new]
      return [b.reshape(b.reduce(op["kind"], b.reshape(x, shape), dims), op.result.shape)]
    if op.name == "store":
      ref, *tiles = op.operands
      view = b.slice(ref, [0] * ref.rank, shape, split_axes(ref.shape, shape))
      op.operands = [view, *(b.reshape(x, shape) for x in tiles)]
    return None

  rewrite.rewrite(kernel.body, visit)
