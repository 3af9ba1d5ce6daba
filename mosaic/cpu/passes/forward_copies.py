"""Reads an input where it lies, in place of the slots of a buffer that it is only ever copied to.

A pipeline fetches each block into one of a few slots, which on a CPU is so much wasted time. Here a
slot remembers where its block starts. One that nothing has been copied to reads as its fill.

    copy(view(%slots, %i), view(%x, %row, %column));  load(view(%slots, %j))
becomes
    store(view(%starts, %i), [%row, %column]);  load(view(%x, load(view(%starts, %j))))
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap, Linear
from smalti.mosaic.ir import builder, dtypes, ops, rewrite
from smalti.mosaic.ir.builder import Builder

_WORTHWHILE_BYTES = 32 << 10  # Of a slot.
_WIDEST_SPAN_BYTES = 16 << 20  # Of a block in its array. The stand-in for an empty slot is as wide.
_EMPTY = -1


@dataclasses.dataclass
class _Forwarding:
  array: ir.Value
  block: IndexMap  # From a slot into `array`, but for where it starts.
  fill: ops.Constant | None
  slots: ir.Shape
  starts: ir.Value | None = None  # The table that stands in for the buffer.


def run(kernel: ir.Kernel) -> None:
  users = memory.users(kernel.body)
  allocs = [root for root in users if root.made_by(ops.Alloc)]
  plans = {root: plan for root in allocs if (plan := _plan(root, users))}
  of_op = {op: plan for root, plan in plans.items() for op in (root.op, *users[root])}

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if (plan := of_op.get(op)) is None:
      return None
    if plan.starts is None:
      plan.starts = b.alloc((*plan.slots, plan.array.rank), dtypes.I64)
    if isinstance(op, ops.Load):
      return [_load(b, plan, plan.starts, memory.locate(op.ref)[1])]
    if isinstance(op, ops.Copy):
      slot = [start.emit(b) for start in memory.locate(op.dst)[1].starts[: len(plan.slots)]]
      for dim, start in enumerate(memory.locate(op.src)[1].starts):
        b.store(b.at(plan.starts, *slot, dim), start.emit(b))
      return []
    b.store(plan.starts, b.const(_EMPTY, dtypes.I64, plan.starts.shape))
    return None if isinstance(op, ops.Alloc) else []

  if plans:
    rewrite.rewrite(kernel.body, visit)


def _plan(buffer: ir.Value, users: dict[ir.Value, list[ir.Op]]) -> _Forwarding | None:
  copy = next((op for op in users[buffer] if isinstance(op, ops.Copy)), None)
  if copy is None or not 0 < copy.dst.rank <= buffer.rank:
    return None
  (array, block), count = memory.locate(copy.src), buffer.rank - copy.dst.rank
  shape, size = buffer.shape[count:], buffer.dtype.itemsize
  if not array.made_by(ops.Operand) or array.dtype is not buffer.dtype:
    return None
  strides = [stride or 0 for stride in memory.strides(copy.src)]
  if (
    copy.dst.size * size < _WORTHWHILE_BYTES
    or any(stride <= 0 and n > 1 for n, stride in zip(shape, strides))
    or memory.span(shape, strides) * size > _WIDEST_SPAN_BYTES
    or array in memory.written_roots(users[array])
    or any(isinstance(op, ops.Block) for op in users[array])  # What is written to it may come back.
  ):
    return None
  whole_slot = IndexMap.make(shape, [], builder.unit_axes(buffer.rank)[count:])
  fills: dict[bytes, ops.Constant] = {}
  for op in users[buffer]:
    if isinstance(op, ops.Copy):
      (source, taken), (target, put) = memory.locate(op.src), memory.locate(op.dst)
      fits = (
        (source, taken.axes, target, put.axes) == (array, block.axes, buffer, whole_slot.axes)
        and tuple(n.known for n in op.sizes) == shape == put.shape
        and all(start == Linear() for start in put.starts[count:])
      )
    elif isinstance(op, ops.Load):
      source, taken = memory.locate(op.ref)
      fits = source is buffer and all(dim is None or dim >= count for dim, _ in taken.axes)
    elif isinstance(op, ops.Store) and op.ref is buffer and op.mask is None:
      scalar = builder.splat_source(op.value)
      if constant := scalar and scalar.made_by(ops.Constant):
        fills[np.asarray(constant.value).tobytes()] = constant
      fits = constant is not None and len(fills) == 1
    else:
      fits = False
    if not fits:
      return None
  return _Forwarding(array, block, next(iter(fills.values()), None), buffer.shape[:count])


def _load(b: Builder, plan: _Forwarding, table: ir.Value, where: IndexMap) -> ir.Value:
  array, block, count = plan.array, plan.block, len(plan.slots)
  slot = [start.emit(b) for start in where.starts[:count]]
  starts = [b.load(b.at(table, *slot, dim)) for dim in range(array.rank)]
  is_empty = b.apply("eq", starts[0], _EMPTY)
  in_array = b.slice(array, starts, block.shape, block.axes)
  strides = tuple(stride or 0 for stride in memory.strides(in_array))
  stand_in = b.value(ops.Alloc(strides=strides), in_array.type)
  axes = tuple((None if dim is None else dim - count, step) for dim, step in where.axes)
  within = IndexMap.make(where.shape, where.starts[count:], axes)
  with b.when(is_empty):
    fill = b.const(plan.fill.value if plan.fill else 0, array.dtype, where.shape)
    b.store(within.apply(b, stand_in), fill)
  return b.load(within.apply(b, b.value(ops.Choose(is_empty, stand_in, in_array), in_array.type)))
