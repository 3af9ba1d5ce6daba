"""The sanitizer on integers of which only some bits are uninitialized."""

import itertools

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from smalti.tests.cpu.reports import SanitizerTestCase, line, run
from smalti.tests.gpu import kernels as gpu
from smalti.tests.kernels import assert_equal, like

X = np.random.default_rng(0).integers(-(1 << 31), 1 << 31, (8, 128)).astype(np.int32)
TILE = pltpu.VMEM.like(X)


def through_floats(x):
  return lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.float32).T.T, np.int32)


# Each takes garbage and clean data to a word of which only some bits depend on the garbage.
PARTLY_GARBAGE = (
  ("shifted_in", lambda g, x: (g << 9) | (x & 511)),
  ("masked", lambda g, x: (g & 0x0F0F00) ^ x),
  ("forced_on", lambda g, x: ~(g | ~0x3C)),
  ("logical_shift", lambda g, x: lax.shift_right_logical(g, 20) ^ x),
  ("sign_spreads", lambda g, x: (g << 30) >> 7),
  ("sum_of_fields", lambda g, x: (x << 16) + (g & 0xFF)),
  ("difference", lambda g, x: (x << 8) - (g << 12)),
  ("product", lambda g, x: (g & 0xFF) * 256 + (x & 0xFF)),
  ("widened", lambda g, x: g.astype(np.uint8).astype(np.int32) | (x << 8)),
  ("narrowed", lambda g, x: (g << 4).astype(np.int8).astype(np.int32)),
  ("moved", lambda g, x: through_floats(jnp.where(x > 0, g << 4, g << 8))),
  ("flag", lambda g, x: (x << 1) | (g > 0)),
  ("chosen", lambda g, x: jnp.where(g > 0, x | 24, x & ~24)),
  ("loop", lambda g, x: lax.fori_loop(0, 5, lambda i, y: (y << 3) | i, g)),
  ("summed_rows", lambda g, x: jnp.stack([g & 1, (x & 1) << 1, (g & 1) << 2]).sum(0)),
)


class BitsTest(SanitizerTestCase):
  chip = None

  @parameterized.named_parameters(*PARTLY_GARBAGE)
  def test_a_bit_is_reported_if_and_only_if_garbage_can_change_it(self, f):
    def kernel(keep, x_ref, o_ref, garbage, word):
      word[...] = f(garbage[...], x_ref[...])
      o_ref[...] = word[...] & keep[0]

    call = pl.pallas_call(kernel, like(X), scratch_shapes=[TILE, TILE])
    trials = [f(jnp.full_like(X, g), X) for g in (0, -1, *X[0, :16])]
    varying = np.bitwise_or.reduce([np.asarray(y ^ trials[0]) for y in trials], axis=None)
    assert_equal(run(call, np.int32([~varying]), X), trials[0] & ~varying)
    for bit in np.int32(1) << np.arange(32, dtype=np.int32):
      if bit & varying:
        with self.reports("uninitialized value of `garbage`"):
          run(call, np.int32([bit]), X)

  @parameterized.parameters(itertools.product((31, 32), (True, False)))
  def test_history_of_bits_across_steps(self, steps, in_output):
    def kernel(x_ref, o_ref, scratch):
      seen = o_ref if in_output else scratch
      seen[...] = (seen[...] << 1) | (x_ref[...] & 1)  # read
      o_ref[...] = seen[...]

    call = pl.pallas_call(kernel, like(X), grid=(steps,), scratch_shapes=[TILE])
    if steps == 32:
      assert_equal(run(call, X), -(X & 1))
    else:
      with self.reports("uninitialized", "element [0, 0] and 1023 more", line(kernel, "read")):
        run(call, X)

  @parameterized.parameters(1, 2)
  def test_output_written_by_halves_of_words(self, halves):
    def kernel(x_ref, o_ref):
      for half in range(halves):
        o_ref.bitcast(np.int16)[half::2] = x_ref.bitcast(np.int16)[half::2]

    call = pl.pallas_call(kernel, like(X))
    if halves == 2:
      assert_equal(run(call, X), X)
    else:
      with self.reports("uninitialized", "`o_ref`"):
        run(call, X)


class UnionTest(SanitizerTestCase):
  chip = "h100"

  @parameterized.parameters(0xFFFF, 0x1FFFF)
  def test_word_of_which_half_is_written(self, keep):
    def body(x, out, union):
      words, halves = union
      halves[...] = jnp.where(jnp.arange(256) % 2 == 0, 7, halves[...])
      out[...] = words[...] & keep

    members = plgpu.SMEM((128,), np.int32), plgpu.SMEM((256,), np.int16)
    call = gpu.kernel(body, X[0], plgpu.RefUnion(*members))
    if keep == 0xFFFF:
      assert_equal(run(call, X[0]), np.full_like(X[0], 7))
    else:
      with self.reports("uninitialized"):
        run(call, X[0])


if __name__ == "__main__":
  absltest.main()
