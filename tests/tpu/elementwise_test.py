"""Runs each elementwise primitive in a kernel, and compares it with the same outside a kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl

from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness

_SHAPE = (16, 128)
_SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 2.5, -3, 89, -89, 1e-20, 1e30, np.inf, -np.inf, np.nan]
f32, bf16, i32, u32 = np.float32, jnp.bfloat16, np.int32, np.uint32


def _any(dtype=f32):
  def make(rng):
    if not jnp.issubdtype(dtype, jnp.floating):
      return (rng.integers(-(2**31), 2**31, _SHAPE) >> rng.integers(0, 32, _SHAPE)).astype(dtype)
    ordinary = rng.standard_normal(_SHAPE) * rng.choice([0.3, 1, 10], _SHAPE)
    return np.where(rng.random(_SHAPE) < 0.3, rng.choice(_SPECIAL, _SHAPE), ordinary).astype(dtype)

  return make


def _between(low, high, dtype=f32):
  return lambda rng: rng.uniform(low, high, _SHAPE).astype(dtype)


_F, _H, _I, _U, _B = _any(), _any(bf16), _any(i32), _any(u32), lambda rng: rng.random(_SHAPE) < 0.5
_UNIT, _POSITIVE, _COUNT = _between(0.01, 0.99), _between(0.1, 8), _between(0, 32, i32)
_CLOSE, _LOOSE = 2e-6, 1e-4

# The function, the relative tolerance, and what makes each operand.
_ON_ANY_TPU = {
  "add": (lax.add, 0, _F, _F),
  "sub": (lax.sub, 0, _H, _H),
  "mul": (lax.mul, 0, _I, _I),
  "mulhi": (lax.mulhi, 0, _U, _U),
  "fmuladd": (releases.function("lax.fmuladd"), _CLOSE, _POSITIVE, _POSITIVE, _UNIT),
  "div": (lax.div, 0, _F, _F),
  "div_int": (lax.div, 0, _I, lambda rng: _I(rng) | 1),
  "rem": (lax.rem, 0, _F, _F),
  "rem_int": (lax.rem, 0, _I, lambda rng: _I(rng) | 1),
  "neg": (lax.neg, 0, _between(-8, 8)),
  "abs": (lax.abs, 0, _I),
  "sign": (lax.sign, 0, _F),
  "min": (lax.min, 0, _F, _F),
  "max": (lax.max, 0, _H, _H),
  "clamp": (lax.clamp, 0, _F, _F, _F),
  "clamp_by_scalars": (lambda x: lax.clamp(-3, x, 1000), 0, _I),
  "and": (lax.bitwise_and, 0, _B, _B),
  "or": (lax.bitwise_or, 0, _I, _I),
  "xor": (lax.bitwise_xor, 0, _U, _U),
  "not": (lax.bitwise_not, 0, _B),
  "shift_left": (lax.shift_left, 0, _I, _COUNT),
  "shift_right_arithmetic": (lax.shift_right_arithmetic, 0, _I, _COUNT),
  "shift_right_logical": (lax.shift_right_logical, 0, _I, _COUNT),
  "population_count": (lax.population_count, 0, _I),
  "clz": (lax.clz, 0, _I),
  "eq": (lax.eq, 0, _F, _F),
  "ne": (lax.ne, 0, _F, _F),
  "lt": (lax.lt, 0, _U, _U),
  "le": (lax.le, 0, _I, _I),
  "gt": (lax.gt, 0, _H, _H),
  "ge": (lax.ge, 0, _F, _F),
  "is_finite": (lax.is_finite, 0, _F),
  "select": (lax.select, 0, _B, _F, _F),
  "convert": (lambda x: x.astype(bf16), 0, _F),
  "convert_to_int": (lambda x: x.astype(i32), 0, _F),
  "bitcast": (lambda x: lax.bitcast_convert_type(x, i32), 0, _F),
  "floor": (lax.floor, 0, _F),
  "ceil": (lax.ceil, 0, _F),
  "round_away": (lax.round, 0, _F),
  "round_even": (jnp.round, 0, _F),
  "nextafter": (lax.nextafter, 0, _F, _F),
  "reduce_precision": (lambda x: lax.reduce_precision(x, 8, 7), 0, _F),
  "square": (lax.square, 0, _F),
  "one_minus_square": (releases.function("lax.one_minus_square"), 0, _F),
  "polynomial": (
    lambda x, c: releases.function("lax.polynomial")(x, [1.0, c, 0.25]),
    _CLOSE,
    _UNIT,
    _UNIT,
  ),
  "integer_pow": (lambda x: x**5, _CLOSE, _F),
  "integer_pow_negative": (lambda x: x**-2, _CLOSE, _F),
  "integer_pow_zero": (lambda x: lax.integer_pow(x, 0), 0, _I),
  "reciprocal": (releases.function("pltpu.reciprocal"), 0, _F),
  "sqrt": (lax.sqrt, 0, _F),
  "rsqrt": (lax.rsqrt, _CLOSE, _F),
  "exp": (lax.exp, _CLOSE, _F),
  "exp2": (lax.exp2, _CLOSE, _F),
  "log": (lax.log, _CLOSE, _F),
  "log2": (releases.function("lax.log2"), _CLOSE, _F),
  "log1p": (lax.log1p, _CLOSE, _F),
  "pow": (lax.pow, _CLOSE, _F, _F),
  "tanh": (lax.tanh, _CLOSE, _F),
  "logistic": (lax.logistic, _CLOSE, _F),
  "erf": (lax.erf, _CLOSE, _F),
  "erf_inv": (lax.erf_inv, _CLOSE, _F),
  "sin": (lax.sin, _CLOSE, _F),
  "cos": (lax.cos, _CLOSE, _F),
  "tan": (lax.tan, _CLOSE, _F),
  "atan2": (lax.atan2, _CLOSE, _F, _F),
  "add_any": (lambda x: jax.grad(lambda x: (x * x + x).sum())(x), _CLOSE, _POSITIVE),
}
# JAX's TPU compiler has no rule for these.
_ON_THE_CPU = {
  "fma": (releases.function("lax.fma"), 0, _F, _F, _F),
  "mul_widening": (lambda a, b: lax.mul(a, b, out_dtype=f32), 0, _H, _H),
  "pow_by_integers": (lax.pow, _CLOSE, _F, _between(-4, 5, i32)),
  "bitcast_narrowing": (lambda x: lax.bitcast_convert_type(x, np.int8), 0, _F),
  "bitcast_widening": (lambda x: lax.bitcast_convert_type(x.reshape(16, 64, 2), i32), 0, _H),
  "select_n": (lax.select_n, 0, _between(0, 3, i32), _F, _F, _F),
  "eq_to": (lax.eq_to_p.bind, 0, _F, _F),
  "le_to": (lax.le_to_p.bind, 0, _H, _H),
  "lt_to": (lax.lt_to_p.bind, 0, _F, _F),
  "nextafter_narrow": (lax.nextafter, 0, *[_any(jnp.float8_e5m2)] * 2),
  "reduce_range": (lambda x: lax.reduce_precision(x, 4, 2), 0, _F),
  "reduce_precision_narrow": (lambda x: lax.reduce_precision(x, 5, 3), 0, _H),
  "cbrt": (lax.cbrt, _CLOSE, _F),
  "expm1": (lax.expm1, _CLOSE, _F),
  "erfc": (lax.erfc, 5 * _CLOSE, _F),
  "asin": (lax.asin, _CLOSE, _F),
  "acos": (lax.acos, _CLOSE, _F),
  "atan": (lax.atan, _CLOSE, _F),
  "sinh": (lax.sinh, _CLOSE, _F),
  "cosh": (lax.cosh, _CLOSE, _F),
  "asinh": (lax.asinh, _CLOSE, _F),
  "acosh": (lax.acosh, _CLOSE, _F),
  "atanh": (lax.atanh, _CLOSE, _F),
  "lgamma": (lax.lgamma, 5 * _CLOSE, _between(3, 30)),
  "digamma": (lax.digamma, _CLOSE, _F),
  "polygamma": (lambda m, x: lax.polygamma(jnp.floor(m), x), _LOOSE, _POSITIVE, _POSITIVE),
  "zeta": (lax.zeta, _LOOSE, _POSITIVE, _POSITIVE),
  "bessel_i0e": (lax.bessel_i0e, _CLOSE, _F),
  "bessel_i1e": (lax.bessel_i1e, _CLOSE, _F),
  "igamma": (lax.igamma, _LOOSE, _POSITIVE, _POSITIVE),
  "igammac": (lax.igammac, _LOOSE, _POSITIVE, _POSITIVE),
  "igamma_grad_a": (lax.igamma_grad_a, _LOOSE, _POSITIVE, _POSITIVE),
  "betainc": (lax.betainc, _LOOSE, _POSITIVE, _POSITIVE, _UNIT),
}


class ElementwiseTest(harness.TpuTestCase):
  @releases.skip_if_jax_raises("Smalti needs `jax._src.lax.special.(digamma|bessel_i1e)_impl`")
  def compare(self, function, tolerance, *makers):
    def kernel(*refs):
      refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
      operands = [make(rng) for make in makers]
    expected = jax.jit(function)(*operands)
    actual = pl.pallas_call(kernel, jax.ShapeDtypeStruct(expected.shape, expected.dtype))(*operands)
    if harness.ON_HARDWARE and jnp.issubdtype(expected.dtype, jnp.floating):
      tolerance = max(tolerance, 1e-3)  # A chip's division and functions are approximate.
    actual, expected = np.asarray(actual).astype(float), np.asarray(expected).astype(float)
    np.testing.assert_allclose(actual, expected, rtol=tolerance)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))

  @parameterized.named_parameters((name, *row) for name, row in _ON_ANY_TPU.items())
  def test_primitive(self, *row):
    self.compare(*row)

  @parameterized.named_parameters((name, *row) for name, row in _ON_THE_CPU.items())
  @harness.virtual_only
  def test_beyond_the_chip(self, *row):
    self.compare(*row)


if __name__ == "__main__":
  absltest.main()
