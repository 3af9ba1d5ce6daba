"""Makes the errors of a partitioned kernel speak of the whole grid and the whole arrays."""

from collections.abc import Mapping
from typing import Any

from smalti.jaxlib_ext.jaxprs.grids import GridSlice
from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend.interface import Interface


def add(interface: Interface, params: Mapping[str, Any]) -> None:
  part, body = GridSlice.of_call(params), interface.kernel.body
  if part is None:
    return
  operands = {op.index: op for op in body.ops if isinstance(op, ops.Operand)}
  num_inputs = len(part.shapes) - len(interface.out_avals)
  indices = [*range(num_inputs), *range(len(interface.in_avals), max(operands) + 1)]
  for index, shape, tilings in zip(indices, part.shapes, part.tilings):
    if index in operands and any(tilings):
      starts = tuple((t.dim, n, t.block) for n, t in enumerate(tilings) if t)
      whole = (*shape, *operands[index].result.shape[len(shape) :])  # With a key's words.
      operands[index].shard = ops.Shard(whole, part.offsets, starts)

  for region in body.regions():
    for grid in [op for op in region.ops if isinstance(op, ops.Grid)]:
      b = Builder(ir.Region(), grid.loc)
      grid.starts = list(grid.starts or [b.index(0)] * len(grid.sizes))
      for n, axis in enumerate(part.axes):
        if axis is not None:
          offset = b.index(b.load(b.at(operands[part.offsets].result, n)))
          grid.starts[axis] = b.add(grid.starts[axis], offset)
      at = region.ops.index(grid)
      region.ops[at:at] = b.region.ops
