"""Reads that may be out of bounds, which a plain run lets pass."""

from collections.abc import Sequence
from typing import TypeGuard

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder
from smalti.mosaic.sanitize import buffers


def is_possible(op: ir.Op) -> TypeGuard[ops.Load | ops.Gather]:
  if not isinstance(op, (ops.Load, ops.Gather)) or op.out_of_range is ops.OutOfRange.FAIL:
    return False
  ref, picked = op.ref, op.indices
  if memory.buffer(ref).space in (ir.Space.CONSTANT, *buffers.INTERNAL_SPACES):
    return False
  b = Builder(ir.Region())
  if bounds.is_inside(b, ref).known != 1:
    return True
  return outside(b, ref, [b.index(i) for i in picked]).known != 0


def indices(b: Builder, ref: ir.Value, picked: Sequence[ir.Value] | None) -> list[ir.Value]:
  """The i64 indices into `ref` of a gather that has `picked` them, or else of a load."""
  if picked:
    return [b.index(i) for i in picked]
  return [b.iota(ref.shape, d, dtypes.I64) for d in range(ref.rank)]


def outside(b: Builder, ref: ir.Value, at: Sequence[ir.Value]) -> ir.Value:
  """Whether each element `at` these indices lies outside `ref`, or what that is a view of."""
  conditions = []
  while True:
    for i, n in zip(at, ref.shape):
      conditions += [b.apply("ge", i, 0), b.apply("lt", i, n)]
    op = ref.made_by(ops.View, ops.Regroup, ops.Peer)
    if op is None or bounds.is_inside(b, ref).known == 1:
      return b.apply("not", b.all(conditions))
    at, ref = bounds.source_indices(b, op, at), op.source


def has_happened(b: Builder, op: ops.Load | ops.Gather) -> ir.Value:
  ref, picked = op.ref, op.indices
  if not picked:
    return b.apply("not", bounds.is_inside(b, ref))
  mask = outside(b, ref, indices(b, ref, picked))
  return b.reduce("or", mask, range(mask.rank))


def check(b: Builder, ref: ir.Value, picked: Sequence[ir.Value]) -> None:
  """Fails the call if a load of `ref`, or a gather of the `picked` elements, is out of bounds."""
  if picked:
    bounds.check_elements(b, ref, picked, b.const(1, dtypes.BOOL), "read of")
  else:
    bounds.check_window(b, ref, "read of")


def as_one_view(b: Builder, ref: ir.Value) -> ir.Value:
  """`ref`, with no bounds but its own and its buffer's."""
  base, where = memory.locate(ref)
  return where.apply(b, base)
