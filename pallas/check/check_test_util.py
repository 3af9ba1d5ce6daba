"""Small kernels and assertions for the tests of this package."""

import linecache
import os
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti

S = jax.ShapeDtypeStruct
MIB = 1 << 20
SMEM, VMEM, ANY = (pl.BlockSpec(memory_space=s) for s in (pltpu.SMEM, pltpu.VMEM, pl.ANY))


def f32(*shape):
  return S(shape, jnp.float32)


def copy_kernel(x_ref, o_ref):
  o_ref[...] = x_ref[...]


def blocked(x, block, kernel=copy_kernel, *, mode=None, **options):
  """A call that takes `x` a block at a time down its first dimension."""
  spec = pl.BlockSpec(block, lambda i: (i, *[0] * (x.ndim - 1)), pipeline_mode=mode)
  grid = (pl.cdiv(x.shape[0], block[0] or 1),)
  return pl.pallas_call(kernel, x, grid=grid, in_specs=[spec], out_specs=spec, **options)


def check_indexed(kernel, x, out, *, space=VMEM, chip="tpu-v5e", **options):
  """Checks `kernel(i_ref, x_ref, o_ref)`, where `i_ref` holds one run-time integer."""
  call = pl.pallas_call(kernel, out, in_specs=[SMEM, space], **options)
  return smalti.check(call, S((1,), jnp.int32), x, chip=chip)


class TestCase(parameterized.TestCase):
  """Tests Smalti's own verdicts, whether or not libtpu is installed."""

  def setUp(self):
    super().setUp()
    self.enter_context(mock.patch.dict(os.environ, SMALTI_LIBTPU="0", LIBTPU_INIT_ARGS=""))

  def assertFinds(self, report, code, *, at=None, severity="error"):
    """The report has that one diagnostic, on a line that contains `at`; none if `code` is None."""
    found = [(d.severity, d.code) for d in report.diagnostics]
    self.assertEqual(found, [(severity, code)] if code else [], str(report))
    self.assertEqual(report.ok, code is None or severity == "warning")
    if code is None:
      return None
    (diagnostic,) = report.diagnostics
    if at:
      self.assertIn(at, linecache.getline(diagnostic.file, diagnostic.line))
    return diagnostic
