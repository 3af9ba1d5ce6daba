"""Tests that the sanitizer is never silently off because a real accelerator takes the kernel."""

from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl

import smalti
from smalti.pallas.integration import virtual_chip

X = np.ones((8, 128), np.float32)


def double(x_ref, o_ref):
  o_ref[...] = 2 * x_ref[...]


def call(interpret=False):
  return jax.jit(
    pl.pallas_call(double, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=interpret)
  )


def lower_for_tpu(f):
  return f.trace(X).lower(lowering_platforms=("tpu",)).as_text()


def on_a_tpu_host():
  return mock.patch.object(virtual_chip, "real_platform", return_value="tpu")


class AcceleratorsTest(parameterized.TestCase):
  @parameterized.parameters(False, True)
  def test_sanitized_kernel_is_refused(self, interpret):
    with smalti.enabled(sanitize=True), on_a_tpu_host():
      with self.assertRaisesRegex(RuntimeError, "`double` at .*real TPU.*JAX_PLATFORMS=cpu"):
        lower_for_tpu(call(interpret))

  def test_plain_kernel_is_left_to_jax(self):
    with smalti.enabled("tpu-v5e"), on_a_tpu_host():
      self.assertIn("tpu_custom_call", lower_for_tpu(call()))

  def test_lowering_that_does_not_run_is_allowed(self):
    with smalti.enabled("tpu-v5e", sanitize=True):
      self.assertIn("tpu_custom_call", lower_for_tpu(call()))
      with on_a_tpu_host():
        exported = jax.export.export(call(), platforms=["tpu"])(X)
    self.assertIn("tpu_custom_call", exported.mlir_module())


if __name__ == "__main__":
  absltest.main()
