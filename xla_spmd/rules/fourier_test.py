"""Fourier transforms along sharded dimensions agree with one device, and gather nothing."""

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

from smalti.xla_spmd.partition_test_util import check, ramp
from smalti.xla_spmd.rules import fourier

X = P("x")


class FourierTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("with_a_batch", lambda x: jnp.fft.fft(x + 1, axis=0), (7, 5), X),
    ("three_axes", jnp.fft.fftn, (8, 8, 8), X),
    ("real", jnp.fft.rfft2, (7, 10), P(None, "x")),
    ("to_real", lambda x: jnp.fft.irfft2(x * 1j + x[::-1], (6, 9)), (6, 5), X),
    ("one_long_axis", lambda x: jnp.fft.ifft(x * 2), (96,), X),
    ("prime_length", jnp.fft.fft, (37,), X),
    ("real_and_long", lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * 1j, 30), (30,), X),
  )
  def test_along_a_sharded_dimension(self, fn, shape, spec):
    check(fn, (4,), [ramp(*shape) / 23], spec, spec, tolerance=1e-4)

  @parameterized.parameters(P(None, None, "x"), P(None, None, None))
  def test_a_collective_right_after_it(self, *spec):
    x = ramp(2, 8, 8) / 23
    check(jnp.fft.fft, (4,), [x], P(None, "x"), P(*spec), gathers=not any(spec), tolerance=1e-4)

  def test_slabs_take_two_transposes(self):
    x = ramp(8, 8, 8)
    plan = check(jnp.fft.fftn, (4,), [x / 23], X, X, tolerance=1e-4).plan(x)
    self.assertEqual([c.kind for c in plan.collectives], ["all-to-all"] * 2)

  def test_a_whole_dimension_keeps_one_transform(self):
    x = ramp(2, 64)
    f = check(jnp.fft.fft, (4,), [x], X, tolerance=0)
    self.assertEqual(f.lower(x).as_text().count("stablehlo.fft"), 1)

  def test_squares_do_not_overflow(self):
    for modulus in (74, 2 * 1_000_003, 2**30 + 6):
      k = np.array([0, 1, modulus // 3, modulus // 2], np.uint32)
      got = fourier._square_modulo(jnp.asarray(k), modulus)
      self.assertEqual(got.tolist(), [int(n) ** 2 % modulus for n in k])


if __name__ == "__main__":
  absltest.main()
