"""Where a GPU's addresses show: copies that overhang or are misaligned, tiles and swizzles."""

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import smalti
from smalti.pallas.compat import interpreters
from smalti.pallas.compat import mosaic_gpu_test_util as any_gpu
from smalti.tests import harness
from smalti.tests.gpu.kernels import LANE, WARPGROUP, agrees, fetch, kernel, put, ramp, swizzled


def window(ref, sizes, at):
  """A size of None is a scalar index."""
  return ref.at[tuple(at[d] if n is None else pl.ds(at[d], n) for d, n in enumerate(sizes))]


def store_ones(shape, sizes, starts, smem=plgpu.SMEM, semantics=LANE, **options):
  def body(ones, at, out, smem, barrier):
    out[...] = jnp.zeros_like(out)
    fetch(ones, smem, barrier)
    put(smem, window(out, sizes, at), **options)

  ones = np.ones([n for n in sizes if n], np.float32)
  f = kernel(body, ramp(*shape), smem(ones.shape, ones.dtype), plgpu.Barrier(), semantics=semantics)
  return np.asarray(f(ones, np.int32(starts)))


def load(x, sizes, starts, smem=plgpu.SMEM, **options):
  def body(x, at, out, smem, barrier):
    fetch(window(x, sizes, at), smem, barrier, **options)
    put(smem, out)

  like = ramp(*[n for n in sizes if n])
  f = kernel(body, like, smem(like.shape, like.dtype), plgpu.Barrier())
  return np.asarray(f(x, np.int32(starts)))


def tiled(shape, dtype):
  return swizzled(*shape, dtype=dtype)


class StoreTest(harness.GpuTestCase):
  @parameterized.named_parameters(
    ("last_row", (8, 64), (None, 32), (7, 48), {}),
    ("rows_past_the_end", (8, 64), (4, 64), (6, 0), {}),
    ("rows_apart", (8, 64), (2, 32), (2, 48), {}),
    ("reduction", (8, 64), (None, 32), (2, 48), {"reduction_op": "add"}),
    ("swizzled", (2, 64, 32), (None, 64, 32), (0, 48, 0), {"smem": tiled}),
  )
  def test_the_overhang_is_dropped(self, shape, sizes, starts, options):
    want = np.zeros(shape, np.float32)
    want[tuple(slice(start, start + (n or 1)) for start, n in zip(starts, sizes))] = 1
    np.testing.assert_array_equal(store_ones(shape, sizes, starts, **options), want)

  @parameterized.named_parameters(
    ("row", (8, 64), (None, 32), (2, 48), r"\[2:3, 48:80\]", LANE),
    ("plane", (2, 8, 64), (None, 8, 64), (0, 6, 0), r"\[0:1, 6:14, 0:64\]", WARPGROUP),
    ("shifted_rows", (8, 64), (2, 64), (2, 16), r"\[2:4, 16:80\]", LANE),
    ("before_a_row", (8, 64), (1, 32), (2, -16), r"\[2:3, -16:16\]", LANE),
    ("wholly_outside", (8, 64), (None, 32), (2, 64), r"\[2:3, 64:96\]", LANE),
  )
  @harness.virtual_only
  def test_a_bulk_copy_that_would_spill_is_an_error(self, shape, sizes, starts, place, semantics):
    with self.assertRaisesRegex(Exception, f"out of bounds copy to `out`: {place}.*next row"):
      store_ones(shape, sizes, starts, semantics=semantics)

  def test_jax_swizzles_what_it_has_in_tiles_and_so_clips(self):
    def body(x, out, smem):
      out[...] = jnp.zeros_like(out)
      smem[...] = any_gpu.load(x, layout=plgpu.Layout.WGMMA, optimized=False)
      put(smem, out.at[0, pl.ds(lax.axis_index("x") * 64 + 32, 64)])

    x, want = ramp(64, 32), np.zeros((2, 64, 32), np.float32)
    want[0, 32:] = x[:32]
    agrees(kernel(body, want, plgpu.SMEM.like(x), grid={"x": 1}, semantics=WARPGROUP), want, x)

  @harness.virtual_only
  def test_a_tensor_copy_may_not_start_before_its_array(self):
    with self.assertRaisesRegex(Exception, "out of bounds copy to `out`: index -1 in dimension 0"):
      store_ones((8, 64), (2, 32), (-1, 0))

  def test_the_index_of_a_dimension_of_size_one_is_dropped(self):
    self.assertEqual(store_ones((1, 8, 64), (None, 4, 32), (1, 0, 0)).sum(), 128)
    x = ramp(1, 8, 64)
    np.testing.assert_array_equal(load(x, (None, 4, 32), (1, 0, 0)), x[0, :4, :32])


