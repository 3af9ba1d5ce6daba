"""Conversions between element types, rounding and saturating as XLA does on a CPU.

Narrow floats are converted by integer code: LLVM would call compiler-rt, which is not loaded.
"""

import dataclasses
import functools
import math

import ml_dtypes
import numpy as np

from smalti.mosaic.cpu.llvm.expression import Expr, where
from smalti.mosaic.cpu.llvm.target import Target
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.dtypes import BF16, BOOL, F16, F32, F64, DType

_E8M0 = dtypes.ALL["float8_e8m0fnu"]  # Powers of two only: no sign, no mantissa, no zero.


@dataclasses.dataclass(frozen=True)
class _Format:
  """How a float type encodes numbers. Codes are bit patterns."""

  mantissa: int
  bias: int
  sign: int
  largest: int
  infinity: int | None
  nan: int | None

  @property
  def unsigned_zero(self) -> bool:
    """Whether the code of -0 means NaN."""
    return self.nan == self.sign


@functools.cache
def _format(dtype: DType) -> _Format:
  info = ml_dtypes.finfo(dtype.numpy)
  values = np.array([info.max, math.inf, math.nan], np.float64).astype(dtype.numpy)
  largest, infinity, nan = values.view(f"u{dtype.itemsize}").tolist()
  return _Format(
    mantissa=info.nmant,
    bias=1 - info.minexp,
    sign=1 << dtype.bits - 1,
    largest=largest,
    infinity=infinity if math.isinf(values[1]) else None,
    nan=nan if math.isnan(values[2]) else None,
  )


def _converts_f16(target: Target) -> bool:
  return target.has("f16c") or target.is_aarch64


def wrap(x: Expr, dtype: DType) -> Expr:
  """Restores the invariant of a type narrower than its byte, from the low bits of `x`."""
  if dtype is BOOL or dtype.bits >= 8:
    return x
  if dtype.kind == "int":
    return (x << 8 - dtype.bits).binary("ashr", 8 - dtype.bits)
  return x & (1 << dtype.bits) - 1


def widen(target: Target, x: Expr, dtype: DType) -> Expr:
  """Any float as one that the processor computes on: f32, or f64 for f64. Exact."""
  if dtype in (F32, F64):
    return x
  if dtype is F16 and _converts_f16(target):
    return x.cast("bitcast", "half").cast("fpext", "float")
  code = x.resize(32)
  if dtype is BF16:
    return (code << 16).as_float()
  if dtype is _E8M0:
    return where(code.equals(0) | code.equals(255), code << 23 | 1 << 22, code << 23).as_float()
  form = _format(dtype)
  magnitude = code & form.sign - 1
  normal = ((magnitude << 23 - form.mantissa) + (127 - form.bias << 23)).as_float()
  subnormal = magnitude.cast("sitofp", "float") * 2.0 ** (1 - form.bias - form.mantissa)
  value = where(magnitude < 1 << form.mantissa, subnormal, normal)
  if form.nan is not None:
    is_nan = code.equals(form.nan) if form.unsigned_zero else magnitude > form.largest
    value = where(is_nan, math.nan, value)
  if form.infinity is not None:
    value = where(magnitude.equals(form.infinity), math.inf, value)
  return (value.bits() | (code & form.sign) << 32 - dtype.bits).as_float()


def is_zero(x: Expr) -> Expr:
  """Zero or subnormal. LLVM may turn a plain comparison with 0 into a test of the bits."""
  return (x.bits() & x.like(math.inf).bits()).equals(0)


def _round_off(bits: Expr, count: int) -> Expr:
  """Adds what makes dropping the low `count` bits round to nearest, ties to even."""
  return bits + ((1 << count - 1) - 1) + (bits >> count & 1)


