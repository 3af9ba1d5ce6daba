"""Random numbers in kernels: JAX's keys against JAX, and the laws of the stateful generator."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import random
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.random import philox, threefry

from smalti.tests import harness
from smalti.tests.kernels import assert_matches_xla, assert_same, in_kernel

SHAPE = (8, 128)
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)


@harness.virtual_only
class KeyTest(harness.TpuTestCase):
  @parameterized.parameters(
    "threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg", "unsafe_rbg"
  )
  def test_bits_are_those_of_jax(self, impl):
    def draw(key, seed):
      first, second = random.split(random.fold_in(key, seed))
      seeded = random.key(seed, impl=impl)
      return second, random.bits(first, (3, 7)), random.bits(seeded, (5,), jnp.uint8)

    assert_matches_xla(draw, random.key(7, impl=impl), np.int32(11))

  def test_the_original_order_of_threefry(self):
    with jax.threefry_partitionable(False):
      assert_matches_xla(lambda key: random.bits(random.split(key)[1], (3, 7)), random.PRNGKey(1))

  @parameterized.parameters("threefry2x32", "rbg")
  def test_sixty_four_bits(self, impl):
    with jax.enable_x64():
      assert_matches_xla(lambda key: random.bits(key, (3, 3)), random.key(1 << 40, impl=impl))

  def test_arrays_of_keys(self):
    def draw(keys, i):
      keys = jnp.where(i > 1, keys[i], jax.vmap(random.fold_in)(keys, i))
      return (
        keys.reshape(2, 2).T,
        keys == keys[1],
        jax.vmap(lambda key: random.bits(key, (3,)))(keys),
      )

    assert_matches_xla(draw, random.split(random.key(0), 4), np.int32([2, 0, 3, 1]))

  @parameterized.named_parameters(
    ("uniform", lambda key: random.uniform(key, SHAPE, jnp.bfloat16), 0),
    ("normal", lambda key: random.normal(key, SHAPE), 1e-5),
    ("randint", lambda key: random.randint(key, SHAPE, -5, 1000), 0),
    ("permutation", lambda key: random.permutation(key, 50), 0),
    ("categorical", lambda key: random.categorical(key, jnp.zeros(SHAPE)), 0),
    ("gamma", lambda key: random.gamma(key, 2.5, (4,)), 1e-5),
    ("poisson", lambda key: random.poisson(key, 3.0, (4,)), 0),
  )
  def test_distributions(self, draw, tolerance):
    assert_matches_xla(draw, random.key(3), tolerance=tolerance)


class ShippedKernelTest(harness.TpuTestCase):
  def test_threefry(self):
    data, shape = np.uint32([7, 11]), (300, 512)
    got = random.bits(random.wrap_key_data(data, impl=threefry.plthreefry_prng_impl.name), shape)
    assert_same(got, random.bits(random.wrap_key_data(data, impl="threefry2x32"), shape))

  def test_philox_does_not_depend_on_the_shape(self):
    key = random.key(5, impl=philox.plphilox_prng_impl.name)
    bits = np.asarray(random.bits(key, (512, 256)))
    self.assertGreater(len(np.unique(bits)), 0.999 * bits.size)
    assert_same(np.asarray(random.bits(key, (256, 512))).ravel(), bits.ravel())


def _draws(*seeds):
  pltpu.prng_seed(*seeds)
  return pltpu.prng_random_bits(SHAPE), pltpu.prng_random_bits(SHAPE)


class StatefulGeneratorTest(harness.TpuTestCase):
  def test_a_seed_decides_the_stream(self):
    streams = [(0,), (1,), (0, 0), (0, 1), (1, 0)]
    *draws, again = in_kernel(lambda: [_draws(*seeds) for seeds in (*streams, streams[0])])()
    assert_same(again, draws[0])
    bits = np.array(draws)
    self.assertGreater(len(np.unique(bits)), 0.999 * bits.size)
    ones = np.unpackbits(bits.view(np.uint8)).reshape(-1, 32).mean(0)
    np.testing.assert_allclose(ones, 0.5, atol=0.025)

  def test_samplers(self):
    def draw():
      pltpu.prng_seed(4)
      return pltpu.stateful_normal((64, 128)), pltpu.stateful_bernoulli(0.25, (64, 128))

    normal, coins = in_kernel(draw)()
    np.testing.assert_allclose([normal.mean(), normal.std(), coins.mean()], [0, 1, 0.25], atol=0.04)

  @parameterized.parameters(True, False)
  @harness.virtual_only
  def test_the_stream_goes_on_from_step_to_step(self, seeded):
    steps, shape = 8, (256, 512)  # Enough work that independent steps would be given threads.

    def on_a_grid(o_ref):
      pl.when(seeded & (pl.program_id(0) == 0))(lambda: pltpu.prng_seed(9))
      o_ref[...] = pltpu.prng_random_bits(shape)

    def in_one_step():
      if seeded:
        pltpu.prng_seed(9)
      return jnp.stack([pltpu.prng_random_bits(shape) for _ in range(steps)])

    got = pl.pallas_call(
      on_a_grid,
      out_shape=jax.ShapeDtypeStruct((steps, *shape), jnp.int32),
      grid=(steps,),
      out_specs=pl.BlockSpec((None, *shape), lambda i: (i, 0, 0)),
      compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
    )()
    assert_same(got, in_kernel(in_one_step)())

  def test_sample_block_does_not_depend_on_the_blocks(self):
    total, key = (32, 256), pltpu.to_pallas_key(random.key(0))

    def kernel(key_ref, o_ref):
      o_ref[...] = pltpu.sample_block(random.uniform, key_ref[...], o_ref.shape, SHAPE, total)

    def sample(block):
      return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(total, jnp.float32),
        grid=[n // size for n, size in zip(total, block)],
        in_specs=[SMEM],
        out_specs=pl.BlockSpec(block, lambda i, j: (i, j)),
      )(key)

    got = sample((16, 128))
    assert_same(got, sample((8, 256)))
    self.assertGreater(len(np.unique(got)), 0.99 * got.size)


if __name__ == "__main__":
  absltest.main()
