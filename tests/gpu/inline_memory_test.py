"""`inline_mgpu` functions that reach memory, barriers and other threads, and know their place."""

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, memref, nvvm, scf

import smalti
from smalti.pallas.compat import mosaic_gpu_test_util as any_gpu
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.gpu.kernels import LANE, WARPGROUP, agrees, fetch, kernel, put, ramp, swizzled

Array, WGMMA, REF = mgpu.FragmentedArray, plgpu.Layout.WGMMA, plgpu.RefType()
READ = plgpu.RefType(write=False) if releases.has("plgpu.RefType(write)") else REF


def inline(function, *args, types=None, returns=None):
  """Without `types`, each argument is a ref, and the function writes only to the last."""

  def call(*args):
    result = function(*args)
    return result if returns else None

  types = types or [READ] * (len(args) - 1) + [REF]
  return plgpu.inline_mgpu(arg_types=types, return_type=returns)(call)(*args)


def index(n):
  return mgpu.c(n, ir.IndexType.get())


def as_i32(x):
  return arith.index_cast(ir.IntegerType.get_signless(32), x)


def thread():
  return gpu.thread_id(gpu.Dimension.x)


class StoreTest(harness.GpuTestCase):
  @parameterized.product(semantics=(LANE, WARPGROUP), dtype=(np.float32, jnp.bfloat16))
  def test_strided_rows_of_a_view(self, semantics, dtype):
    def double(_, x, out):
      row = mgpu.memref_slice(x, 1)
      (Array.load_strided(row) * 2).store_untiled(out)

    def body(x, out):
      me = lax.axis_index("x")
      inline(double, x.at[me], out.at[1 - me])

    x = (ramp(2, 3, 512) % 101).astype(dtype)
    agrees(kernel(body, x[:, 0], grid={"x": 2}, semantics=semantics), x[::-1, 1] * 2, x)

  def test_a_view_has_the_strides_of_its_array(self):
    def copy(_, x, out):
      self.assertEqual(x.type.get_strides_and_offset()[0], [48, 1])
      Array.load_untiled(x, layout=mgpu.WGMMA_LAYOUT, optimized=False).store_untiled(
        out, optimized=False
      )

    x = ramp(72, 48)
    agrees(kernel(lambda x, out: inline(copy, x.at[8:, 16:32], out), x[8:, 16:32]), x[8:, 16:32], x)

  def test_a_load_sees_the_store_before_it(self):
    def count(_, out):
      at = [thread()]
      memref.store(as_i32(thread()), out, at)
      for _ in range(3):
        memref.store(arith.addi(*[memref.load(out, at)] * 2), out, at)

    want = ramp(128, dtype=np.int32) * 8
    agrees(kernel(lambda out: inline(count, out), want), want)

  def test_threads_that_branch_and_loop_apart(self):
    def fill(_, out):
      i32 = ir.IntegerType.get_signless(32)
      loop = scf.ForOp(thread(), index(300), index(128), [mgpu.c(0, i32)])
      with ir.InsertionPoint(loop.body):
        i, (before,) = loop.induction_variable, loop.inner_iter_args
        is_odd = arith.cmpi(arith.CmpIPredicate.ne, arith.remui(i, index(2)), index(0))
        branch = scf.IfOp(is_odd, [i32], has_else=True)
        with ir.InsertionPoint(branch.then_block):
          memref.store(before, out, [i])
          scf.yield_([as_i32(i)])
        with ir.InsertionPoint(branch.else_block):
          memref.store(mgpu.c(-1, i32), out, [i])
          scf.yield_([mgpu.c(1, i32)])
        scf.yield_([arith.addi(before, branch.result)])
      memref.store(loop.result, out, [arith.addi(thread(), index(300))])

    terms = np.where(np.arange(384) % 2, np.arange(384), 1) * (np.arange(384) < 300)
    sums = terms.reshape(3, 128).cumsum(0)
    earlier = np.where(np.arange(384) % 2, sums.ravel() - terms, -1)
    want = np.concatenate([earlier[:300], sums[-1]]).astype(np.int32)
    agrees(kernel(lambda out: inline(fill, out), want), want)

  @parameterized.parameters(("add", np.float32), ("add", np.float16), ("min", np.int32))
  def test_atomics(self, how, dtype):
    def body(x, out):
      out[...] = x[0]
      inline(
        lambda _, x, out: Array.load_strided(x, is_signed=signed).store_untiled(out, atomic=how),
        x.at[1],
        out,
      )

    x, signed = (ramp(2, 512) % 7 - 3).astype(dtype), True if dtype is np.int32 else None
    agrees(kernel(body, x[0]), x.sum(0) if how == "add" else x.min(0), x)

  @harness.virtual_only
  def test_a_store_out_of_bounds_is_an_error(self):
    def body(out):
      inline(lambda _, out: memref.store(as_i32(thread()), out, [thread()]), out)

    with self.assertRaisesRegex(Exception, "out of bounds write to `out`: index 127"):
      np.asarray(kernel(body, ramp(100, dtype=np.int32))())


