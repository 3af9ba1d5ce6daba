"""What people pass to kernels, and the parts of JAX that they use around them."""

import contextlib
import gc
import io

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.jaxlib_ext import jit
from smalti.tests import harness
from smalti.tests.kernels import assert_equal, check, like, ramp

_X = ramp(16, 128)


def _add(x_ref, y_ref, o_ref):
  o_ref[...] = x_ref[...] + y_ref[...]


def _elementwise(function, **options):
  def kernel(x_ref, o_ref):
    o_ref[...] = function(x_ref[...])

  return pl.pallas_call(kernel, like(_X), **options)


class ArgumentsTest(harness.TpuTestCase):
  def test_numpy_views_and_doubles(self):
    x = _X.T[::2]
    check(_add, (x, x.astype(np.float64)), 2 * x)

  def test_python_scalars(self):
    check(_add, (1.5, 2), np.float32(3.5))

  def test_pytrees_with_holes(self):
    def kernel(tree, nothing, out):
      _add(tree["x"], tree["rest"][1], out["sum"])

    check(kernel, ({"x": _X, "rest": [_X, _X + 1]}, None), {"sum": 2 * _X + 1, "no": None})

  def test_a_donated_array_that_is_also_another_input(self):
    rows, mirrored = (pl.BlockSpec((8, 128), f) for f in (lambda i: (i, 0), lambda i: (1 - i, 0)))
    options = {"in_specs": [rows, mirrored], "out_specs": rows, "input_output_aliases": {0: 0}}
    call = pl.pallas_call(_add, like(_X), grid=2, **options)
    got = jax.jit(lambda x: call(x, x), donate_argnums=0)(jnp.array(_X))
    assert_equal(got, _X + np.roll(_X, 8, 0))

  @parameterized.parameters(int, np.int32, np.int64)
  def test_static_sizes_of_any_integer_type(self, n):
    def kernel(x_ref, o_ref):
      rows = x_ref.reshape(n(2), n(8), n(128))[n(1), pl.ds(n(2), n(4))]
      o_ref[pl.ds(n(0), n(4))] = pltpu.roll(rows, 1, n(1))

    spec = pl.BlockSpec((n(16), n(128)))
    check(kernel, (_X,), np.roll(_X[10:14], 1, 1), in_specs=[spec])


class DebuggingTest(harness.TpuTestCase):
  def test_debug_prints_the_jaxpr_and_the_tile_ir(self):
    with contextlib.redirect_stdout(io.StringIO()) as output:
      _elementwise(jnp.tanh)(_X)
      self.assertEmpty(output.getvalue())
      _elementwise(jnp.tanh, debug=True)(_X)
    self.assertRegex(output.getvalue(), r"(?s)lambda.* tanh .*operand.*tanh")


class ExportTest(harness.TpuTestCase):
  def export(self, call, **options):
    return jax.export.export(jax.jit(call), **options)(_X)

  def test_machine_code_cannot_be_exported(self):
    with self.assertRaisesRegex(smalti.UnsupportedError, r"`jax.export`.*platforms=\['tpu'\]"):
      self.export(_elementwise(jnp.negative))

  def test_for_the_chip(self):
    exported = self.export(_elementwise(jnp.negative), platforms=["tpu"])
    self.assertIn("tpu_custom_call", exported.mlir_module())

  def test_interpreted(self):
    assert_equal(self.export(_elementwise(jnp.negative, interpret=True)).call(_X), -_X)

  def test_with_fallback(self):
    with smalti.enabled(fallback=True), self.assertWarnsRegex(UserWarning, "jax.export"):
      assert_equal(self.export(_elementwise(jnp.negative)).call(_X), -_X)


class MemoryTest(harness.TpuTestCase):
  def test_the_code_of_dropped_kernels_is_unloaded(self):
    def loaded_after(constants):
      for constant in constants:
        assert_equal(_elementwise(lambda x, c=constant: x + c)(_X), _X + constant)
      gc.collect()
      _elementwise(lambda x: x - constant)(_X)  # Loading is what unloads.
      return jit.loaded_count()

    # The most recent kernels stay in any case.
    self.assertGreaterEqual(loaded_after(range(1, 36)), loaded_after(range(36, 42)))


if __name__ == "__main__":
  absltest.main()
