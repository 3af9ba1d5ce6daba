"""The tensor cores of Hopper and Blackwell, and TMEM."""

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from smalti.pallas.compat import mosaic_gpu_test_util as any_gpu
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.gpu.kernels import (
  LANE,
  WARPGROUP,
  agrees,
  fetch,
  kernel,
  product,
  ramp,
  small,
  swizzled,
)

WGMMA, TCGEN05 = plgpu.Layout.WGMMA, plgpu.Layout.TCGEN05
E8M0, E4M3, E2M1 = jnp.float8_e8m0fnu, jnp.float8_e4m3fn, jnp.float4_e2m1fn


class HopperTest(harness.GpuTestCase):
  @parameterized.parameters(
    (np.float16, np.float32, WARPGROUP),
    (np.float16, np.float16, LANE),
    (jnp.bfloat16, np.float32, LANE),
    (np.float32, np.float32, LANE),
    (E4M3, np.float32, LANE),
    (np.int8, np.int32, LANE),
  )
  def test_wgmma(self, dtype, wide, semantics):
    a, b = small(0, 64, 128, dtype=dtype), small(1, 32, 128, dtype=dtype)

    def body(a, b, out, a_smem, b_smem, barrier):
      fetch(a, a_smem, barrier)
      fetch(b, b_smem, barrier)

      def twice(acc):
        for _ in range(2):
          plgpu.wgmma(acc, a_smem, b_smem.transpose((1, 0)))
        return acc[...]

      any_gpu.store(out, pl.run_scoped(twice, plgpu.ACC((64, 32), wide)), optimized=False)

    want = 2 * product(a, b.T).astype(wide)
    scratch = *(swizzled(*x.shape, dtype=dtype) for x in (a, b)), plgpu.Barrier()
    agrees(kernel(body, want, *scratch, semantics=semantics), want, a, b)

  def test_registers_into_part_of_a_given_accumulator(self):
    a, b, c = small(0, 64, 64), small(1, 64, 64), small(2, 64, 128, dtype=np.float32)

    def body(a, b, c, out, b_smem, barrier):
      fetch(b, b_smem, barrier)
      a, c = (any_gpu.load(x, layout=WGMMA, optimized=False) for x in (a, c))

      def update(acc):
        acc[...] = acc[...] * 2
        plgpu.wgmma(acc.at[:, 64:], a, b_smem)

      any_gpu.store(out, pl.run_state(update)(plgpu.ACC.init(c)), optimized=False)

    want = 2 * c + np.pad(product(a, b), ((0, 0), (64, 0)))
    agrees(kernel(body, want, swizzled(64, 64), plgpu.Barrier()), want, a, b, c)

  @parameterized.parameters((np.float16, np.float32), (np.int8, np.int32))
  @releases.needs("plgpu.mma")
  def test_mma(self, dtype, wide):
    a, b = small(0, 64, 32, dtype=dtype), small(1, 16, 32, dtype=dtype)
    c = small(2, 64, 16, dtype=wide)

    def body(a, b, c, out):
      layouts = plgpu.Layout.MMA_ACC, plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS
      refs = c, a, b.transpose((1, 0))
      xs = (any_gpu.load(x, layout=kind(dtype), optimized=False) for x, kind in zip(refs, layouts))
      any_gpu.store(out, plgpu.mma(*xs), optimized=False)

    agrees(kernel(body, c), c + product(a, b.T), a, b, c)


def unload(tmem, out):
  any_gpu.store(out, plgpu.async_load_tmem(tmem), optimized=False)


