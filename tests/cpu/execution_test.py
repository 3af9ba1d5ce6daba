"""Which calls are compiled, and that no setting changes what they compute."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.jaxlib_ext import call as runtime
from smalti.tests import harness
from smalti.tests.kernels import assert_equal, like, ramp

_X = ramp(8, 128)


def _doubler(**options):
  def kernel(x_ref, o_ref):
    o_ref[...] = 2 * x_ref[...]

  return jax.jit(pl.pallas_call(kernel, like(_X), **options))


def _is_compiled(call):
  return 'smalti = "kernel"' in call.lower(_X).compile().as_text()


class SettingsTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("plain", False), ("interpret", True), ("interpreter_parameters", pltpu.InterpretParams())
  )
  def test_calls_are_compiled(self, interpret):
    with smalti.enabled():
      call = _doubler(interpret=interpret)
      self.assertTrue(_is_compiled(call))
      assert_equal(call(_X), 2 * _X)

  def test_one_function_follows_the_switch(self):
    call = _doubler(interpret=True)
    for on in False, True, False, True:
      with smalti.enabled() if on else contextlib.nullcontext():
        assert_equal(call(_X), 2 * _X)
        self.assertEqual(_is_compiled(call), on)

  def test_switching_off_drops_the_executable(self):
    call = _doubler()
    with smalti.enabled():
      assert_equal(call(_X), 2 * _X)
    with self.assertRaisesRegex(ValueError, "interpret"):
      call(_X)

  def test_another_chip_gets_another_executable(self):
    def kernel(o_ref):
      o_ref[...] = jnp.full(o_ref.shape, pltpu.get_tpu_info().generation, o_ref.dtype)

    call = jax.jit(pl.pallas_call(kernel, like(_X)))
    for chip, generation in ("tpu-v4", 4), ("tpu-v6e", 6), ("tpu-v4", 4):
      with smalti.enabled(chip):
        self.assertEqual(call()[0, 0], generation)

  def test_kernels_that_differ_only_in_a_constant_are_not_confused(self):
    def filled(number):
      def kernel(o_ref):
        o_ref[...] = jnp.full(o_ref.shape, number, o_ref.dtype)

      return np.asarray(pl.pallas_call(kernel, like(_X))())[0, 0]

    with smalti.enabled():
      for number in np.float32([0.0, -0.0, 1, 1 + 2**-23]):
        self.assertEqual(filled(number).tobytes(), number.tobytes())


class LongSumsTest(harness.TpuTestCase):
  @parameterized.parameters(((4_000_037,), None), ((2000, 2001), None), ((3, 500_001, 2), 1))
  def test_does_not_drift(self, shape, axis):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...].sum(axis)

    x = np.full(shape, 0.1, np.float32)
    got = pl.pallas_call(kernel, like(x.sum(axis)))(x)
    np.testing.assert_allclose(got, x.astype(np.float64).sum(axis), rtol=3e-5)


class ThreadsTest(harness.TpuTestCase):
  def test_results_do_not_depend_on_the_number_of_threads(self):
    def kernel(a_ref, b_ref, o_ref, sums_ref):
      @pl.when(pl.program_id(1) == 0)
      def _():
        o_ref[...], sums_ref[...] = jnp.zeros_like(o_ref), jnp.zeros_like(sums_ref)

      o_ref[...] += jnp.tanh(a_ref[...] @ b_ref[...])
      sums_ref[...] += o_ref[...].sum(1, keepdims=True)

    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((2000, 384), (384, 200)))
    rows = lambda i, k: (i, 0)
    call = pl.pallas_call(
      kernel,
      (like(ramp(2000, 200)), like(ramp(2000, 1))),
      grid=(16, 3),
      in_specs=[
        pl.BlockSpec((128, 128), lambda i, k: (i, k)),
        pl.BlockSpec((128, 200), lambda i, k: (k, 0)),
      ],
      out_specs=(pl.BlockSpec((128, 200), rows), pl.BlockSpec((128, 1), rows)),
    )
    self.addCleanup(runtime.set_max_threads, None)
    results = []
    for threads in 1, 2, 7:
      runtime.set_max_threads(threads)
      results.append(jax.device_get(call(a, b)))
      assert_equal(results[-1], results[0])
    want = sum(np.tanh(x @ y) for x, y in zip(np.split(a, 3, 1), np.split(b, 3)))
    np.testing.assert_allclose(results[0][0], want, atol=1e-4)

  def test_one_long_step_gives_the_same_on_any_number_of_threads(self):
    def kernel(a_ref, b_ref, o_ref):
      o_ref[...] = jax.nn.softmax(a_ref[...] @ b_ref[...] / 16)

    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((503, 301), (301, 405)))
    call = pl.pallas_call(kernel, like(ramp(503, 405)))
    self.addCleanup(runtime.set_max_threads, None)
    runtime.set_max_threads(1)
    alone = np.asarray(call(a, b))
    runtime.set_max_threads(2)
    assert_equal(call(a, b), alone)
    np.testing.assert_allclose(alone, jax.nn.softmax(a @ b / 16), rtol=1e-4)


if __name__ == "__main__":
  absltest.main()
