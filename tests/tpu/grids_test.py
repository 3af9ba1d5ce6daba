"""Grids, block specs, prefetched scalars and scratch."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.tests import harness
from smalti.tests.kernels import assert_equal, check, like, ramp, sample

_ROWS = pl.BlockSpec((8, 128), lambda i, *_: (i, 0))
_SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)


def _copy(*refs):
  refs[-1][...] = refs[-2][...]


class GridTest(harness.TpuTestCase):
  def test_program_ids_and_sizes(self):
    def kernel(o_ref):
      i, j = pl.program_id(0), pl.program_id(1)
      o_ref[...] = jnp.full((8, 128), 100 * pl.num_programs(0) + i * pl.num_programs(1) + j)

    want = np.kron(200 + ramp(2, 3, dtype=np.int32), np.ones((8, 128), np.int32))
    check(kernel, [], want, grid=(2, 3), out_specs=pl.BlockSpec((8, 128), lambda i, j: (i, j)))

  @parameterized.parameters("arbitrary", "parallel")
  def test_steps_that_share_scratch_run_in_row_major_order(self, semantics):
    def kernel(o_ref, count_ref):
      i, j = pl.program_id(0), pl.program_id(1)
      count_ref[0] = jnp.where(i + j == 0, 0, count_ref[0] + 1)
      o_ref[...] = jnp.full(o_ref.shape, count_ref[0])

    check(
      kernel,
      [],
      np.kron(ramp(4, 3, dtype=np.int32), np.ones((256, 512), np.int32)),
      grid=(4, 3),
      out_specs=pl.BlockSpec((256, 512), lambda i, j: (i, j)),
      scratch_shapes=[pltpu.SMEM((1,), jnp.int32)],
      compiler_params=pltpu.CompilerParams(dimension_semantics=(semantics,) * 2),
    )

  def test_dynamic_size(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...] + pl.num_programs(0)

    @jax.jit
    def call(steps, x):
      specs = {"in_specs": [_ROWS], "out_specs": _ROWS, "input_output_aliases": {0: 0}}
      return pl.pallas_call(kernel, like(x), grid=(steps,), **specs)(x)

    x = ramp(32, 128)
    for steps in 0, 1, 3, 4:
      assert_equal(call(steps, x), x + steps * (np.arange(32) < 8 * steps)[:, None])

  def test_dynamic_size_of_an_ordered_axis(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = jnp.where(pl.program_id(1) == 0, 0, o_ref[...]) + x_ref[...]

    x, spec = sample((16, 512)), pl.BlockSpec((8, 128), lambda i, k: (i, k))
    want = x[:, :384].reshape(16, 3, 128).sum(1)
    check(kernel, [x], want, grid=(2, jnp.int32(3)), in_specs=[spec], out_specs=_ROWS)

  def test_scratch_accumulates_along_the_inner_axis(self):
    def kernel(a_ref, b_ref, o_ref, total_ref):
      @pl.when(pl.program_id(2) == 0)
      def _():
        total_ref[...] = jnp.zeros_like(total_ref)

      total_ref[...] += a_ref[...] @ b_ref[...]

      @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
      def _():
        o_ref[...] = total_ref[...]

    a, b = sample((256, 384)), sample((384, 256), seed=1)
    maps = lambda i, j, k: (i, k), lambda i, j, k: (k, j), lambda i, j, k: (i, j)
    *in_specs, out_spec = (pl.BlockSpec((128, 128), index_map) for index_map in maps)
    options = {"in_specs": in_specs, "scratch_shapes": [pltpu.VMEM((128, 128), jnp.float32)]}
    check(kernel, [a, b], a @ b, grid=(2, 2, 3), out_specs=out_spec, **options)

  def test_pytrees_of_operands(self):
    def kernel(refs, first_ref, sum_ref):
      first_ref[...] = refs["a"][...]
      sum_ref[...] = refs["a"][...] + refs["b"][0][...]

    a, b = ramp(8, 128), sample((8, 128))
    check(kernel, [{"a": a, "b": [b]}], (a, a + b))


class BlockSpecTest(harness.TpuTestCase):
  def test_squeezed_dimensions(self):
    def kernel(x_ref, o_ref):
      self.assertEqual(x_ref.shape, (8, 128))
      o_ref[...] = x_ref[...]

    x = ramp(2, 3, 8, 128)
    source = pl.BlockSpec((None, pl.Squeezed(), 8, 128), lambda i, j: (i, j, 0, 0))
    target = pl.BlockSpec((None, None, 8, 128), lambda i, j: (j, i, 0, 0))
    check(kernel, [x], x.swapaxes(0, 1), grid=(2, 3), in_specs=[source], out_specs=target)

  @parameterized.parameters(((21, 270), np.float32), ((3, 5), np.int32), ((40, 129), jnp.bfloat16))
  def test_edge_blocks_drop_what_overhangs(self, shape, dtype):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...] + pl.program_id(1).astype(dtype)

    x, spec = sample(shape, dtype), pl.BlockSpec((16, 128), lambda i, j: (i, j))
    want = x + (np.arange(shape[1]) // 128).astype(dtype)
    grid = pl.cdiv(shape[0], 16), pl.cdiv(shape[1], 128)
    check(kernel, [x], want, grid=grid, in_specs=[spec], out_specs=spec)

  def test_an_edge_block_accumulates(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = jnp.where(pl.program_id(1) == 0, 0, o_ref[...]) + x_ref[...]

    x, spec = sample((3, 13, 128)), pl.BlockSpec((None, 8, 128), lambda i, k: (k, i, 0))
    check(kernel, [x], x.sum(0), grid=(2, 3), in_specs=[spec], out_specs=_ROWS)

  def test_overlapping_element_windows(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[:8] + x_ref[8:]

    x = ramp(40, 128)
    spec = pl.BlockSpec((pl.Element(16), pl.Element(128)), lambda i: (8 * i, 0))
    check(kernel, [x], x[:-8] + x[8:], grid=(4,), in_specs=[spec], out_specs=_ROWS)

  @harness.virtual_only
  def test_element_windows_that_lie_in_their_padding(self):
    spec = pl.BlockSpec((pl.Element(4, (9, 10)),), lambda i: (4 * i,))
    x = ramp(5)
    check(_copy, [x], x, grid=(6,), in_specs=[spec], out_specs=spec)

  def test_index_maps_read_prefetched_scalars(self):
    x, sources, targets = ramp(32, 128), np.int32([3, 0, 0]), np.int32([1, 2, 0])
    spec = pltpu.PrefetchScalarGridSpec(
      num_scalar_prefetch=2,
      grid=(3,),
      in_specs=[pl.BlockSpec((8, 128), lambda i, sources, _: (sources[i], 0))],
      out_specs=pl.BlockSpec((8, 128), lambda i, _, targets: (targets[i], 0)),
    )
    want = x.reshape(4, 8, 128)[sources[np.argsort(targets)]].reshape(24, 128)
    check(_copy, [sources, targets, x], want, grid_spec=spec)

  def test_prefetched_scalars_group_steps_on_one_output_block(self):
    def kernel(groups_ref, x_ref, o_ref):
      i = pl.program_id(0)
      starts = (i == 0) | (groups_ref[jnp.maximum(i - 1, 0)] != groups_ref[i])
      o_ref[...] = jnp.where(starts, 0, o_ref[...]) + x_ref[...]

    x, groups = sample((5, 8, 128)), np.int32([0, 0, 1, 1, 1])
    spec = pltpu.PrefetchScalarGridSpec(
      num_scalar_prefetch=1,
      grid=(5,),
      in_specs=[_ROWS],
      out_specs=pl.BlockSpec((8, 128), lambda i, groups: (groups[i], 0)),
    )
    check(kernel, [groups, x.reshape(40, 128)], np.r_[x[:2].sum(0), x[2:].sum(0)], grid_spec=spec)

  def test_scalar_memory(self):
    def kernel(x_ref, o_ref):
      o_ref[pl.program_id(0)] = 2 * x_ref[1, 2 - pl.program_id(0)]

    x = ramp(2, 3, dtype=np.int32)
    check(kernel, [x], 2 * x[1, ::-1], grid=(3,), in_specs=[_SMEM], out_specs=_SMEM)


@harness.virtual_only  # JAX's lowering for a TPU takes a `BoundedSlice` in `emit_pipeline` alone.
class BoundedSliceTest(harness.TpuTestCase):
  x = np.arange(20 * 128, dtype=np.float32).reshape(20, 128)

  def call(self, source, target, **options):
    def kernel(x_ref, o_ref):
      self.assertEqual((x_ref.shape, o_ref.shape), ((8, 128), (8, 128)))
      o_ref[...] = x_ref[...] + 1

    specs = [
      pl.BlockSpec((pl.BoundedSlice(8), 128), lambda i, f=f: (f(i), 0)) for f in (source, target)
    ]
    shape = jax.ShapeDtypeStruct((16, 128), np.float32)
    call = pl.pallas_call(kernel, shape, grid=2, in_specs=specs[:1], out_specs=specs[1], **options)
    return np.asarray(call(self.x))

  def test_whole_slices(self):
    for options in {}, {"interpret": True}:
      got = self.call(lambda i: pl.ds(4, 8), lambda i: pl.ds(8 * i, 8), **options)
      np.testing.assert_array_equal(got, np.tile(self.x[4:12] + 1, (2, 1)))
    got = self.call(lambda i: pl.ds(3 + 9 * i, 8), lambda i: pl.ds(8 * i, 8))
    np.testing.assert_array_equal(got, self.x[np.r_[3:11, 12:20]] + 1)

  def test_the_rest_of_a_short_slice_is_undefined_and_is_not_written_back(self):
    got = self.call(lambda i: pl.ds(5 * i, 5), lambda i: pl.ds(10 - 6 * i, 6))
    np.testing.assert_array_equal(got[np.r_[10:15, 4:9]], self.x[:10] + 1)
    self.assertTrue(np.isnan(got[[9, 15]]).all())

  def test_refusals(self):
    with self.assertRaisesRegex(smalti.UnsupportedError, "BoundedSlice.*static size"):
      self.call(lambda i: pl.ds(0, i + 1), lambda i: pl.ds(0, 8))
    with self.assertRaisesRegex(ValueError, r"grids_test.py:\d+ gives 9 elements"):
      self.call(lambda i: pl.ds(0, 9), lambda i: pl.ds(0, 8))


if __name__ == "__main__":
  absltest.main()
