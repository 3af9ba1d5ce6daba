"""Sums many floats in stages, because one running total would drift as it outgrows its terms.

    reduce(%x: f32[8192]) {kind='add'}
becomes
    reduce(reduce(slice(%x): f32[16,512]) {dims=(1,)}) {dims=(0,)}
"""

import math
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder, unit_axes

_LONGEST, _STAGE = 4096, 512  # The most terms summed at once, and how many where there are more.


def run(kernel: ir.Kernel) -> None:
  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if isinstance(op, ops.Reduce) and op.kind == "add" and op.result.dtype.is_float:
      return [_sum(b, op.source, op.dims)]
    return None

  rewrite.rewrite(kernel.body, visit)


def _sum(b: Builder, x: ir.Value, dims: Sequence[int]) -> ir.Value:
  if math.prod(x.shape[d] for d in dims) <= _LONGEST:
    return b.reduce("add", x, dims)
  dim, *others = dims
  if others:
    return _sum(b, _sum(b, x, [dim]), [d - 1 for d in others])
  count, rest = divmod(x.shape[dim], _STAGE)
  shape = (*x.shape[:dim], count, _STAGE, *x.shape[dim + 1 :])
  axes = (*unit_axes(dim), (dim, _STAGE), *unit_axes(x.rank)[dim:])
  total = _sum(b, b.reduce("add", b.slice(x, [0] * x.rank, shape, axes), [dim + 1]), [dim])
  return b.add(total, b.reduce("add", b.slice_dim(x, dim, count * _STAGE, rest), [dim]))
