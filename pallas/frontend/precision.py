"""How a chip rounds the f32 operands of a matrix product. `strict` has the CPU do the same."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from jax import lax

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend.semantics import Semantics, Target

_Array = TypeVar("_Array")


@dataclasses.dataclass(frozen=True)
class Rounding:
  mantissa_bits: int
  # With three, each operand is a rounded part and a rounded rest, and the rests are not multiplied
  # by each other. Six passes and more keep all that an f32 has, so they need no `Rounding`.
  passes: int = 1

  def factors(
    self,
    lhs: _Array,
    rhs: _Array,
    rounded: Callable[[_Array], _Array],
    rest: Callable[[_Array, _Array], _Array],
  ) -> list[tuple[_Array, _Array]]:
    """The pairs whose products are summed, the smallest first."""
    left, right = rounded(lhs), rounded(rhs)
    if self.passes == 1:
      return [(left, right)]
    return [(rounded(rest(lhs, left)), right), (left, rounded(rest(rhs, right))), (left, right)]


BF16, TF32 = Rounding(7), Rounding(10)
_BY_NAME = {
  "BF16_BF16_F32": BF16,  # XLA converts the operands, and on a CPU then optimizes that away.
  "BF16_BF16_F32_X3": Rounding(7, 3),
  "TF32_TF32_F32": TF32,
  "TF32_TF32_F32_X3": Rounding(10, 3),
}
_BY_PLATFORM = {
  "tpu": {lax.Precision.DEFAULT: BF16, lax.Precision.HIGH: Rounding(7, 3)},
  "gpu": {lax.Precision.DEFAULT: TF32, lax.Precision.HIGH: TF32},
}


def rounding(platform: str, precision: Any) -> Rounding | None:
  """For the parameter `precision` of a dot or convolution. None if it keeps every bit.

  Most algorithms that only name narrower types need none: their operands are converted anyway.
  """
  if isinstance(precision, lax.DotAlgorithm):
    return _BY_NAME["BF16_BF16_F32_X3"] if precision.num_primitive_operations == 3 else None
  if isinstance(precision, lax.DotAlgorithmPreset) and precision.name != "DEFAULT":
    return _BY_NAME.get(precision.name)
  sides = precision if isinstance(precision, tuple) else (lax.Precision.DEFAULT,)
  return _BY_PLATFORM[platform].get(min(sides, key=lambda side: side.value))


def tpu_passes(precision: Any) -> int:
  """How many products of bf16 parts a TPU makes of one of f32."""
  how = rounding("tpu", precision)
  return how.passes if how else 6


def dot(
  b: Builder,
  semantics: Semantics,
  lhs: ir.Value,
  rhs: ir.Value,
  dtype: dtypes.DType,
  precision: Any = None,
) -> ir.Value:
  """`b.dot`, which under `strict` rounds as the chip's matrix units do."""
  how = None
  if semantics.strict and semantics.backend and dtypes.F32 in (lhs.dtype, rhs.dtype):
    how = rounding(semantics.backend.platform, precision)
  if how is None or dtype is not dtypes.F32:
    product = b.dot(lhs, rhs, dtype)
    is_timed = semantics.for_time and semantics.target is Target.MOSAIC_TPU
    if is_timed and dtypes.F32 in (lhs.dtype, rhs.dtype) and (op := product.made_by(ops.Dot)):
      op.passes = tpu_passes(precision)
    return product

  def rounded(x: ir.Value) -> ir.Value:
    if how.mantissa_bits == BF16.mantissa_bits:
      return b.convert(b.convert(x, dtypes.BF16), dtype)
    # A tensor core takes an f32 as it is, and reads none of its low bits.
    kept = -1 << 23 - how.mantissa_bits
    return b.bitcast(b.apply("and", b.bitcast(x, dtypes.I32), kept), dtype)

  def rest(x: ir.Value, part: ir.Value) -> ir.Value:
    return b.select(b.apply("is_finite", part), b.sub(x, part), 0.0)

  factors = how.factors(b.convert(lhs, dtype), b.convert(rhs, dtype), rounded, rest)
  return functools.reduce(b.add, (b.dot(x, y, dtype) for x, y in factors))
