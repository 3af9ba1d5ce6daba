"""Operations whose result depends on what a call behaves as: a TPU, an interpreter or the CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.kernels import assert_equal, assert_same, in_kernel, ramp

POISON, LEAST = np.iinfo(np.int32).max, np.iinfo(np.int32).min


def tiled(values, dtype):
  return np.resize(np.array(values, dtype), (8, 128))


class ChipTest(harness.TpuTestCase):
  chip = "tpu-v6e"

  @parameterized.product(axis=(0, 1), mode=("fill", "promise_in_bounds"))
  def test_a_gather_wraps(self, axis, mode):
    x = ramp(8, 128)
    indices = np.random.default_rng(0).integers(-300, 300, x.shape, np.int32)
    got = in_kernel(functools.partial(jnp.take_along_axis, axis=axis, mode=mode))(x, indices)
    assert_equal(got, np.take_along_axis(x, indices % x.shape[axis], axis))

  @harness.virtual_only
  @parameterized.parameters((3, np.int32), (100, np.int16), (200, np.int8), (5, np.uint8))
  def test_a_gather_of_any_size_wraps(self, n, dtype):
    x, indices = ramp(2, n), np.arange(-128, 128).reshape(2, -1).astype(dtype)
    take = functools.partial(jnp.take_along_axis, axis=1, wrap_negative_indices=False)
    want = np.take_along_axis(x, indices.astype(np.int32) % n, 1)
    assert_equal(in_kernel(take)(x, indices), want)

  def test_negation_gives_no_negative_zero(self):
    got = in_kernel(lambda x: 1 / -x)(tiled([0.0, -0.0, 2, -4], np.float32))
    assert_equal(got, tiled([np.inf, np.inf, -0.5, 0.25], np.float32))

  def test_any_number_but_zero_selects_the_second_of_two(self):
    which, x = tiled([-1, 0, 1, 2], np.int32), ramp(8, 128)
    assert_equal(in_kernel(lax.select_n)(which, x, x + 1), x + (which != 0))

  def test_unsigned_fields_are_unpacked_with_a_sign(self):
    unpack = functools.partial(
      pltpu.unpack_elementwise, index=1, packed_dtype=jnp.uint8, unpacked_dtype=jnp.int32
    )
    assert_equal(in_kernel(unpack)(tiled([0xFE00, 0x7F00], np.int32)), tiled([-2, 127], np.int32))

  @harness.virtual_only
  @parameterized.parameters(
    (lax.div, [7, LEAST, -7, LEAST], [0, -1, 2, 1], [POISON, POISON, -3, LEAST]),
    (lax.rem, [7, LEAST, -7, 0], [0, -1, 2, 0], [POISON, 0, -1, POISON]),
    (lax.shift_left, [1] * 4, [31, 32, -1, 0], [LEAST, POISON, POISON, 1]),
    (lax.shift_right_logical, [-1] * 4, [31, 32, -1, 0], [1, POISON, POISON, -1]),
    (lax.shift_right_arithmetic, [-8] * 4, [31, 32, -1, 1], [-1, POISON, POISON, -4]),
  )
  def test_undefined_integers_are_poison(self, function, x, y, want):
    assert_equal(in_kernel(function)(tiled(x, np.int32), tiled(y, np.int32)), tiled(want, np.int32))

  @harness.virtual_only
  def test_a_reciprocal_without_its_full_range(self):
    x = tiled([0, np.inf, 4, -2], np.float32)
    for approx, want in (True, [np.nan, np.nan, 0.25, -0.5]), (False, [np.inf, 0, 0.25, -0.5]):
      got = in_kernel(functools.partial(pl.reciprocal, approx=approx, full_range=False))(x)
      assert_equal(got, tiled(want, np.float32))

  @harness.virtual_only
  @releases.needs("lax.top_k(is_stable)")
  def test_top_k_repeats_a_place_once_only_minus_infinity_is_left(self):
    x = np.full((8, 128), -np.inf, np.float32)
    x[:, 0], x[:, 9] = 1, 2
    values, places = in_kernel(lambda x: lax.top_k(x, 4, is_stable=False))(x)
    assert_equal(values, np.tile([2, 1, -np.inf, -np.inf], (8, 1)))
    assert_equal(places, np.tile([9, 0, 0, 0], (8, 1)))

  @parameterized.parameters(0, 1)
  @releases.needs("lax.top_k(is_stable)")
  def test_top_k(self, axis):
    x = np.random.default_rng(0).permutation(ramp(16 * 256)).reshape(16, 256)
    top = functools.partial(lax.top_k, k=5, axis=axis, is_stable=False)
    assert_same(in_kernel(top)(x), top(x))

  def test_approx_max_k_keeps_one_element_of_each_bin(self):
    x = np.zeros((8, 300), np.float32)
    x[:, [5, 133, 70, 299]] = 8, 9, 7, 6  # The first two are 128 apart.
    values, places = in_kernel(lambda x: lax.approx_max_k(x, 3))(x)
    assert_equal(values, np.tile([9, 7, 6], (8, 1)))
    assert_equal(places, np.tile([133, 70, 299], (8, 1)))

  @harness.virtual_only
  def test_an_empty_array_is_poison(self):
    assert_equal(in_kernel(lambda: lax.empty((8, 128), np.int32))(), tiled([POISON], np.int32))

  @harness.virtual_only
  def test_there_must_be_a_branch_for_mosaic(self):
    branch = functools.partial(lax.platform_dependent, cpu=jnp.abs, tpu=jnp.abs)
    with self.assertRaisesRegex(smalti.UnsupportedError, "no branch for `mosaic`"):
      in_kernel(branch)(ramp(8, 128))


_FLOATS = tiled([0.0, -0.0, 3.1415, -1e-3, 777.7, np.inf], np.float32)
_COUNTS = tiled([-200, -1, 0, 5, 32, 131, LEAST], np.int32)


def _operations(x, n):
  return (
    1 / -x,
    jnp.take_along_axis(x, n, axis=1),
    lax.div(n[:, ::-1], n),
    lax.rem(n[:, ::-1], n),
    lax.shift_left(n[:, ::-1], n),
    lax.top_k(jnp.where(n == 5, x, -np.inf), 30, is_stable=False)[1],
    lax.platform_dependent(x, cpu=jnp.abs, mosaic=jnp.negative, default=jnp.square),
  )


@harness.virtual_only
class InterpreterTest(parameterized.TestCase):
  @parameterized.parameters(True, pltpu.InterpretParams())
  @releases.needs("lax.top_k(is_stable)")
  def test_an_interpreted_call_gives_that_interpreters_results(self, interpret):
    def function(x, n):
      return *_operations(x, n), pl.reciprocal(x, approx=True, full_range=False)

    want = in_kernel(function, interpret=interpret)(_FLOATS, _COUNTS)
    with smalti.enabled("tpu-v6e"):
      assert_same(in_kernel(function, interpret=interpret)(_FLOATS, _COUNTS), want)

  @releases.needs("lax.top_k(is_stable)")
  def test_with_no_chip_they_are_those_of_lax(self):
    with smalti.enabled():
      got = in_kernel(_operations)(_FLOATS, _COUNTS)
    assert_same(got, jax.jit(_operations)(_FLOATS, _COUNTS))

  def test_the_tpu_interpreter_has_no_random_bits(self):
    def kernel(o_ref):
      pltpu.prng_seed(1)
      o_ref[...] = pltpu.prng_random_bits(o_ref.shape)

    call = pl.pallas_call(kernel, _COUNTS, interpret=pltpu.InterpretParams())
    want = call()
    with smalti.enabled("tpu-v6e"):
      assert_same(call(), want)


if __name__ == "__main__":
  absltest.main()
