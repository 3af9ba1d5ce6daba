"""A convolution multiplies no padding, so infinities stay infinities."""

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax

from smalti.xla_spmd.partition_test_util import check, ramp

SPACE = P(None, None, "x")


def with_infinity(x, at):
  x[(0, 0, *at)] = np.inf
  return x


class InfinityTest(parameterized.TestCase):
  @parameterized.product(
    [
      {"size": 10, "taps": 7, "devices": 2, "stride": 1, "spacing": 1},
      {"size": 7, "taps": 5, "devices": 4, "stride": 1, "spacing": 1},  # One shard has no taps.
      {"size": 17, "taps": 7, "devices": 3, "stride": 1, "spacing": 2},
      {"size": 14, "taps": 11, "devices": 3, "stride": 2, "spacing": 1},
    ],
    at=[-1, -3],
  )
  def test_a_long_window(self, size, taps, devices, at, stride, spacing):
    def convolve(x, w):
      return lax.conv_general_dilated(x, w, (stride,), "VALID", rhs_dilation=(spacing,))

    args = with_infinity(ramp(1, 2, size), [at]), ramp(2, 2, taps)
    f = check(convolve, (devices,), args, (SPACE, P()))
    self.assertFalse(np.isnan(f(*args)).any())

  @parameterized.parameters(1, 2)
  def test_gradients(self, stride):
    def gradients(x, w, dy):
      return jax.vjp(lambda x, w: lax.conv(x, w, (stride, 1), "VALID"), x, w)[1](dy)

    x, w = with_infinity(ramp(1, 2, 13, 9), [-1, -1]), ramp(3, 2, 3, 3)
    args, plane = (x, w, ramp(1, 3, 10 // stride + 1, 7)), P(None, None, "x", "y")
    f = check(gradients, (4, 2), args, (plane, P(), plane))
    self.assertTrue(np.isinf(f(*args)[1]).any())

  def test_an_infinite_filter_with_a_stride(self):
    def gradient(x, w):
      return jax.grad(lambda x: lax.conv(x, w, (2, 2), "SAME").sum())(x)

    args, plane = (
      (ramp(1, 2, 13, 9), with_infinity(ramp(3, 2, 3, 3), [0, 0])),
      P(None, None, "x", "y"),
    )
    f = check(gradient, (4, 2), args, (plane, P()), plane)
    self.assertFalse(np.isnan(f(*args)).any())


if __name__ == "__main__":
  absltest.main()
