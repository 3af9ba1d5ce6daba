"""Computes once what is the same all along a dimension, and stores it once.

TPU kernels keep a row's statistics repeated over 128 lanes, in values and in scratch, because
that is free on the chip. Here it would be 128 times the work.

    %e: f32[8,128] = exp(broadcast(%column))
becomes
    %one: f32[8,1] = exp(slice(broadcast(%column)));  %e = broadcast(%one)
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap, Linear, reshape_groups
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder

Dims = frozenset[int]


def run(kernel: ir.Kernel) -> None:
  uniform = _analyze(list(kernel.body.walk()))

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if isinstance(op, ops.Alloc) and uniform.get(op.result):
      dense = memory.dense_strides(_narrowed(op.result.shape, uniform[op.result]))
      op.strides = tuple(0 if d in uniform[op.result] else s for d, s in enumerate(dense))
    elif isinstance(op, ops.Store) and (dims := _of_ref(op.ref, uniform)):
      op.map_operands(lambda x: _first(b, x, dims))
    elif len(op.results) == 1 and (dims := uniform.get(op.result, frozenset())):
      shape = op.result.shape
      if isinstance(op, ops.Elementwise):
        operands = [_first(b, x, dims) for x in op.operands]
        return [b.broadcast(b.apply(op.kind, *operands, dtype=op.result.dtype), shape)]
      if isinstance(op, ops.Load):
        return [b.broadcast(b.load(_first(b, op.ref, dims)), shape)]
      if isinstance(op, ops.Reshape) and IndexMap.of(op) is None:
        x = op.source
        sources = [d for old, new in reshape_groups(x.shape, shape) if new[0] in dims for d in old]
        return [
          b.broadcast(b.reshape(_first(b, x, frozenset(sources)), _narrowed(shape, dims)), shape)
        ]
    return None

  rewrite.rewrite(kernel.body, visit)


def _narrowed(shape: ir.Shape, dims: Dims) -> ir.Shape:
  return tuple(1 if d in dims else n for d, n in enumerate(shape))


def _first(b: Builder, x: ir.Value, dims: Dims) -> ir.Value:
  return b.slice(x, [0] * x.rank, _narrowed(x.shape, dims))


def _long(shape: ir.Shape) -> Dims:
  return frozenset(d for d, n in enumerate(shape) if n > 1)


def _through(where: IndexMap, source: Dims) -> Dims:
  still = (d for d, (dim, _) in enumerate(where.axes) if dim is None or dim in source)
  return _long(where.shape).intersection(still)


def _of_ref(ref: ir.Value, uniform: dict[ir.Value, Dims]) -> Dims:
  base, where = memory.locate(ref)
  return _through(where, uniform[base]) if uniform.get(base) else frozenset()


def _analyze(walk: Sequence[ir.Op]) -> dict[ir.Value, Dims]:
  """The long dimensions along which each tile and buffer is constant.

  A buffer is taken to be uniform until some store shows otherwise, since what is stored in it is
  often computed from what it held before.
  """
  escaping = {
    root
    for op in walk
    if not isinstance(op, (ops.View, ops.Load, ops.Store))
    for ref in op.operands
    if ref.is_ref
    for root in memory.roots(ref)
  }
  allocs = (op.result for op in walk if isinstance(op, ops.Alloc) and op.strides is None)
  uniform = {ref: _long(ref.shape) for ref in allocs if ref not in escaping}
  stable = False
  while not stable:
    stable = True
    for op in walk:
      if isinstance(op, ops.Store):
        base, where = memory.locate(op.ref)
        if dims := uniform.get(base):
          stored = filter(None, (op.value, op.mask))
          even = frozenset.intersection(*(uniform.get(x, frozenset()) for x in stored))
          uniform[base] = dims & _filled_evenly(base, where, even)
          stable &= uniform[base] == dims
      elif len(op.results) == 1 and op.result.is_array and op.result.size:
        uniform[op.result] = _of_tile(op, uniform)
  return uniform


def _filled_evenly(base: ir.Value, where: IndexMap, even: Dims) -> Dims:
  """The dimensions of `base` that a store covers from end to end with one value and one mask."""
  return frozenset(
    dim
    for d, (dim, step) in enumerate(where.axes)
    if dim is not None
    and d in even
    and (where.starts[dim], step, where.shape[d]) == (Linear(), 1, base.shape[dim])
  )


def _of_tile(op: ir.Op, uniform: dict[ir.Value, Dims]) -> Dims:
  shape = op.result.shape
  operands = [uniform.get(x, frozenset()) for x in op.operands]
  if isinstance(op, ops.Load):
    repeated = (d for d, stride in enumerate(memory.strides(op.ref)) if stride == 0)
    return _of_ref(op.ref, uniform) | _long(shape).intersection(repeated)
  if isinstance(op, ops.Iota):
    return _long(shape) - {op.dim}
  if isinstance(op, (ops.Elementwise, ops.Annotate)):
    return frozenset.intersection(*operands)
  if where := IndexMap.of(op):
    return _through(where, operands[0])
  if isinstance(op, ops.Reshape):
    groups = reshape_groups(op.source.shape, shape)
    return frozenset(d for old, new in groups if operands[0].issuperset(old) for d in new)
  return frozenset()
