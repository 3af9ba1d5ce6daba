"""How taint passes from an operation's operands to its result.

A shadow is a tile of its value's shape, or None if the value is sure to be clean. An element is a
byte, the number of an origin or zero, unless it is wide as `bit_taint.py` describes. Where origins
meet, the highest number wins.
"""

import functools
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, errors, ops
from smalti.mosaic.ir.builder import Builder
from smalti.mosaic.sanitize import bit_taint

Shadow = ir.Value | None


def join(b: Builder, shadows: Sequence[Shadow]) -> Shadow:
  """The byte shadow of what depends on all of these."""
  present = [b.convert(shadow, dtypes.U8) for shadow in dict.fromkeys(filter(None, shadows))]
  return functools.reduce(functools.partial(b.apply, "max"), present) if present else None


def or_clean(
  b: Builder, shadow: Shadow, shape: ir.Shape, dtype: dtypes.DType = dtypes.U8
) -> ir.Value:
  return b.broadcast(b.convert(shadow, dtype), shape) if shadow else b.const(0, dtype, shape)


def worst(b: Builder, shadow: ir.Value) -> ir.Value:
  """A scalar byte shadow, for all elements."""
  return b.reduce("max", b.convert(shadow, dtypes.U8), range(shadow.rank))


def overridden(b: Builder, cause: Shadow, shadow: ir.Value) -> ir.Value:
  """`shadow`, but wholly tainted where `cause` is, which decided what the value would be."""
  if (cause := join(b, [cause])) is None:
    return shadow
  return b.select(b.apply("ne", cause, 0), b.convert(cause, shadow.dtype), shadow)


def moved_operands(op: ir.Op) -> Sequence[ir.Value]:
  """The operands whose elements `op` passes on with their bits unchanged."""
  match op:
    case ops.Elementwise(kind="select"):
      return op.args[1:]
    case ops.Elementwise(kind="bitcast") | ops.Concatenate():
      return op.operands
    case ops.Slice() | ops.Annotate() | ops.Broadcast() | ops.Transpose() | ops.Reshape():
      return [op.source]
  return ()


def through(b: Builder, op: ir.Op, shadows: Sequence[Shadow], dtype: dtypes.DType) -> ir.Value:
  """The shadow, of `dtype`, of what `op` computes from operands with these `shadows`."""
  shape = op.result.shape
  if moved_operands(op):
    return _moved(b, op, shadows, dtype)
  origin = or_clean(b, _origin(b, op, shadows), shape)
  is_wide = any(t is not dtypes.U8 for t in (dtype, *(s.dtype for s in filter(None, shadows))))
  masks = isinstance(op, ops.Elementwise) and op.kind in bit_taint.MASKING
  if bit_taint.has_rule(op) and (is_wide or masks):
    return bit_taint.shadow_of(b, origin, bit_taint.through(b, op, shadows), dtype)
  if (decided := _is_decided(b, op, shadows)) is not None:
    origin = b.select(decided, 0, origin)
  return b.convert(origin, dtype)


def _moved(b: Builder, op: ir.Op, shadows: Sequence[Shadow], dtype: dtypes.DType) -> ir.Value:
  shape, of = op.result.shape, dict(zip(op.operands, shadows))
  moved = [or_clean(b, of[x], x.shape, dtype) for x in moved_operands(op)]
  match op:
    case ops.Elementwise(kind="select"):
      shadow = overridden(b, shadows[0], b.select(op.args[0], *moved))
      if shadows[0] and dtype is not dtypes.U8 and bit_taint.has_rule(op):
        mask = bit_taint.through(b, op, shadows)
        return bit_taint.shadow_of(b, b.convert(shadow, dtypes.U8), mask, dtype)
      return shadow
    case ops.Slice():
      return overridden(b, join(b, shadows[1:]), b.slice(moved[0], op.starts, shape, op.axes))
    case ops.Concatenate():
      return b.concatenate(moved, op.dim)
    case ops.Broadcast():
      return b.broadcast(moved[0], shape, op.dims)
    case ops.Transpose():
      return b.transpose(moved[0], op.order)
  return b.reshape(moved[0], shape)


def _origin(b: Builder, op: ir.Op, shadows: Sequence[Shadow]) -> Shadow:
  """For each element of the result, the join of all elements that it is computed from."""
  if isinstance(op, ops.Elementwise):
    return join(b, shadows)
  first, *rest = (join(b, [shadow]) for shadow in shadows)
  if isinstance(op, ops.Reduce):
    return first and b.reduce("max", first, op.dims)
  if isinstance(op, ops.Dot):
    shape, last = op.result.shape, op.result.rank - 1
    rows = first and b.broadcast(b.reduce("max", first, [last]), shape, range(last))
    kept = [*range(last - 1), last]
    columns = rest[0] and b.broadcast(b.reduce("max", rest[0], [last - 1]), shape, kept)
    return join(b, [rows, columns])
  raise errors.CompilerBug(f"The sanitizer has no rule for `{op.mnemonic}`, at {op.loc}.")


def _is_decided(b: Builder, op: ir.Op, shadows: Sequence[Shadow]) -> ir.Value | None:
  """Where one clean operand decides the result. A float zero does not, since NaN * 0 is NaN."""
  if not isinstance(op, (ops.Elementwise, ops.Reduce)):
    return None
  if op.kind not in ("and", "or", "mul") or op.result.dtype.is_float:
    return None
  absorbing = -1 if op.kind == "or" else 0
  deciding = [
    b.all([b.apply("eq", x, absorbing), b.apply("eq", or_clean(b, shadow, x.shape), 0)])
    for x, shadow in zip(op.operands, shadows)
  ]
  if isinstance(op, ops.Reduce):
    return b.reduce("or", deciding[0], op.dims)
  return b.apply("or", *deciding)


class Shadows:
  """The shadows of the tiles that have been instrumented so far."""

  def __init__(self, wide: set[ir.Value]) -> None:
    self._wide = wide
    self._shadows: dict[ir.Value, ir.Value] = {}

  def dtype(self, x: ir.Value) -> dtypes.DType:
    return bit_taint.wide_type(x.dtype) if x in self._wide else dtypes.U8

  def __getitem__(self, x: ir.Value) -> Shadow:
    return self._shadows.get(x)

  def __setitem__(self, x: ir.Value, shadow: ir.Value) -> None:
    self._shadows[x] = shadow

  def joined(self, b: Builder, values: Sequence[ir.Value]) -> Shadow:
    return join(b, [self[x] for x in values])

  def passed_to(self, b: Builder, x: ir.Value, target: ir.Value) -> ir.Value:
    """The shadow of `x`, in the type of that of `target`."""
    return or_clean(b, self[x], x.shape, self.dtype(target))
