"""Spells out the memory that reductions and concatenations need.

After it and `reshape_in_memory`, any element of a tile can be computed from its index alone, and no
scalar depends on a tile but through memory.
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import rewrite
from smalti.mosaic.ir.builder import Builder


def run(kernel: ir.Kernel) -> None:
  rewrite.rewrite(kernel.body, _visit)


def _visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
  if op.name == "annotate":
    return op.operands
  if op.results and op.results[0].is_array and op.result.size == 0:
    return [b.const(0, op.result.dtype, op.result.shape)]
  if op.name == "reduce":
    buffer = b.alloc(op.result.shape, op.result.dtype)
    b.op("store_reduced", [buffer, *op.operands], **op.attrs)
    return [b.load(buffer)]
  if op.name == "concatenate":
    buffer, dim, start = b.alloc(op.result.shape, op.result.dtype), op["dim"], 0
    for piece in op.operands:
      b.store(b.slice_dim(buffer, dim, start, piece.shape[dim]), piece)
      start += piece.shape[dim]
    return [b.load(buffer)]
  if op.name in ("slice", "reshape") and op.operands[0].is_array and not op.result.is_array:
    where = IndexMap.of(op)
    assert where is not None
    element = IndexMap((1,), where.starts, ((None, 0),)).apply(b, op.operands[0])
    return [b.load(b.at(b.spill(element), 0))]
  return None