class TiledTest(harness.GpuTestCase):
  @parameterized.product(dtype=(np.float32, np.float16), swizzle=(32, 128))
  def test_loads_and_stores(self, dtype, swizzle):
    """Sixteen bits go through `ldmatrix` and `stmatrix`."""
    x = (ramp(2, 64, 128) % 1999).astype(dtype)
    scratch = swizzled(*x.shape, dtype=dtype, swizzle=swizzle)
    tiled, result = (
      plgpu.RefType(scratch.transforms),
      plgpu.ShapeDtypeStruct((64, 128), dtype, WGMMA),
    )

    def body(x, out, smem, barrier):
      fetch(x, smem, barrier)
      load = lambda _, ref: Array.load_tiled(ref, swizzle)  # noqa: E731
      store = lambda _, ref, x: x.store_tiled(mgpu.memref_slice(ref, 1), swizzle)  # noqa: E731
      first, second = smem[0], inline(load, smem.at[1], types=[tiled], returns=result)
      smem[0] = second
      inline(store, smem, first, types=[tiled, WGMMA])
      put(smem, out)

    agrees(kernel(body, x, scratch, plgpu.Barrier()), x[::-1], x)

  def test_sums_across_threads(self):
    x, scratch = ramp(64, 32) % 13, swizzled(64, 32, dtype=np.float32)
    result = plgpu.ShapeDtypeStruct((64,), x.dtype, WGMMA.reduce(1))

    def body(x, out, smem, barrier):
      fetch(x, smem, barrier)
      total = lambda _, ref: Array.load_tiled(ref, 128).reduce("add", 1)  # noqa: E731
      sums = inline(total, smem, types=[plgpu.RefType(scratch.transforms)], returns=result)
      any_gpu.store(out, sums, optimized=False)

    agrees(kernel(body, x[:, 0], scratch, plgpu.Barrier()), x.sum(1), x)

  def test_a_copy_through_the_launch_context(self):
    x, scratch = ramp(64, 64), swizzled(64, 64, dtype=np.float32)

    def send(launch, smem, out):
      mgpu.commit_shared()
      window, tiles = (1, mgpu.ds(index(32), 64)), mgpu.TileTransform((8, 32))
      launch.async_copy(
        src_ref=smem, dst_ref=out, gmem_slice=window, gmem_transform=tiles, swizzle=128
      )
      launch.await_async_copy(0)

    def body(x, out, smem, barrier):
      out[...] = jnp.zeros_like(out)
      fetch(x, smem, barrier)
      inline(send, smem, out, types=[plgpu.RefType(scratch.transforms), REF])

    want = np.zeros((2, 64, 64), np.float32)
    want[1, 32:] = x[:32]
    agrees(kernel(body, want, scratch, plgpu.Barrier()), want, x)

  def test_a_copy_by_each_thread(self):
    def copy(_, x, smem):
      at = arith.muli(thread(), index(4))
      far, near = (mgpu.utils.memref_ptr(mgpu.memref_slice(r, mgpu.ds(at, 4))) for r in (x, smem))
      far = mgpu.utils.llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), far)
      nvvm.cp_async_shared_global(near, far, 16, nvvm.LoadCacheModifierKind.CG)
      nvvm.cp_async_commit_group()
      nvvm.cp_async_wait_group(0)
      mgpu.warpgroup_barrier()

    def body(x, out, smem):
      inline(copy, x, smem)
      out[...] = smem[...]

    agrees(kernel(body, ramp(512), plgpu.SMEM.like(ramp(512))), ramp(512), ramp(512))

  @harness.virtual_only
  def test_the_type_must_have_the_transforms(self):
    with self.assertRaisesRegex(ValueError, "`smem` as a `RefType` that lacks its transforms"):
      kernel(lambda out, smem: inline(lambda *_: None, smem), ramp(128), swizzled(64, 64))()


