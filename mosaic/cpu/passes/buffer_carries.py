"""Moves the arrays that loops carry and branches yield into temporaries, leaving only scalars."""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import rewrite
from smalti.mosaic.ir.builder import Builder


def run(kernel: ir.Kernel) -> None:
  rewrite.rewrite(kernel.body, _visit)


def _visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
  if op.name not in ("if", "for", "while") or not any(v.is_array for v in op.results):
    return None
  results = op.results
  buffers = {i: b.alloc(v.shape, v.dtype) for i, v in enumerate(results) if v.is_array}

  def store(b: Builder, values: Sequence[ir.Value]) -> list[ir.Value]:
    for i, buffer in buffers.items():
      b.store(buffer, values[i])
    return [v for v in values if not v.is_array]

  if op.name != "if":
    first = len(op.operands) - len(results)
    op.operands[first:] = store(b, op.operands[first:])
  for region in op.regions:
    if op.name != "if":
      carried = region.args[len(region.args) - len(results) :]
      entry = Builder(ir.Region(), op.loc)
      rewrite.substitute(region, {carried[i]: entry.load(ref) for i, ref in buffers.items()})
      region.ops[:0] = entry.region.ops
      region.args = [v for v in region.args if not v.is_array]
    if op.name != "while" or region is op.regions[1]:
      region.yields = store(Builder(region, op.loc), region.yields)
  op.results = [v for v in results if not v.is_array]
  b.region.ops.append(op)
  return [b.load(buffers[i]) if v.is_array else v for i, v in enumerate(results)]
