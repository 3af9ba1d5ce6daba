"""What the tests of SparseCore share."""

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

import smalti
from smalti.tests import harness

DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR
BY_HAND = pltpu.CompilerParams(needs_layout_passes=False)  # Each vector is one register.


def vectors(cores=1, subcores=1):
  return plsc.VectorSubcoreMesh(
    core_axis_name="core", subcore_axis_name="subcore", num_cores=cores, num_subcores=subcores
  )


def scalars(cores=1):
  return plsc.ScalarSubcoreMesh(axis_name="core", num_cores=cores)


def shaped(tree):
  return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def vmem(x):
  return pltpu.VMEM(x.shape, x.dtype)


def in_vmem(body, results, params=BY_HAND):
  """A function that runs `body` on one vector subcore, with its arguments and results in VMEM."""
  outputs = jax.tree.leaves(shaped(results))

  def call(*args):
    def kernel(*refs):
      far, near = refs[: len(refs) // 2], refs[len(refs) // 2 :]
      pltpu.sync_copy(far[: len(args)], near[: len(args)])
      body(*near)
      pltpu.sync_copy(near[len(args) :], far[len(args) :])

    scratch = [vmem(x) for x in (*args, *outputs)]
    run = pl.kernel(kernel, outputs, mesh=vectors(), scratch_types=scratch, compiler_params=params)
    return jax.tree.unflatten(jax.tree.structure(results), run(*args))

  return call


class SparseCoreTestCase(harness.TpuTestCase):
  chip = "tpu-7x"

  @property
  def lanes(self):
    return plsc.get_sparse_core_info().num_lanes

  def assert_gives(self, want, function, *args, sanitized=True):
    """JAX's own lowering and `check` take it, and it gives `want`, under the sanitizer too."""
    results = [jax.jit(function)(*args)]
    if not harness.ON_HARDWARE:
      report = smalti.check(function, *args, chip=self.chip)
      self.assertTrue(report.ok, report)
      if sanitized:
        with smalti.enabled(self.chip, sanitize=True):
          results.append(jax.block_until_ready(jax.jit(function)(*args)))
    for got in results:
      jax.tree.map(np.testing.assert_array_equal, got, want)

  def assert_fails(self, pattern, function, *args, sanitize=False):
    with smalti.enabled(self.chip, sanitize=sanitize):
      with self.assertRaisesRegex(jax.errors.JaxRuntimeError, pattern):
        jax.block_until_ready(jax.jit(lambda *xs: function(*xs))(*args))
