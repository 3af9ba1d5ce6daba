"""Logs each write to an array that a grid's steps are not proved to share out, or to cover.

If two threads turn out to have written the same byte, the runtime runs the kernel again on one. It
then fills what none has written of each output that is `filled_last`.

    grid(32, logged=[%out]):  copy(%out[%row : %row + 8, :], %rows)
becomes
    grid(32):  copy(%out[%row : %row + 8, :], %rows)
               log_write(%out[%row, 0], length=512, count=8) {stride=512}
"""

import contextlib
from collections.abc import Sequence

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu.ops import FillUnlogged, LogWrite
from smalti.mosaic.ir import errors, ops
from smalti.mosaic.ir.builder import Builder, Index


def run(kernel: ir.Kernel) -> None:
  filled = [op for op in kernel.body.ops if isinstance(op, ops.Operand) and op.filled_last]
  for op in filled:
    b, dtype = Builder(ir.Region(), op.loc), op.result.dtype
    element = b.table(np.asarray([kernel.fill.of(dtype)]).astype(dtype.numpy), dtype)
    b.op(FillUnlogged(op.result, element))
    after = kernel.body.ops.index(op) + 1
    kernel.body.ops[after:after] = b.region.ops
  for grid in kernel.body.ops:
    if isinstance(grid, ops.Grid) and (arrays := {*grid.logged, *(op.result for op in filled)}):
      for region in grid.step.regions():
        _instrument(region, arrays)
      grid.logged = ()


def _instrument(region: ir.Region, arrays: set[ir.Value]) -> None:
  old, region.ops = region.ops, []
  b = Builder(region)
  for op in old:
    region.ops.append(op)
    b.loc = op.loc
    for ref in op.writes:
      if not arrays.isdisjoint(memory.roots(ref)):
        _log(b, ref, op.sizes if isinstance(op, ops.Copy) else ref.shape)


def _log(b: Builder, ref: ir.Value, sizes: Sequence[Index]) -> None:
  """The runtime walks a contiguous dimension and one more, and loops walk any others."""
  strides, itemsize = [s for s in memory.strides(ref) if s is not None], ref.dtype.itemsize
  if len(strides) < ref.rank:
    raise errors.CompilerBug(f"a write at {b.loc} is to be logged, and its strides are unknown")
  dims = [d for d in range(ref.rank) if b.index(sizes[d]).known != 1]
  run = b.index(sizes[dims.pop()] if dims and strides[dims[-1]] == 1 else 1)
  count, stride = (sizes[dims[-1]], strides[dims.pop()]) if dims else (1, 0)
  with contextlib.ExitStack() as loops:
    starts = [loops.enter_context(b.loop(n)) if d in dims else 0 for d, n in enumerate(sizes)]
    first = b.slice(ref, starts, (), ())
    b.op(LogWrite(first, b.mul(run, itemsize), b.index(count), stride * itemsize))
