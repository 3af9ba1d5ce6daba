"""Spells out the memory that reductions and concatenations need.

After it and `reshape_in_memory`, any element of a tile can be computed from its index alone, and no
scalar depends on a tile but through memory.

    %sums = reduce(%x) {kind='add', dims=(1,)}
becomes
    %t = alloc();  store_reduced(%t, %x) {kind='add', dims=(1,)};  %sums = load(%t)
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.cpu.ops import StoreReduced
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder


def run(kernel: ir.Kernel) -> None:
  rewrite.rewrite(kernel.body, _visit)


def _visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
  if isinstance(op, ops.Annotate):
    return [op.source]
  if op.results and op.results[0].is_array and op.result.size == 0:
    return [b.const(0, op.result.dtype, op.result.shape)]
  if isinstance(op, ops.Reduce):
    buffer = b.alloc(op.result.shape, op.result.dtype)
    b.op(StoreReduced(buffer, op.source, kind=op.kind, dims=op.dims))
    return [b.load(buffer)]
  if isinstance(op, ops.Concatenate):
    buffer, dim, start = b.alloc(op.result.shape, op.result.dtype), op.dim, 0
    for piece in op.pieces:
      b.store(b.slice_dim(buffer, dim, start, piece.shape[dim]), piece)
      start += piece.shape[dim]
    return [b.load(buffer)]
  if isinstance(op, (ops.Slice, ops.Reshape)) and op.source.is_array and not op.result.is_array:
    where = IndexMap.of(op)
    assert where is not None
    element = IndexMap((1,), where.starts, ((None, 0),)).apply(b, op.source)
    return [b.load(b.at(b.spill(element), 0))]
  return None
