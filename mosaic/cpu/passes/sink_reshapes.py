"""Moves the reshape of `jnp.tile` past elementwise work, into the store or reduction at its end.

There it vanishes, since a ref can be split for free. Left in place it would cost a buffer.

    store(%o, sub(%x, reshape(broadcast(%m))))  # From [8, 4, 128] to [8, 512].
becomes
    store(view(%o), sub(reshape(%x), broadcast(%m)))  # All in [8, 4, 128].
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis.affine import IndexMap, reshape_groups, split_axes
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder

_SHORTEST_ROW = 32  # Splitting rows into shorter ones would waste lanes.


def run(kernel: ir.Kernel) -> None:
  sunk: set[ir.Value] = set()

  def split_shape(x: ir.Value) -> ir.Shape | None:
    op = x.made_by(ops.Reshape)
    if op is None or IndexMap.of(op) is not None:
      return None
    source = op.source
    tiled = x in sunk or source.made_by(ops.Broadcast)
    merges = split_axes(x.shape, source.shape) is not None
    return source.shape if tiled and merges and source.shape[-1] >= _SHORTEST_ROW else None

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    shape = next(filter(None, map(split_shape, op.operands)), None)
    if shape is None:
      return None
    if isinstance(op, ops.Elementwise):
      split = b.apply(op.kind, *(b.reshape(x, shape) for x in op.operands), dtype=op.result.dtype)
      sunk.add(merged := b.reshape(split, op.result.shape))
      return [merged]
    if isinstance(op, ops.Reduce):
      x = op.source
      groups = reshape_groups(x.shape, shape)
      dims = [d for old, new in groups if old[0] in op.dims for d in new]
      return [b.reshape(b.reduce(op.kind, b.reshape(x, shape), dims), op.result.shape)]
    if isinstance(op, ops.Store):
      ref = op.ref
      view = b.slice(ref, [0] * ref.rank, shape, split_axes(ref.shape, shape))
      op.map_operands(lambda x: view if x is ref else b.reshape(x, shape))
    return None

  rewrite.rewrite(kernel.body, visit)
