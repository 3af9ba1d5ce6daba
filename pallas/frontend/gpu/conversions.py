"""Conversions to narrow floats, as PTX's `cvt.satfinite` makes them."""

import ml_dtypes

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder

E8M0 = dtypes.ALL["float8_e8m0fnu"]
_SATURATING = [dtypes.ALL[name] for name in ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")]
_FRACTION_BITS = 23
LEAST_SCALE = 1 << _FRACTION_BITS - 1  # The bits of 2^-127 as an f32.
_INFINITY = 0xFF << _FRACTION_BITS


def convert(b: Builder, x: ir.Value, dtype: dtypes.DType) -> ir.Value:
  """What is too large for `dtype`, infinity included, becomes its largest value."""
  if not x.dtype.is_float or x.dtype is dtype or dtype not in (E8M0, *_SATURATING):
    return b.convert(x, dtype)
  x = b.convert(x, dtypes.F32)
  if dtype is E8M0:
    return _next_power_of_two(b, x)
  most = float(ml_dtypes.finfo(dtype.numpy).max)
  if dtype.bits < 8:  # It has no NaN.
    x = b.select(b.apply("ne", x, x), most, x)
  return b.convert(b.clamp(x, -most, most), dtype)


def _next_power_of_two(b: Builder, x: ir.Value) -> ir.Value:
  """The magnitude of `x`, rounded up. E8M0 is an f32's exponent, and its least value is 2^-127."""
  magnitude = b.apply("and", b.bitcast(x, dtypes.U32), 0x7FFFFFFF)
  exponent = b.apply("shr_logical", b.add(magnitude, (1 << _FRACTION_BITS) - 1), _FRACTION_BITS)
  is_least, is_nan = (
    b.apply("le", magnitude, LEAST_SCALE),
    b.apply("gt", magnitude, _INFINITY),
  )
  code = b.select(is_nan, 0xFF, b.select(is_least, 0, b.apply("min", exponent, 0xFE)))
  return b.bitcast(b.convert(code, dtypes.U8), E8M0)
