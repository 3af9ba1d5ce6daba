"""Joins the rows of a nest into one long row, where they are too short to fill the lanes.

    nest() {shape=(100, 3)}:  write(%o, exp(read(%x)))
becomes, where the rows of each ref lie end to end,
    nest() {shape=(300,)}:  write(regroup(%o), exp(read(regroup(%x))))
"""

import math

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu.ops import Accumulate, Nest, Position
from smalti.mosaic.ir import rewrite
from smalti.mosaic.ir.builder import Builder

_SHORT, _FULL = 64, 16  # Rows are short below the first, unless they are multiples of the second.


def run(kernel: ir.Kernel) -> None:
  def visit(b: Builder, nest: ir.Op) -> None:
    if not isinstance(nest, Nest):
      return
    if any(isinstance(op, (Position, Accumulate)) for op in nest.body.ops):
      return
    shape = old = nest.shape
    refs = [op.ref for op in nest.accesses]
    while len(shape) > 1 and shape[-1] < _SHORT and shape[-1] % _FULL:
      joined = (*shape[:-2], math.prod(shape[-2:]))
      if any(memory.regrouped(old, memory.strides(ref), joined) is None for ref in refs):
        break
      shape = joined
    if sum(n > 1 for n in shape) < sum(n > 1 for n in old):
      nest.shape = shape
      for op in nest.accesses:
        op.ref = b.regroup(op.ref, shape)

  rewrite.rewrite(kernel.body, visit)
