"""Indexing refs, masked accesses, and the order of reads and writes."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from smalti.tests import harness
from smalti.tests.kernels import check, ramp, sample

_SMEM, _VMEM = (pl.BlockSpec(memory_space=space) for space in (pltpu.SMEM, pltpu.VMEM))

# Of a ref of shape (3, 32, 128): an index, given a 2 that is not known statically, and NumPy's.
_INDICES = {
  "static": (lambda two: np.s_[1, 8:24], np.s_[1, 8:24]),
  "from_the_end": (lambda two: np.s_[2, -8:], np.s_[2, -8:]),
  "ellipsis": (lambda two: np.s_[..., 8:16, :], np.s_[:, 8:16]),
  "dynamic": (lambda two: np.s_[two, pl.ds(pl.multiple_of(8 * two, 8), 8)], np.s_[2, 16:24]),
  "unaligned": (lambda two: np.s_[:1, pl.ds(two + 1, 5)], np.s_[:1, 3:8]),
  "strided": (lambda two: np.s_[0, pl.ds(two, 8, stride=3)], np.s_[0, 2:24:3]),
}


class IndexingTest(harness.TpuTestCase):
  def _check_load_and_store(self, index, numpy_index):
    def kernel(two_ref, x_ref, part_ref, o_ref):
      part_ref[...] = x_ref[index(two_ref[0])]
      o_ref[...] = x_ref[...]
      o_ref[index(two_ref[0])] = -part_ref[...]

    x, want = ramp(3, 32, 128), ramp(3, 32, 128)
    want[numpy_index] *= -1
    check(kernel, [np.int32([2]), x], (x[numpy_index], want), in_specs=[_SMEM, _VMEM])

  @parameterized.named_parameters((name, *pair) for name, pair in _INDICES.items())
  def test_slices(self, index, numpy_index):
    self._check_load_and_store(index, numpy_index)

  @parameterized.named_parameters(
    ("column", lambda two: np.s_[:, :, two], np.s_[:, :, 2]),
    ("element", lambda two: np.s_[two, two, two], np.s_[2, 2, 2]),
    ("array", lambda two: np.s_[:, jnp.arange(4) * two], np.s_[:, [0, 2, 4, 6]]),
    (
      "arrays_apart",
      lambda two: np.s_[jnp.arange(2), :, jnp.arange(2) + two],
      np.s_[[0, 1], :, [2, 3]],
    ),
    ("array_and_scalar", lambda two: np.s_[two, :, jnp.arange(2)], np.s_[2, :, [0, 1]]),
    (
      "outer_product",
      lambda two: np.s_[:, jnp.arange(2)[:, None], jnp.arange(3) * two],
      np.s_[:, [[0], [1]], [0, 2, 4]],
    ),
    ("nothing", lambda two: np.s_[:, 5:5], np.s_[:, 5:5]),
  )
  @harness.virtual_only
  def test_what_a_chip_cannot_index(self, index, numpy_index):
    self._check_load_and_store(index, numpy_index)

  def test_views_of_views(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref.at[1:].at[1, 8:].at[8:24][8:]

    x = ramp(3, 32, 128)
    check(kernel, [x], x[2, 24:])

  def test_a_reshaped_block_of_a_wider_array(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref.reshape(16, 128)[4:12]

    x, spec = ramp(2, 16, 256), pl.BlockSpec((2, 8, 128), lambda: (0, 1, 1))
    check(kernel, [x], x[:, 8:, 128:].reshape(16, 128)[4:12], in_specs=[spec])


class MaskTest(harness.TpuTestCase):
  @parameterized.parameters(
    ((1300,), np.s_[3:1203]), ((16, 256), np.s_[3:14, :]), ((2, 8, 128), np.s_[1:])
  )
  def test_masked_store_at_an_offset(self, shape, window):
    def kernel(x_ref, o_ref):
      o_ref[...] = jnp.full(shape, 9.0)
      pltpu.store(o_ref.at[window], x_ref[...], mask=x_ref[...] > 0)

    want = np.full(shape, 9, np.float32)
    x = sample(want[window].shape)
    want[window] = np.where(x > 0, x, 9)
    check(kernel, [x], want)

  @harness.virtual_only
  def test_a_mask_may_cover_an_overhang(self):
    def kernel(x_ref, o_ref):
      window = pl.ds(8 * pl.program_id(0), 8)
      inside = window.start + jnp.arange(8) < 13
      x = pltpu.load(x_ref.at[window], mask=inside)
      pltpu.store(o_ref.at[window], x + x.sum(where=inside), mask=inside)

    x = ramp(13)
    check(kernel, [x], np.r_[x[:8] + x[:8].sum(), x[8:] + x[8:].sum()], grid=(2,))


class OrderTest(harness.TpuTestCase):
  def test_a_loaded_value_outlives_stores_to_its_ref(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...]
      old = o_ref[...]
      o_ref[...] = old.T * 2
      o_ref[:-1] = o_ref[1:] - old[1:]

    x = ramp(128, 128)
    check(kernel, [x], np.r_[2 * x.T[1:] - x[1:], 2 * x.T[-1:]])

  def test_a_loaded_value_outlives_later_trips_of_a_loop(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...]
      old = o_ref[...]

      @pl.loop(0, 3)
      def _(_):
        o_ref[...] += old

    check(kernel, [ramp(8, 128)], 4 * ramp(8, 128))

  def test_a_dot_overwrites_its_own_operands(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...]
      o_ref[...] += o_ref[...] @ o_ref[...]

    x = sample((128, 128))
    check(kernel, [x], x + x @ x)

  def test_swap_and_add_update(self):
    def kernel(x_ref, old_ref, o_ref):
      o_ref[...] = x_ref[...]
      old_ref[...] = jax.ref.swap(o_ref, np.s_[:8], x_ref[8:])
      jax.ref.addupdate(o_ref, np.s_[8:], old_ref[...])

    x = ramp(16, 128)
    check(kernel, [x], (x[:8], np.r_[x[8:], x[8:] + x[:8]]))

  def test_scoped_buffers_are_distinct(self):
    def kernel(x_ref, o_ref):
      def body(a_ref, b_ref):
        a_ref[...], b_ref[...] = x_ref[...], -x_ref[...]
        return a_ref[...] - b_ref[...]

      buffer = pltpu.VMEM((8, 128), jnp.float32)
      o_ref[...] = pl.run_scoped(body, buffer, buffer) + pl.run_scoped(body, buffer, buffer)

    check(kernel, [ramp(8, 128)], 4 * ramp(8, 128))


if __name__ == "__main__":
  absltest.main()
