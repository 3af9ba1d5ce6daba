"""Blocks behave as copies, even where they are used in place; a caller's arrays never change."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from smalti.tests import harness
from smalti.tests.kernels import assert_equal, check, like, ramp

_ROWS = pl.BlockSpec((8, 128), lambda i, *_: (i, 0))
_FIRST = pl.BlockSpec((8, 128), lambda *_: (0, 0))
_IN_PLACE = {"input_output_aliases": {0: 0}, "in_specs": [_ROWS], "out_specs": _ROWS}


class AliasingTest(harness.TpuTestCase):
  @parameterized.parameters(24, 21)
  def test_an_input_does_not_see_writes_to_its_alias(self, rows):
    def kernel(x_ref, o_ref):
      o_ref[...] = jnp.zeros_like(o_ref)
      o_ref[...] += x_ref[...]

    x = ramp(rows, 128)
    check(kernel, [x], x, grid=(3,), **_IN_PLACE)

  def test_a_loop_does_not_see_its_own_earlier_writes(self):
    def kernel(x_ref, o_ref):
      @pl.loop(0, 8)
      def _(i):
        o_ref[pl.ds(i, 1)] = x_ref[pl.ds(7 - i, 1)]

    x = ramp(8, 128)
    check(kernel, [x], x[::-1], grid=(1,), **_IN_PLACE)

  def test_a_transpose_in_place(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...].T

    x = ramp(128, 128)
    check(kernel, [x], x.T, input_output_aliases={0: 0})

  def test_an_input_block_is_not_fetched_again_while_its_index_stays(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...] + 1

    x = ramp(16, 128)
    check(kernel, [x], x + 1, grid=(2, 3), **_IN_PLACE)

  def test_blocks_that_no_step_visits_keep_the_input(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = -x_ref[...]

    x = ramp(24, 128)
    check(kernel, [x], np.r_[-x[:8], x[8:]], grid=(1,), **_IN_PLACE)

  @harness.virtual_only
  def test_an_array_does_not_see_writes_to_its_block_before_the_step_ends(self):
    def kernel(x_hbm, o_ref):
      o_ref[...] = jnp.ones_like(o_ref)
      o_ref[...] += x_hbm[pl.ds(8 * pl.program_id(0), 8)]

    x, options = ramp(24, 128), _IN_PLACE | {"in_specs": [pl.BlockSpec(memory_space=pl.ANY)]}
    check(kernel, [x], x + 1, grid=(3,), **options)

  def test_one_array_as_an_aliased_and_a_plain_input(self):
    def kernel(x_ref, first_ref, o_ref):
      o_ref[...] = x_ref[...] + first_ref[...]

    x = ramp(24, 128)
    call = pl.pallas_call(kernel, like(x), grid=(3,), **_IN_PLACE | {"in_specs": [_ROWS, _FIRST]})
    assert_equal(jax.jit(lambda x: call(x * 2, x * 2))(x), 2 * (x + np.tile(x[:8], (3, 1))))

  def test_an_aliased_argument_is_unchanged(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...] + 1

    x = jnp.array(ramp(8, 128))
    check(kernel, [x], ramp(8, 128) + 1, grid=(1,), **_IN_PLACE)
    assert_equal(x, ramp(8, 128))


class WrittenInputTest(harness.TpuTestCase):
  def test_a_block_keeps_writes_until_its_index_changes(self):
    def kernel(x_ref, o_ref):
      x_ref[...] += 1
      o_ref[...] = x_ref[...]

    x = jnp.array(ramp(16, 128))
    source = pl.BlockSpec((8, 128), lambda i: (i // 2 % 2, 0))
    a, b = np.split(ramp(16, 128), 2)
    want = np.r_[a + 1, a + 2, b + 1, b + 2, a + 1]
    check(kernel, [x], want, grid=(5,), in_specs=[source], out_specs=_ROWS)
    assert_equal(x, ramp(16, 128))

  def test_prefetched_scalars_are_private(self):
    def kernel(count_ref, o_ref):
      count_ref[0] += 1
      o_ref[...] = jnp.full(o_ref.shape, count_ref[0])

    count = jnp.array([10], jnp.int32)
    spec = pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=1, grid=(3,), out_specs=_ROWS)
    for _ in range(2):
      check(kernel, [count], np.int32([11, 12, 13]).repeat(1024).reshape(24, 128), grid_spec=spec)
    assert_equal(count, np.int32([10]))

  @harness.virtual_only
  def test_an_array_in_hbm_is_private(self):
    def kernel(x_hbm, o_ref):
      x_hbm[...] += 1
      o_ref[...] = x_hbm[...]

    x = jnp.array(ramp(8, 128))
    call = pl.pallas_call(kernel, like(x), in_specs=[pl.BlockSpec(memory_space=pl.ANY)])
    assert_equal(jax.jit(lambda x: call(x) - x)(x), np.ones((8, 128), np.float32))
    assert_equal(x, ramp(8, 128))


if __name__ == "__main__":
  absltest.main()