@harness.virtual_only
class UndefinedTest(harness.GpuTestCase):
  def test_an_overhang_that_is_not_filled_is_poison(self):
    x, options = ramp(8, 64), {"oob_mode": plgpu.OOBFillMode.UNDEFINED}
    want = np.pad(x[6:, 48:], ((0, 2), (0, 16)), constant_values=np.nan)
    np.testing.assert_array_equal(load(x, (4, 32), (6, 48), **options), want)
    with smalti.enabled(self.chip, sanitize=True):
      np.testing.assert_array_equal(load(x, (4, 32), (4, 32), **options), x[4:, 32:])
      with self.assertRaisesRegex(Exception, "uninitialized.*the overhang of a copy"):
        load(x, (4, 32), (6, 48), **options)

  @parameterized.parameters(
    ((2, 1), plgpu.SMEM, "its last dimension starts at 1.*16 bytes"),
    ((3, 0), tiled, "it starts at 3, where SMEM's tiles have the size 8"),
    ((0, 4), tiled, "it starts at 4, where SMEM's tiles have the size 32"),
  )
  def test_a_misaligned_copy_is_an_error(self, starts, smem, message):
    with self.assertRaisesRegex(Exception, f"misaligned copy from `x`: {message}"):
      load(ramp(128, 64), (8, 32), starts, smem)
    with self.assertRaisesRegex(Exception, f"misaligned copy to `out`: {message}"):
      store_ones((128, 64), (8, 32), starts, smem)

  def test_a_slice_of_tiled_memory_starts_at_a_tile(self):
    def body(x, at, out, smem, barrier):
      fetch(x, smem, barrier)
      put(smem.at[pl.ds(at[0], 8)], out)

    x = ramp(64, 32)
    f = kernel(body, x[:8], tiled(x.shape, x.dtype), plgpu.Barrier())
    agrees(f, x[16:24], x, np.int32([16]))
    with self.assertRaisesRegex(Exception, "misaligned slice of .*`smem`: it starts at 3"):
      np.asarray(f(x, np.int32([3])))


def as_on_the_chip(x, swizzle):
  """The bytes of `x` in tiles of 8 rows, where each row permutes its chunks of 16 bytes."""
  chunks = x.view(np.uint8).reshape(-1, 8, x[0].nbytes // swizzle, swizzle // 16, 16)
  tiles = chunks.transpose(0, 2, 1, 3, 4)
  row, chunk = np.ogrid[:8, : swizzle // 16]
  return tiles[:, :, row, chunk ^ row // (128 // swizzle)].ravel()


class UnionTest(harness.GpuTestCase):
  @parameterized.product(swizzle=(32, 64, 128), plain_size=(1024, 4096))
  def test_a_plain_member_sees_tiles_and_swizzle(self, swizzle, plain_size):
    x = ramp(16, 128, dtype=np.uint32)
    want = as_on_the_chip(x, swizzle).view(np.uint32)[:plain_size]

    def body(x, out, union, barrier):
      fetch(x, union[0], barrier)
      out[...] = union[1][: want.size]

    members = swizzled(16, 128, dtype=x.dtype, swizzle=swizzle), plgpu.SMEM((plain_size,), x.dtype)
    agrees(kernel(body, want, plgpu.RefUnion(*members), plgpu.Barrier()), want, x)

  def test_tiled_members_see_each_other(self):
    x = ramp(2, 16, 128, dtype=np.uint16)
    order = as_on_the_chip(ramp(32, 64, dtype=np.uint32), 128).view(np.uint32)
    want = np.empty(order.size, np.uint32)
    want[order] = np.concatenate([as_on_the_chip(x[0], 64), as_on_the_chip(x[1], 128)]).view("u4")
    want = want.reshape(32, 64)

    def body(x, out, back, union, barrier):
      halves, whole = union
      for i, half in enumerate(halves):
        fetch(x.at[i], half, barrier)
      put(whole, out)
      fetch(out, whole, barrier)
      put(halves[0], back)

    halves = [swizzled(16, 128, dtype=x.dtype, swizzle=swizzle) for swizzle in (64, 128)]
    union = plgpu.RefUnion(halves, swizzled(32, 64, dtype=np.uint32))
    agrees(kernel(body, (want, x[0]), union, plgpu.Barrier()), (want, x[0]), x)

  @parameterized.parameters(False, True)
  @harness.virtual_only
  def test_a_member_whose_swizzle_jax_infers_shows_no_others_bits(self, same):
    def body(x, out, union):
      union[0][...] = any_gpu.load(x, layout=plgpu.Layout.WGMMA, optimized=False)
      put(union[0] if same else union[1], out)

    x = ramp(64, 32)
    f = kernel(body, x, plgpu.RefUnion(*[plgpu.SMEM.like(x)] * 2), semantics=WARPGROUP)
    if same:
      return agrees(f, x, x)
    with self.assertRaisesRegex(smalti.UnsupportedError, "member that nothing writes.*transforms"):
      f(x)

  @harness.virtual_only
  def test_nor_does_a_member_of_tmem_that_is_kept_apart(self):
    def body(x, out, union):
      plgpu.async_store_tmem(union[0], x[...])
      out[...] = plgpu.async_load_tmem(union[1])

    x = ramp(128, 32)
    union = plgpu.RefUnion(plgpu.TMEM.like(x), plgpu.TMEM((64, 64), x.dtype))
    with self.assertRaisesRegex(smalti.UnsupportedError, "member that nothing writes"):
      kernel(body, ramp(64, 64), union)(x)


class InterpreterTest(harness.GpuTestCase):
  @harness.virtual_only
  def test_a_scope_may_name_cluster_axes_and_each_block_has_its_own(self):
    def body(x, out):
      block, me = lax.axis_index("c"), lax.axis_index("wg")

      def swap(smem, barrier):
        smem[me] = x[block, me]
        any_gpu.barrier_arrive_and_wait(barrier)
        out[block, me] = smem[1 - me]

      scratch = plgpu.SMEM((2, 128), np.float32), plgpu.Barrier(num_arrivals=2)
      pl.run_scoped(swap, *scratch, collective_axes=("c", "wg"))

    x, axes = ramp(2, 2, 128), {"cluster": {"c": 2}, "threads": {"wg": 2}}
    f = kernel(body, x, interpret=interpreters.gpu_parameters(), **axes)
    agrees(f, x[:, ::-1], x, portable=False)
    with self.assertRaisesRegex(smalti.UnsupportedError, "only the warpgroups of one block"):
      kernel(body, x, **axes)(x)


if __name__ == "__main__":
  absltest.main()