class PlaceTest(harness.GpuTestCase):
  def test_grid_block_and_cluster_ids(self):
    queries = (
      gpu.block_id,
      gpu.grid_dim,
      gpu.cluster_id,
      gpu.cluster_block_id,
      gpu.cluster_dim_blocks,
    )

    def record(_, out):
      with mgpu.single_thread(scope=mgpu.ThreadSubset.BLOCK):
        for i, query in enumerate(queries):
          for dim in gpu.Dimension:
            memref.store(as_i32(query(dim)), out, [index(i), index(int(dim))])

    def body(out):
      inline(record, out.at[tuple(map(lax.axis_index, "abcdk"))])

    want = np.zeros((2, 2, 3, 4, 2, 5, 3), np.int32)
    for a, b, c, d, k in np.ndindex(want.shape[:5]):
      z = 2 * a + b
      want[a, b, c, d, k] = (2 * d + k, c, z), (8, 3, 4), (d, c, z), (k, 0, 0), (2, 1, 1)
    grid = dict(zip("abcd", want.shape))
    agrees(kernel(body, want, grid=grid, cluster={"k": 2}, threads={"wg": 2}), want)

  def test_only_the_threads_of_a_warp_run_in_it(self):
    def body(out):
      out[...] = jnp.zeros_like(out)

      @plgpu.warp_map
      def _(warp):
        mark = lambda _, out: memref.store(as_i32(thread()), out, [thread()])  # noqa: E731
        pl.when(warp == 2)(lambda: inline(mark, out))

    want = ramp(128, dtype=np.int32) * (np.arange(128) // 32 == 2)
    agrees(kernel(body, want), want)


@harness.virtual_only
class BarrierTest(harness.GpuTestCase):
  """JAX's own lowering takes no barrier as an argument."""

  @parameterized.parameters(False, True)
  def test_a_queue_between_warpgroups(self, sanitize):
    def produce(launch, x, smem, barriers):
      launch.async_copy(src_ref=x, dst_ref=smem, gmem_slice=1, barrier=barriers[0])
      barriers[0].wait()
      (Array.load_strided(smem) + 1).store_untiled(smem)
      barriers[index(1)].arrive()

    def body(x, out, smem, barriers):
      pl.when(lax.axis_index("wg") == 1)(lambda: inline(produce, x, smem, barriers))

      @pl.when(lax.axis_index("wg") == 0)
      def _():
        inline(lambda _, barrier: barrier.wait(), barriers.at[1])
        out[...] = smem[...]

    x = ramp(2, 128)
    f = kernel(body, x[0], plgpu.SMEM.like(x[0]), plgpu.Barrier(num_barriers=2), threads={"wg": 2})
    with smalti.enabled(self.chip, sanitize=sanitize):
      agrees(f, x[1] + 1, x, portable=False)

  def test_an_arrival_by_one_thread_is_an_error(self):
    def arrive(_, barrier):
      barrier.arrive(predicate=mgpu.single_thread_predicate())

    with self.assertRaisesRegex(Exception, "1 threads arrive at a barrier"):
      np.asarray(kernel(lambda out, barrier: inline(arrive, barrier), ramp(128), plgpu.Barrier())())


if __name__ == "__main__":
  absltest.main()
