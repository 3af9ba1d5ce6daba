"""Transcendental functions of f32, as inline vector code. docs/numerics.md gives their errors.

Each reduces its argument to a short interval and evaluates a polynomial there. Subnormal operands
and results count as zero, as the runtime sets the processor to treat them.
"""

import math
from collections.abc import Callable

from smalti.mosaic.cpu.llvm import libm
from smalti.mosaic.cpu.llvm.expression import Expr, where

# Printed by tools/fit_polynomials.py, which says what each approximates and where.
# fmt: off
_EXP = (1.0, 0.5000016, 0.16666661, 0.041630063, 0.008352945, 0.0015799965)
_EXP2 = (0.6931472, 0.24022728, 0.05550409, 0.00960967, 0.0013364494, 0.0001752798)
_EXPM1 = (0.49999997, 0.16666545, 0.041667446, 0.008366433, 0.0013869788)
_LOG = (-0.49999988, 0.33333325, -0.250016, 0.20002, -0.16608763, 0.14181219, -0.13244689,
        0.12908499, -0.07622862)
_SIN = (-0.16666655, 0.008332188, -0.00019518024)
_COS = (-0.5, 0.041666646, -0.0013887301, 2.4430661e-05)
_ATAN = (-0.33333167, 0.19994147, -0.14214285, 0.10679223, -0.07581154, 0.04356009, -0.016585084,
         0.002975537)
_ERF_SMALL = (0.12837917, -0.3761263, 0.11283618, -0.026855126, 0.005190734, -0.00080307614,
              7.920368e-05)
_ERF_LARGE = (-2.6684167, -3.8072214, -1.2164017, -0.059698768, 0.0139460135, -0.0023766863,
              0.0001954663)
_ERFC = (0.51079136, 0.68716085, 0.55894256, 0.14574678, -0.17200632, -0.10301123, 0.09717163,
         0.046878565, -0.06687993, 0.010446259)
_WIDE_EXP2 = (0.693147180541653, 0.24022651075853457, 0.05550410962574608, 0.00961803691083019,
              0.0013333430785212829, 0.00015467110349041944, 1.5314947171801538e-05)
_WIDE_LOG2 = (2.8853900817901397, 0.9617966732846175, 0.5770835944130883, 0.411672220576339,
              0.34073831259622867)
# fmt: on

_LOG2_E = 1 / math.log(2)
# Constants in two parts. The first is short enough that its products with integers are exact.
_LN2_HIGH = 22713 / 2**15
_LN2_LOW = math.log(2) - _LN2_HIGH
_HALF_PI_HIGH, _HALF_PI_LOW = 1.5707963267341256, 6.077100506506192e-11
_REDUCTION_LIMIT = 2**20  # Beyond it, multiples of pi/2 in two parts are not exact enough.

# Adding one of these rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_WIDE_ROUNDER = 1.5 * 2**52 + 1023


def _power_of_two(rounded: Expr) -> Expr:
  """2^n from n plus the rounder; zero for the n below the normal range."""
  return (rounded.bits() << (23 if rounded.width == 32 else 52)).as_float()


def _split_by_ln2(x: Expr, *, cap: bool) -> tuple[Expr, Expr]:
  """2^n and r, where x = n ln 2 + r. With `cap`, n stays finite and r grows instead."""
  rounded = x.mul_add(_LOG2_E, _ROUNDER)
  if cap:
    rounded = rounded.at_most(_ROUNDER + 127)
  n = rounded - _ROUNDER
  return _power_of_two(rounded), n.mul_add(-_LN2_LOW, n.mul_add(-_LN2_HIGH, x))


def exp(x: Expr, *, may_overflow: bool = True) -> Expr:
  # Overflow needs no test: the polynomial grows with r, and takes the product to infinity.
  scale, r = _split_by_ln2(x.at_least(-88), cap=may_overflow)
  return r.polynomial((1, *_EXP)) * scale


def exp2(x: Expr) -> Expr:
  x = x.at_least(-127)
  rounded = (x + _ROUNDER).at_most(_ROUNDER + 127)
  return (x - (rounded - _ROUNDER)).polynomial((1, *_EXP2)) * _power_of_two(rounded)


def _expm1_parts(x: Expr) -> tuple[Expr, Expr]:
  """2^n and q, where e^x = 2^n (1 + q)."""
  scale, r = _split_by_ln2(x, cap=False)
  return scale, (r * r).mul_add(r.polynomial(_EXPM1), r)


def expm1(x: Expr) -> Expr:
  scale, q = _expm1_parts(x.at_least(-20).at_most(89))
  # The largest results have n = 128, so form half of the result, from half of the scale.
  half = (scale.bits() - (1 << 23)).as_float()
  return where(abs(x) < 2**-25, x, half.mul_add(q, half - 0.5) * 2)


def tanh(x: Expr) -> Expr:
  scale, q = _expm1_parts(abs(x).at_most(10) * 2)
  grown = scale.mul_add(q, scale - 1)
  return (grown / (grown + 2)).with_sign_of(x)


def _split_exponent(x: Expr) -> tuple[Expr, Expr]:
  """e and f, where a positive x = 2^e (1 + f), and 1 + f is within a factor of sqrt 2 of 1."""
  bits = x.bits()
  exponent = (bits - x.like(math.sqrt(0.5)).bits()).binary("ashr", 23)
  return exponent.cast("sitofp", "float"), (bits - (exponent << 23)).as_float() - 1


def _with_log_limits(x: Expr, value: Expr) -> Expr:
  """`value` for a positive finite x, and else what any logarithm of x is."""
  return where(x.equals(0), -math.inf, where(x < 0, math.nan, where(x < math.inf, value, x)))


