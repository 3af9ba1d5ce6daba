"""Moves the arrays that loops carry and branches yield into temporaries, leaving only scalars.

    %total = for(0, %n, %zeros) ^(%i, %sum):  yield add(%sum, %x)
becomes
    %t = alloc();  store(%t, %zeros)
    for(0, %n) ^(%i):  store(%t, add(load(%t), %x))
    %total = load(%t)
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder


def run(kernel: ir.Kernel) -> None:
  rewrite.rewrite(kernel.body, _visit)


def _visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
  if not isinstance(op, (ops.If, ops.For, ops.While)) or not any(v.is_array for v in op.results):
    return None
  results = op.results
  buffers = {i: b.alloc(v.shape, v.dtype) for i, v in enumerate(results) if v.is_array}

  def store(b: Builder, values: Sequence[ir.Value]) -> list[ir.Value]:
    for i, buffer in buffers.items():
      b.store(buffer, values[i])
    return [v for v in values if not v.is_array]

  if not isinstance(op, ops.If):
    op.inits = store(b, op.inits)
  for region in op.regions:
    if not isinstance(op, ops.If):
      carried = region.args[len(region.args) - len(results) :]
      entry = Builder(ir.Region(), op.loc)
      rewrite.substitute(region, {carried[i]: entry.load(ref) for i, ref in buffers.items()})
      region.ops[:0] = entry.region.ops
      region.args = [v for v in region.args if not v.is_array]
    if not isinstance(op, ops.While) or region is op.body:
      region.yields = store(Builder(region, op.loc), region.yields)
  op.results = [v for v in results if not v.is_array]
  b.region.ops.append(op)
  return [b.load(buffers[i]) if v.is_array else v for i, v in enumerate(results)]
