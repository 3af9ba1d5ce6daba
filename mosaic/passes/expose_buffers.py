"""Spells out the memory that reductions, concatenations and merging reshapes need.

After it, any element of a tile can be computed from its index alone, and no scalar depends on a
tile but through memory.
"""

import collections
from collections.abc import Sequence

from smalti.mosaic import ir, memory, rewrite
from smalti.mosaic.affine import IndexMap
from smalti.mosaic.builder import Builder


def run(kernel: ir.Kernel) -> None:
  rewrite.rewrite(kernel.body, _visit)
  _reshape_in_memory(kernel)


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


def _reshape_in_memory(kernel: ir.Kernel) -> None:
  """Loads each merging reshape from memory that holds its operand, right where that is made.

  That is the ref it was loaded from if the strides allow, or else a buffer that its other uses
  then read too.
  """
  reshapes = collections.defaultdict(list)
  for op in kernel.body.walk():
    if op.name == "reshape" and IndexMap.of(op) is None:
      reshapes[op.operands[0]].append(op)
  loaded: dict[ir.Op, ir.Value] = {}

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    wanted = reshapes.get(op.result, []) if len(op.results) == 1 else []
    if not wanted:
      return [loaded[op]] if op in loaded else None
    if op not in loaded:
      b.region.ops.append(op)
    x = loaded.get(op, op.result)
    if op.name == "load" and all(_can_regroup(op.operands[0], r.result.shape) for r in wanted):
      ref = op.operands[0]
    else:
      ref = b.spill(x)
      x = b.load(ref)
    loaded.update({r: b.load(b.regroup(ref, r.result.shape)) for r in wanted})
    return [x]

  if reshapes:
    rewrite.rewrite(kernel.body, visit)


def _can_regroup(ref: ir.Value, shape: ir.Shape) -> bool:
  return memory.regrouped(ref.shape, memory.strides(ref), shape) is not None