def _encode(x: Expr, dtype: DType) -> Expr:
  """The code of `dtype` nearest to an f32 or f64, in an integer as wide as `x`."""
  source, form = _format(F32 if x.width == 32 else F64), _format(dtype)
  dropped, magnitude = source.mantissa - form.mantissa, abs(x)
  rebiased = magnitude.bits() - (source.bias - form.bias << source.mantissa)
  normal = _round_off(rebiased, dropped) >> dropped
  # The last place of this number is worth the least subnormal, so adding to it does the rounding.
  anchor = x.like(2.0 ** (1 - form.bias + dropped))
  subnormal = (magnitude + anchor).bits() - anchor.bits()
  code = where(magnitude < 2.0 ** (1 - form.bias), subnormal, normal)
  # The code after the largest number is infinity or NaN; a type that has neither saturates.
  code = code.intrinsic("smin", form.largest + (form.nan is not None))
  sign = x.bits() >> x.width - dtype.bits & form.sign
  if form.unsigned_zero:
    return where(code.equals(0), 0, code | sign)
  return where(x.is_nan(), form.sign if form.nan is None else sign | form.nan, code | sign)


def _encode_power_of_two(x: Expr) -> Expr:
  source = _format(F32 if x.width == 32 else F64)
  exponent = (x.bits() + (1 << source.mantissa - 1) >> source.mantissa) - (source.bias - 127)
  code = where(x.bits() < x.like(1.5 * 2**-127).bits(), 0, exponent.intrinsic("smin", 255))
  return where(x.bits() > 0, code, 255)


def narrow(target: Target, x: Expr, dtype: DType) -> Expr:
  """An f32 or f64 as the nearest value of any float type."""
  if dtype is F64:
    return x.cast("fpext", "double")
  if dtype.bits >= 16:  # XLA too rounds f64 twice on the way to 16 bits, and once to fewer.
    x = x.cast("fptrunc", "float")
  if dtype is F32:
    return x
  if dtype is BF16:  # AVX-512's instruction for this would flush subnormals.
    bits = x.bits()
    return (where(x.is_nan(), bits | 1 << 22, _round_off(bits, 16)) >> 16).resize(16)
  if dtype is F16 and _converts_f16(target):
    return x.cast("fptrunc", "half").cast("bitcast", "i16")
  code = _encode_power_of_two(x) if dtype is _E8M0 else _encode(x, dtype)
  return code.resize(8 * dtype.itemsize)


def _saturate(target: Target, x: Expr, dtype: DType) -> Expr:
  """Truncates a float to an integer type; NaN gives 0."""
  if target.is_aarch64 and dtype.bits == x.width:  # Elsewhere this would go lane by lane.
    type = x.val.type.of(f"i{dtype.bits}")
    name = f"llvm.fpto{'s' if dtype.kind == 'int' else 'u'}i.sat.{type.suffix}.{x.val.type.suffix}"
    return Expr(x.fn, x.fn.call(name, type, x.val))
  low, high = dtype.limits
  unrepresentable = max(0, high.bit_length() - (24 if x.width == 32 else 53))
  clamped = where(x.is_nan(), 0, x).at_least(low).at_most(high & -1 << unrepresentable)
  opcode = "fptoui" if dtype.kind == "uint" and dtype.bits >= 32 else "fptosi"
  result = clamped.cast(opcode, f"i{max(32, dtype.bits)}")
  if unrepresentable:
    result = where(x >= high + 1, high, result)
  return result.resize(8 * dtype.itemsize)


def convert(target: Target, x: Expr, source: DType, result: DType) -> Expr:
  if source is result:
    return x
  if source.is_float:
    x = widen(target, x, source)
    if result is BOOL:
      return ~is_zero(x)
    return narrow(target, x, result) if result.is_float else _saturate(target, x, result)
  signed = source.kind == "int"
  if result is BOOL:
    return x.compare("ne", 0)
  if result.is_float:
    x = x.cast("sitofp" if signed else "uitofp", "double" if result is F64 else "float")
    return narrow(target, x, result)
  return wrap(x.resize(8 * result.itemsize, signed=signed), result)


def bitcast(x: Expr, result: DType) -> Expr:
  return x.bits().as_float() if result in (F32, F64) else wrap(x.bits(), result)