def tiled_scales(scales):
  """The order in which `async_copy_scales_to_tmem` documents that it wants them."""
  rows, k = scales.shape
  digits = scales.reshape(rows // 128, 4, 32, k // 4, 4)
  return digits.transpose(0, 3, 2, 1, 4).reshape(rows // 128, k // 4, 32, 16)


class BlackwellTest(harness.GpuTestCase):
  chip = "b200"
  barriers = plgpu.Barrier(), plgpu.Barrier(orders_tensor_core=True)

  @parameterized.parameters((LANE, "smem"), (WARPGROUP, "smem"), (LANE, "tmem"))
  def test_accumulates_unless_told_not_to(self, semantics, lhs_in):
    a, b = small(0, 128, 64), small(1, 64, 64)

    def body(a, b, out, a_smem, b_smem, a_tmem, acc, arrived, done):
      fetch(a, a_smem, arrived)
      fetch(b, b_smem, arrived)
      plgpu.async_copy_smem_to_tmem(a_smem, a_tmem)

      @pl.loop(0, 4)
      def _(i):
        plgpu.tcgen05_mma(
          acc, a_smem if lhs_in == "smem" else a_tmem, b_smem, accumulate=i % 2 == 1
        )

      plgpu.tcgen05_commit_arrive(done)
      plgpu.barrier_wait(done)
      unload(acc, out)

    want = 2 * product(a, b)
    tmem = plgpu.TMEM(a.shape, a.dtype, packed=True), plgpu.TMEM.like(want)
    scratch = swizzled(128, 64), swizzled(64, 64), *tmem, *self.barriers
    agrees(kernel(body, want, *scratch, semantics=semantics), want, a, b)

  @parameterized.parameters(64, 128)
  def test_pair_of_blocks(self, rows):
    a, b = small(0, 2 * rows, 64), small(1, 64, 128)

    def body(a, b, out, a_smem, b_smem, acc, arrived, done):
      me, split = lax.axis_index("c"), plgpu.CopyPartition.PARTITIONED
      plgpu.copy_gmem_to_smem(a, a_smem, arrived, collective_axes="c", leader_tracked=split(0))
      plgpu.copy_gmem_to_smem(b, b_smem, arrived, collective_axes="c", leader_tracked=split(1))
      pl.when(me == 0)(lambda: plgpu.barrier_wait(arrived))
      plgpu.tcgen05_mma(acc, a_smem, b_smem, done, accumulate=False, collective_axis="c")
      plgpu.barrier_wait(done)
      unload(acc, out.at[pl.ds(me * rows, rows)])

    acc = plgpu.TMEM((rows, 128), np.float32, collective=True)
    scratch = swizzled(rows, 64), swizzled(64, 64), acc, plgpu.Barrier(num_arrivals=2)
    want = product(a, b)
    agrees(kernel(body, want, *scratch, self.barriers[1], cluster={"c": 2}), want, a, b)

  @parameterized.parameters((E4M3, E8M0, 32, 1), (E2M1, E4M3, 16, 1), (E4M3, E8M0, 32, 2))
  def test_scaled(self, dtype, scale_type, run, blocks):
    n, k = 128 * blocks, 256
    a, b = (small(seed, n, k, dtype=np.float32).astype(dtype) for seed in (0, 1))
    scales = [np.exp2(small(seed, n, k // run, dtype=np.float32)) for seed in (2, 3)]
    lhs, rhs = (x.astype(np.float32) * np.repeat(s, run, 1) for x, s in zip((a, b), scales))
    a_scales, b_scales = (tiled_scales(s).astype(scale_type) for s in scales)
    pair = {"collective_axis": "c"} if blocks > 1 else {}

    def body(a, b, a_scales, b_scales, out, smem, tmem, acc, arrived, done, ready):
      me = lax.axis_index("c")
      mine = pl.ds(me * 128, 128)
      for gmem, own in zip((a.at[mine], b.at[mine], a_scales.at[pl.ds(me, 1)], b_scales), smem):
        fetch(gmem, own, arrived)
      any_gpu.barrier_arrive_and_wait(ready)
      for source, target in zip(smem[2:], tmem):
        plgpu.async_copy_scales_to_tmem(source, target, **pair)
      options = {"a_scale": tmem[0], "b_scale": tmem[1], "accumulate": False, **pair}
      plgpu.tcgen05_mma(acc, smem[0], smem[1].transpose((1, 0)), done, **options)
      plgpu.barrier_wait(done)
      unload(acc, out.at[mine])

    def tmem(*shape, dtype=scale_type, layout=plgpu.TMEMLayout.SCALES_LAYOUT):
      return plgpu.TMEM(shape, dtype, layout=layout, collective=blocks > 1)

    scratch = (
      [*[swizzled(128, k, dtype=dtype)] * 2, *map(plgpu.SMEM.like, (a_scales[:1], b_scales))],
      [tmem(128, k // run), tmem(n, k // run)],
      tmem(128, n, dtype=np.float32, layout=None),
      *self.barriers,
      plgpu.ClusterBarrier(collective_axes=("c",)),
    )
    want = product(lhs, rhs.T)
    agrees(kernel(body, want, *scratch, cluster={"c": blocks}), want, a, b, a_scales, b_scales)

  @parameterized.parameters((np.float16, np.float32), (np.int8, np.int32))
  def test_sparse(self, dtype, wide):
    a, b = small(0, 128, 128, dtype=dtype), small(1, 128, 256, dtype=dtype)
    places = np.sort(np.random.default_rng(2).random((128, 64, 4)).argsort()[..., :2])
    dense = np.zeros((128, 64, 4), dtype)
    np.put_along_axis(dense, places, a.reshape(places.shape), 2)
    metadata = plgpu.format_tcgen05_sparse_metadata(places.astype(jnp.uint2), dtype)

    def body(a, b, metadata, out, smem, tmem, acc, arrived, done):
      for gmem, own in zip((a, b, metadata), smem):
        fetch(gmem, own, arrived)
      plgpu.async_copy_sparse_metadata_to_tmem(smem[2], tmem)
      rhs = smem[1].transpose((1, 0))
      plgpu.tcgen05_mma(acc, smem[0], rhs, done, a_sparse_metadata=tmem, accumulate=False)
      plgpu.barrier_wait(done)
      unload(acc, out)

    want = product(dense.reshape(128, 256), b.T).astype(wide)
    smem = [*(swizzled(*x.shape, dtype=dtype) for x in (a, b)), plgpu.SMEM.like(metadata)]
    tmem = plgpu.TMEM((128, 128), jnp.uint2, layout=plgpu.TMEMLayout.SPARSE_METADATA_LAYOUT)
    agrees(
      kernel(body, want, smem, tmem, plgpu.TMEM.like(want), *self.barriers), want, a, b, metadata
    )

  @releases.skip_if_jax_raises("TMEM can only represent 2D shapes")
  def test_members_of_a_union_share_columns(self):
    x = ramp(128, 64)

    def body(x, kept, halves, union):
      whole, (narrow, batch) = union
      plgpu.async_store_tmem(whole, any_gpu.load(x, layout=TCGEN05, optimized=False))
      plgpu.commit_tmem()
      unload(batch.at[1], kept)
      unload(narrow, halves)

    parts = plgpu.TMEM((128, 64), np.uint16, packed=True), plgpu.TMEM((2, 128, 16), np.float32)
    want = x[:, 48:], x.view(np.uint16)[:, :64]
    agrees(kernel(body, want, plgpu.RefUnion(plgpu.TMEM.like(x), parts)), want, x)

  @parameterized.parameters(("max", np.max), ("absmin", lambda x, axis: abs(x).min(axis)))
  @harness.virtual_only
  @releases.needs("plgpu.async_load_tmem(reduce)")
  def test_load_that_reduces(self, how, plain):
    x = np.random.default_rng(0).normal(size=(128, 32)).astype(np.float32)

    def body(x, out, tmem):
      plgpu.async_store_tmem(tmem, x[...])
      out[...] = plgpu.async_load_tmem(tmem, reduce=how)[1]

    agrees(kernel(body, x[:, 0], plgpu.TMEM.like(x)), plain(x, 1), x, portable=False)


if __name__ == "__main__":
  absltest.main()
