"""How taint passes from an operation's operands to its result.

A shadow is a u8 tile of its value's shape, or None if the value is sure to be clean. Where origins
meet, the highest number wins.
"""

import functools
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, errors, ops
from smalti.mosaic.ir.builder import Builder

Shadow = ir.Value | None


def join(b: Builder, shadows: Sequence[Shadow]) -> Shadow:
  present = list(dict.fromkeys(filter(None, shadows)))
  return functools.reduce(functools.partial(b.apply, "max"), present) if present else None


def or_clean(b: Builder, shadow: Shadow, shape: ir.Shape) -> ir.Value:
  return b.broadcast(shadow, shape) if shadow else b.const(0, dtypes.U8, shape)


def worst(b: Builder, shadow: ir.Value) -> ir.Value:
  return b.reduce("max", shadow, range(shadow.rank))


def through(b: Builder, op: ir.Op, shadows: Sequence[Shadow]) -> Shadow:
  """The shadow of what `op` computes from operands with these `shadows`."""
  shape, first = op.result.shape, shadows[0]
  if isinstance(op, ops.Elementwise):
    return _elementwise(b, op, shadows)
  if isinstance(op, ops.Slice):
    window = first and b.slice(first, op.starts, shape, op.axes)
    return or_clean(b, join(b, [window, *shadows[1:]]), shape)
  if isinstance(op, ops.Concatenate):
    pieces = [or_clean(b, s, x.shape) for s, x in zip(shadows, op.operands)]
    return b.concatenate(pieces, op.dim)
  if isinstance(op, ops.Dot):
    (lhs, rhs), last = shadows, len(shape) - 1
    rows = lhs and b.broadcast(b.reduce("max", lhs, [last]), shape, range(last))
    kept = [*range(last - 1), last]
    return join(b, [rows, rhs and b.broadcast(b.reduce("max", rhs, [last - 1]), shape, kept)])
  if first is None:
    return None
  match op:
    case ops.Annotate():
      return first
    case ops.Broadcast():
      return b.broadcast(first, shape, op.dims)
    case ops.Transpose():
      return b.transpose(first, op.order)
    case ops.Reshape():
      return b.reshape(first, shape)
    case ops.Reduce():
      return b.reduce("max", first, op.dims)
  raise errors.CompilerBug(f"The sanitizer has no rule for `{op.mnemonic}`, at {op.loc}.")


def _elementwise(b: Builder, op: ops.Elementwise, shadows: Sequence[Shadow]) -> Shadow:
  dtype, shape = op.result.dtype, op.result.shape
  if op.kind == "select":
    chosen = b.select(op.args[0], *(or_clean(b, s, shape) for s in shadows[1:]))
    return join(b, [shadows[0], chosen if any(shadows[1:]) else None])
  if op.kind == "or" and dtype.is_integer and all(map(_is_field, op.operands)):
    # A word that is being packed may be unpacked again, and its tainted part dropped.
    return b.apply("min", *filter(None, shadows)) if all(shadows) else None
  result = join(b, shadows)
  if result and op.kind in ("and", "or", "mul") and not dtype.is_float:
    # A clean operand may decide the result alone. A float zero does not: NaN * 0 is NaN.
    absorbing = -1 if op.kind == "or" else 0
    for x, shadow, other in zip(op.operands, shadows, reversed(shadows)):
      if other:
        decides = b.all([b.apply("eq", x, absorbing), b.apply("eq", or_clean(b, shadow, shape), 0)])
        result = b.select(decides, 0, result)
  return result


def _is_field(x: ir.Value, depth: int = 16) -> bool:
  """Whether some of the bits of `x` have been cleared, to make room for another's."""
  if joined := ops.computing(x, "or") or x.made_by(ops.Broadcast):
    return depth > 0 and all(_is_field(operand, depth - 1) for operand in joined.operands)
  if op := ops.computing(x, "convert"):
    return op.args[0].dtype.kind == "uint" and op.args[0].dtype.bits < x.dtype.bits
  return ops.computing(x, "shl", "shr_logical", "and") is not None
