"""Follows taint through integers bit by bit, so that what is masked or shifted away is gone.

A *wide* shadow has the origin in its low byte, and above that a bit that is set for each clean bit
of its value. Widening a byte shadow therefore taints every bit, and truncating a wide one keeps its
origin. The top nine bits of a 64-bit value share one. A *mask* has a bit set for each tainted one.
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder

_SHIFTS = ("shl", "shr_logical", "shr_arith")
MASKING = ("and", "or", *_SHIFTS)
_KINDS = (*MASKING, "xor", "not", "add", "sub", "mul", "convert")
_REDUCTIONS = ("and", "or", "xor", "add")
_SHARED_BIT = 55


def wide_type(dtype: dtypes.DType) -> dtypes.DType:
  """Of the wide shadow of a `dtype`."""
  return dtypes.unsigned(min(64, 16 * dtype.itemsize))


def has_rule(op: ir.Op) -> bool:
  if isinstance(op, ops.Elementwise):
    if op.kind == "select" or (op.kind == "convert" and op.args[0].dtype is dtypes.BOOL):
      return op.result.dtype.is_integer
    return op.kind in _KINDS and op.args[0].dtype.is_integer and op.result.dtype.is_integer
  return isinstance(op, ops.Reduce) and op.kind in _REDUCTIONS and op.result.dtype.is_integer


def splits_bits(op: ir.Op) -> bool:
  """Whether `op` may drop some of a word's bits, or add clean ones, and keep the rest."""
  if not (isinstance(op, ops.Elementwise) and has_rule(op)):
    return False
  # Products of 64 bits, and conversions to them, are the arithmetic of indices.
  return op.kind in MASKING or (op.kind in ("mul", "convert") and op.result.dtype.bits < 64)


def makes_clean_bits(op: ir.Op) -> bool:
  """Whether the result of `op` may have clean bits though an operand is wholly tainted."""
  return splits_bits(op) or (
    isinstance(op, ops.Elementwise) and op.kind == "select" and has_rule(op)
  )


def mask_of(b: Builder, shadow: ir.Value | None, dtype: dtypes.DType) -> ir.Value:
  """The tainted bits of a value of `dtype`, as an unsigned integer."""
  word = dtypes.unsigned(dtype.bits)
  if shadow is None:
    return b.const(0, word)
  clean = b.const(0, word)
  if shadow.dtype is not dtypes.U8:
    clean = b.convert(b.apply("shr_arith", _signed(b, shadow), 8), word)
  return b.select(b.apply("ne", shadow, 0), b.apply("not", clean), 0)


def shadow_of(b: Builder, origin: ir.Value, mask: ir.Value, dtype: dtypes.DType) -> ir.Value:
  """The shadow, of `dtype`, of a value whose bits in `mask` are tainted by `origin`."""
  shadow = b.convert(origin, dtype)
  if dtype is not dtypes.U8:
    if mask.dtype.bits == 64:
      any_on_top = b.apply("ne", b.apply("shr_logical", mask, _SHARED_BIT), 0)
      mask = b.select(any_on_top, b.apply("or", mask, 1 << _SHARED_BIT), mask)
    shadow = b.apply("or", shadow, b.apply("shl", b.convert(b.apply("not", mask), dtype), 8))
  return b.select(b.apply("ne", mask, 0), shadow, 0)


def through(b: Builder, op: ir.Op, shadows: Sequence[ir.Value | None]) -> ir.Value:
  """The mask of the result of `op`, which must have a rule, given its operands' shadows."""
  if isinstance(op, ops.Reduce):
    mask = b.broadcast(mask_of(b, shadows[0], op.source.dtype), op.source.shape)
    return _reduced(b, op, b.bitcast(op.source, mask.dtype), mask)
  assert isinstance(op, ops.Elementwise)
  dtype = op.args[0].dtype
  if dtype is dtypes.BOOL:
    return _of_condition(b, op, shadows)
  masks = [mask_of(b, shadow, dtype) for shadow in shadows]
  words = [b.bitcast(x, masks[0].dtype) for x in op.args]
  word = dtypes.unsigned(op.result.dtype.bits)
  if op.kind == "not":
    return masks[0]
  if op.kind == "convert":  # A sign's taint is extended with it.
    return b.convert(b.bitcast(masks[0], dtype), word)
  if op.kind in _SHIFTS:
    moved = b.bitcast(b.apply(op.kind, b.bitcast(masks[0], dtype), op.args[1]), word)
    return b.select(b.apply("ne", masks[1], 0), -1, moved)

  either = b.apply("or", *masks)
  # Each operand with its tainted bits cleared, and with them set.
  least = [b.apply("and", x, b.apply("not", mask)) for x, mask in zip(words, masks)]
  greatest = [b.apply("or", x, mask) for x, mask in zip(words, masks)]
  if op.kind == "mul":
    return b.apply("or", *(_scaled(b, masks[i], greatest[1 - i], masks[1 - i]) for i in (0, 1)))
  if op.kind == "xor":
    return either
  if op.kind == "sub":
    least[1], greatest[1] = greatest[1], least[1]
  varying = b.apply("xor", b.apply(op.kind, *least), b.apply(op.kind, *greatest))
  return varying if op.kind in ("and", "or") else b.apply("or", either, varying)


def _of_condition(b: Builder, op: ops.Elementwise, shadows: Sequence[ir.Value | None]) -> ir.Value:
  """Of a select, or a bool's conversion: a tainted condition taints where the choices differ."""
  (condition, *choices), word = op.args, dtypes.unsigned(op.result.dtype.bits)
  is_tainted = b.apply("ne", shadows[0] or b.const(0, dtypes.U8), 0)
  if not choices:
    return b.convert(is_tainted, word)
  masks = [mask_of(b, shadow, word) for shadow in shadows[1:]]
  differing = b.apply("xor", *(b.bitcast(x, word) for x in choices))
  either = b.apply("or", differing, b.apply("or", *masks))
  return b.select(is_tainted, either, b.select(condition, *masks))


def _signed(b: Builder, x: ir.Value) -> ir.Value:
  return b.bitcast(x, dtypes.ALL[f"int{x.dtype.bits}"])


def _and_above(b: Builder, mask: ir.Value) -> ir.Value:
  """The lowest bit of `mask` and all above it, which a carry may reach."""
  return b.apply("or", mask, b.apply("neg", mask))


def _scaled(b: Builder, mask: ir.Value, factor: ir.Value, factor_mask: ir.Value) -> ir.Value:
  """The taint that one operand brings to a product. A clean power of two only shifts it."""
  lowest = b.apply("and", factor, b.apply("neg", factor))
  shifted = b.mul(mask, lowest)
  is_shift = b.all([b.apply("eq", lowest, factor), b.apply("eq", factor_mask, 0)])
  return b.select(is_shift, shifted, _and_above(b, shifted))


def _reduced(b: Builder, op: ops.Reduce, x: ir.Value, mask: ir.Value) -> ir.Value:
  either = b.reduce("or", mask, op.dims)
  if op.kind == "xor":
    return either
  extremes = b.apply("and", x, b.apply("not", mask)), b.apply("or", x, mask)
  varying = b.apply("xor", *(b.reduce(op.kind, extreme, op.dims) for extreme in extremes))
  if op.kind != "add":
    return varying
  # A sum of fields that do not overlap has no carries.
  is_disjoint = b.all([b.apply("eq", y, either) for y in (varying, b.reduce("add", mask, op.dims))])
  return b.select(is_disjoint, either, _and_above(b, either))
