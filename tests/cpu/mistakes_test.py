"""Arguments that JAX lets through, though no backend could use them: each error names its line."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.kernels import like, ramp

pltriton = releases.Module("pltriton")

_X = ramp(16, 128, dtype=np.int32)

# What a kernel does with a ref like `_X` and a semaphore, and what it is then told.
_MISTAKES = {
  "slice_start": (lambda x, _: x[pl.ds(x[0, :2], 2)], r"`start` at HERE must be a scalar"),
  "slice_size": (lambda x, _: x[pl.ds(3, -1)], r"slice at HERE has the negative size -1"),
  "shift": (lambda x, _: pltpu.roll(x[...], x[0], 1), r"`shift` at HERE must be a scalar"),
  "seed": (lambda x, _: pltpu.prng_seed(x[...]), r"`seed` at HERE .* not i32\[16,128\]"),
  "signal": (lambda x, s: pl.semaphore_signal(s, x[0]), r"`inc` at HERE must be a scalar"),
  "wait": (lambda x, s: pl.semaphore_wait(s, x[0]), r"`value` at HERE must be a scalar"),
  "peer": (lambda x, s: pl.semaphore_signal(s, device_id=x[0]), r"`device_id` at HERE must be"),
  "mask_type": (lambda x, _: pltpu.store(x, x[...], mask=x[...]), r"`mask` at HERE must be bool"),
  "mask_shape": (
    lambda x, _: pltpu.store(x, x[...], mask=x[:3] > 0),
    r"`mask` at HERE is bool\[3,128\], which does not broadcast to \(16, 128\)",
  ),
  "other": (
    lambda x, _: pltriton.load(x, mask=x[...] > 0, other=x[0, :5]),
    r"`other` at HERE is i32\[5\]",
  ),
}


def _copy(x_ref, o_ref):
  o_ref[...] = x_ref[...]


def _at(function, pattern):
  return pattern.replace("HERE", rf"\S*mistakes_test.py:{function.__code__.co_firstlineno}\b")


class MistakesTest(harness.TpuTestCase):
  @parameterized.named_parameters((name, *case) for name, case in _MISTAKES.items())
  def test_in_the_body(self, mistake, message):
    def kernel(x_ref, o_ref, semaphore):
      result = mistake(x_ref, semaphore)
      o_ref[0, 0] = 0 if result is None else result.sum()  # JAX drops what is not used.

    call = pl.pallas_call(kernel, like(_X), scratch_shapes=[pltpu.SemaphoreType.REGULAR])
    with self.assertRaisesRegex(ValueError, _at(mistake, message)):
      call(_X)

  @parameterized.parameters(
    (lambda x: pl.pallas_call(_copy, like(x))(x), "cannot launch another"),
    (lambda x: jax.lax.psum(x, "devices"), "belongs outside the kernel"),
  )
  def test_what_belongs_outside_a_kernel(self, function, advice):
    def kernel(x_ref, o_ref):
      o_ref[...] = function(x_ref[...])

    mesh = jax.sharding.Mesh(jax.devices()[:1], ("devices",))
    call = pl.pallas_call(kernel, like(_X))
    call = jax.shard_map(call, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    with self.assertRaisesRegex(smalti.UnsupportedError, _at(function, f"at HERE: .*{advice}")):
      jax.jit(call)(_X)

  def test_grid(self):
    for size, complaint in (-2, "a negative size"), (jnp.array([2]), "an array as a size"):
      with self.assertRaisesRegex(ValueError, _at(_copy, f"`_copy` at HERE has {complaint}")):
        pl.pallas_call(_copy, like(_X), grid=(size,))(_X)

  def test_minus_one_for_a_whole_dimension(self):
    spec = pl.BlockSpec((-1, 128), lambda i: (0, 0))
    with self.assertRaisesRegex(ValueError, r"`x_ref` at .* \(-1, 128\).* array's own size"):
      pl.pallas_call(_copy, like(_X), grid=1, in_specs=[spec], out_specs=spec)(_X)

  def test_an_index_map_that_counts_elements(self):
    spec = pl.BlockSpec((8, 128), lambda i: (8 * i, 0))
    with self.assertRaisesRegex(jax.errors.JaxRuntimeError, "elements in place of blocks"):
      np.asarray(pl.pallas_call(_copy, like(_X), grid=2, in_specs=[spec], out_specs=spec)(_X))


class GpuMistakesTest(harness.GpuTestCase):
  def test_a_predicate_for_each_element(self):
    def kernel(x_ref, o_ref, smem):
      plgpu.copy_smem_to_gmem(smem, o_ref, predicate=x_ref[0] > 0)

    call = plgpu.kernel(kernel, out_type=like(_X), scratch_types=[plgpu.SMEM(_X.shape, _X.dtype)])
    with self.assertRaisesRegex(ValueError, "`predicate` at .*mistakes_test.py.* must be a scalar"):
      call(_X)


if __name__ == "__main__":
  absltest.main()
