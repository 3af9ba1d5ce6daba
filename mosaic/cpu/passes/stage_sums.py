"""Reduces in stages: a few elements at a time, and then those results.

That keeps a long sum of floats accurate, where one running total would drift as it outgrows its
terms. And it lets a reduction down the columns of an operand read a few rows from end to end, which
the processor sees coming, in place of a few bytes from each of hundreds.

    reduce(%x: f32[8192]) {kind='add'}
becomes
    reduce(reduce(slice(%x): f32[16,512]) {dims=(1,)}) {dims=(0,)}
"""

import math
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu import dot_plans
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder, unit_axes

_LONGEST, _STAGE = 4096, 512  # The most terms summed at once, and how many where there are more.
_STREAMED_ROWS = 8
_STREAMED_BYTES, _STREAMED_ROW_BYTES = 256 << 10, 1 << 10  # The least of each that it pays for.


def run(kernel: ir.Kernel) -> None:
  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if not isinstance(op, ops.Reduce):
      return None
    if _is_down_uncached_columns(op):
      return [_in_stages(b, op.kind, op.source, op.dims[0], _STREAMED_ROWS)]
    return [_reduce(b, op.kind, op.source, op.dims)]

  rewrite.rewrite(kernel.body, visit)


def _is_down_uncached_columns(op: ops.Reduce) -> bool:
  x = op.source
  if op.dims != (x.rank - 2,) or x.shape[-2] < 4 * _STREAMED_ROWS:
    return False
  source = dot_plans.source_of(x)
  if source is None or source.strides[-1] != 1 or not memory.is_operand(source.ref):
    return False
  itemsize = source.ref.dtype.itemsize
  return x.shape[-1] * itemsize >= _STREAMED_ROW_BYTES and x.size * itemsize >= _STREAMED_BYTES


def _reduce(b: Builder, kind: str, x: ir.Value, dims: Sequence[int]) -> ir.Value:
  may_drift = kind == "add" and x.dtype.is_float
  if not may_drift or math.prod(x.shape[d] for d in dims) <= _LONGEST:
    return b.reduce(kind, x, dims)
  dim, *others = dims
  if others:
    return _reduce(b, kind, _reduce(b, kind, x, [dim]), [d - 1 for d in others])
  return _in_stages(b, kind, x, dim, _STAGE)


def _in_stages(b: Builder, kind: str, x: ir.Value, dim: int, size: int) -> ir.Value:
  count, rest = divmod(x.shape[dim], size)
  shape = (*x.shape[:dim], count, size, *x.shape[dim + 1 :])
  axes = (*unit_axes(dim), (dim, size), *unit_axes(x.rank)[dim:])
  total = _reduce(b, kind, b.reduce(kind, b.slice(x, [0] * x.rank, shape, axes), [dim + 1]), [dim])
  if not rest:
    return total
  return b.apply(kind, total, b.reduce(kind, b.slice_dim(x, dim, count * size, rest), [dim]))
