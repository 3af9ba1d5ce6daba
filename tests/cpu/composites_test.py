"""Compares the formulas of composite primitives with the primitives, both run by XLA."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

from smalti.pallas.frontend.rules import composites


def _codes(dtype, count):
  """Every value of `dtype`, or `count` of them evenly spread by bit pattern."""
  bits = jnp.finfo(dtype).bits
  step = max(1, 2**bits // count)
  codes = np.array(range(0, 2**bits, step), f"u{jnp.dtype(dtype).itemsize}")
  return np.concatenate([codes, codes | codes.dtype.type(step // 3)]).view(dtype)


class CompositesTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(jax.enable_x64(True))
    self.enter_context(np.errstate(all="ignore"))

  def compare(self, formula, primitive, *operands, rtol=0):
    results = jax.jit(lambda *xs: (formula(*xs), primitive(*xs)))(*operands)
    np.testing.assert_allclose(*(np.asarray(x).astype(float) for x in results), rtol=rtol)

  @parameterized.product(
    name=["asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"],
    dtype=[np.float32, np.float64],
  )
  def test_whole_range(self, name, dtype):
    x, info = _codes(dtype, 2**16), np.finfo(dtype)
    x = x[~(np.abs(x) < 2 * info.tiny)]
    exact = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(jax.jit(getattr(composites, name))(x), exact, rtol=8 * info.eps)

  @parameterized.parameters("float64", "float32", "bfloat16", "float8_e4m3fn", "float4_e2m1fn")
  def test_nextafter(self, dtype):
    x = _codes(jnp.dtype(dtype), 256)
    size = np.abs(x.astype(float))
    x = x[~((size > 0) & (size < 2.0**-126))]  # XLA sometimes takes a subnormal for zero.
    self.compare(composites.nextafter, lax.nextafter, *np.meshgrid(x, x))

  @parameterized.product(
    dtype=["float64", "float32", "bfloat16", "float16", "float8_e5m2"],
    bits=[(5, 10), (4, 2), (8, 0)],
  )
  def test_reduce_precision(self, dtype, bits):
    self.compare(
      lambda x: composites.reduce_precision(x, exponent_bits=bits[0], mantissa_bits=bits[1]),
      lambda x: lax.reduce_precision(x, *bits),
      _codes(jnp.dtype(dtype), 2**16),
    )

  @parameterized.parameters("zeta", "polygamma")
  def test_poles_and_domain(self, name):
    orders = [-1, 0, 1, 1.5, 2, 3, 4, 10, 40, np.nan]
    points = [-2.5, -2, 0, 0.1, 1, 5, 100, 1e6, np.inf]
    if name == "zeta" and np.isnan(lax.zeta(2.0, np.inf)):  # An older XLA does not give the limit.
      points.pop()
    operands = np.meshgrid(orders, points)
    self.compare(getattr(composites, name), getattr(lax, name), *operands, rtol=1e-12)


if __name__ == "__main__":
  absltest.main()
