"""Joins the rows of a nest into one long row, where they are too short to fill the lanes."""

import math

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import rewrite
from smalti.mosaic.ir.builder import Builder

_SHORT, _FULL = 64, 16  # Rows are short below the first, unless they are multiples of the second.


def run(kernel: ir.Kernel) -> None:
  def visit(b: Builder, nest: ir.Op) -> None:
    if nest.name != "nest":
      return
    if any(op.name in ("position", "accumulate") for op in nest.regions[0].ops):
      return
    shape = old = nest["shape"]
    refs = [op.operands[0] for op in memory.accesses(nest)]
    while len(shape) > 1 and shape[-1] < _SHORT and shape[-1] % _FULL:
      joined = (*shape[:-2], math.prod(shape[-2:]))
      if any(memory.regrouped(old, memory.strides(ref), joined) is None for ref in refs):
        break
      shape = joined
    if sum(n > 1 for n in shape) < sum(n > 1 for n in old):
      nest.attrs["shape"] = shape
      for op in memory.accesses(nest):
        op.operands[0] = b.regroup(op.operands[0], shape)

  rewrite.rewrite(kernel.body, visit)