def log(x: Expr, correction: Expr | None = None) -> Expr:
  """Plus a small `correction`, which is added before the sum rounds."""
  e, f = _split_exponent(x)
  small = e * _LN2_LOW if correction is None else e.mul_add(_LN2_LOW, correction)
  return _with_log_limits(x, e.mul_add(_LN2_HIGH, (f * f).mul_add(f.polynomial(_LOG), small) + f))


def log2(x: Expr) -> Expr:
  e, f = _split_exponent(x)
  return _with_log_limits(x, (f * f).mul_add(f.polynomial(_LOG), f).mul_add(_LOG2_E, e))


def log1p(x: Expr) -> Expr:
  rounded = x + 1
  return where(x.equals(0), x, log(rounded, (x - (rounded - 1)) / rounded))


def _positive_power(x: Expr, y: Expr | float) -> Expr:
  """x^y for x >= 0. The exponent y log2 x needs more precision than f32 has, so it works in f64."""
  e, f = _split_exponent(x)
  e, f = _with_log_limits(x, e).cast("fpext", "double"), f.cast("fpext", "double")
  z = f / (f + 2)
  factor = y.cast("fpext", "double") if isinstance(y, Expr) else y
  exponent = (z.mul_add((z * z).polynomial(_WIDE_LOG2), e) * factor).at_least(-200).at_most(200)
  rounded = exponent + _WIDE_ROUNDER
  fraction = (exponent - (rounded - _WIDE_ROUNDER)).polynomial((1, *_WIDE_EXP2))
  return (fraction * _power_of_two(rounded)).cast("fptrunc", "float")


def power(x: Expr, y: Expr) -> Expr:
  base = abs(x)
  is_one = y.equals(0) | x.equals(1) | (base.equals(1) & ~y.is_nan())
  magnitude = where(is_one, 1, _positive_power(base, y))
  # Every float from 2^24 up is an even integer. NaN lands there too, so the cast is defined.
  bounded = where(abs(y) < 2**24, y, 2**24)
  whole = bounded.cast("fptosi", "i32")
  signed = (magnitude.bits() | (x.bits() & (whole << 31))).as_float()  # Negative if y is odd too.
  real = where((x < 0) & (x > -math.inf), math.nan, magnitude)
  return where(whole.cast("sitofp", "float").equals(bounded), signed, real)


def cbrt(x: Expr) -> Expr:
  return _positive_power(abs(x), 1 / 3).with_sign_of(x)


def _quarter_turns(x: Expr) -> tuple[Expr, Expr, Expr]:
  """The low bits of n, sin r and cos r, where x = n pi/2 + r."""
  wide = x.cast("fpext", "double")
  rounded = wide.mul_add(2 / math.pi, 1.5 * 2**52)
  n = rounded - 1.5 * 2**52
  r = n.mul_add(-_HALF_PI_LOW, n.mul_add(-_HALF_PI_HIGH, wide)).cast("fptrunc", "float")
  square = r * r
  sine = (square * square.polynomial(_SIN)).mul_add(r, r).with_sign_of(r)
  return rounded.bits().resize(32), sine, square.polynomial((1, *_COS))


def _sine(name: str, x: Expr, extra_turns: int) -> Expr:
  n, sine, cosine = _quarter_turns(x)
  n += extra_turns
  value = (where((n & 1).equals(0), sine, cosine).bits() ^ ((n & 2) << 30)).as_float()
  return libm.patch(value, abs(x) > _REDUCTION_LIMIT, name, x)


def tan(x: Expr) -> Expr:
  n, sine, cosine = _quarter_turns(x)
  even = (n & 1).equals(0)
  value = where(even, sine, -cosine) / where(even, cosine, sine)
  return libm.patch(value, abs(x) > _REDUCTION_LIMIT, "tan", x)


def atan2(y: Expr, x: Expr) -> Expr:
  rise, run = abs(y), abs(x)
  steep = rise > run
  ratio = where(steep, run, rise) / where(steep, rise, run)
  ratio = where(rise.equals(run), where(run.equals(0), 0, x.like(1)), ratio)  # 0/0 and inf/inf.
  square = ratio * ratio
  angle = (square * square.polynomial(_ATAN)).mul_add(ratio, ratio)
  angle = where(steep, math.pi / 2 - angle, angle)
  return where(x.bits() < 0, math.pi - angle, angle).with_sign_of(y)


def erf(x: Expr) -> Expr:
  size = abs(x).at_most(4)
  small = size * ((size * size).polynomial(_ERF_SMALL) + 1)
  large = 1 - exp2((size - 1).polynomial(_ERF_LARGE))
  return where(size < 1, small, large).with_sign_of(x)


def erfc(x: Expr) -> Expr:
  size = abs(x).at_most(10)
  t = 2 / (size + 2)
  # exp would magnify the rounding of the square, so split off a part whose square is exact.
  high = (size.bits() & (-1 << 12)).as_float()
  rest = (high - size) * (high + size)
  scaled = t * (t - 0.5).polynomial(_ERFC)
  scaled = scaled.mul_add(rest * rest.polynomial((1, 1 / 2, 1 / 6, 1 / 24)), scaled)
  tail = exp(high * -high) * scaled
  return where(x.equals(0), 1, where(x < 0, 2 - tail, tail))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
  "exp": exp,
  "exp_nonpositive": lambda x: exp(x, may_overflow=False),
  "exp2": exp2,
  "expm1": expm1,
  "tanh": tanh,
  "log": log,
  "log2": log2,
  "log1p": log1p,
  "pow": power,
  "cbrt": cbrt,
  "sin": lambda x: _sine("sin", x, 0),
  "cos": lambda x: _sine("cos", x, 1),
  "tan": tan,
  "atan2": atan2,
  "erf": erf,
  "erfc": erfc,
}
