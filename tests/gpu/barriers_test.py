"""Threads that wait on each other: barriers, warps, clusters, semaphores and deadlocks."""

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
  next_line,
  put,
  ramp,
  small,
  swizzled,
)


class WarpgroupTest(harness.GpuTestCase):
  @parameterized.product(semantics=(LANE, WARPGROUP), producer=(0, 1))
  @releases.needs("plgpu.barrier_arrive(predicate)")
  def test_queue_through_many_phases(self, semantics, producer):
    x = ramp(9, 128)

    def body(x, out, queue, full, free):
      @pl.loop(0, 9)
      def _(i):
        @pl.when(lax.axis_index("wg") == producer)
        def _():
          pl.when(i >= 2)(lambda: plgpu.barrier_wait(free.at[i % 2]))
          queue[i % 2] = x[i] + 1
          plgpu.barrier_arrive(full.at[i % 2])

        @pl.when(lax.axis_index("wg") != producer)
        def _():
          plgpu.barrier_wait(full.at[i % 2])
          out[i] = queue[i % 2] * 2
          plgpu.barrier_arrive(free.at[i % 2], predicate=i < 7)

    scratch = plgpu.SMEM((2, 128), x.dtype), *[plgpu.Barrier(num_barriers=2)] * 2
    agrees(kernel(body, x, *scratch, threads={"wg": 2}, semantics=semantics), 2 * x + 2, x)

  def test_arrival_counts_in_each_of_many_blocks(self):
    x = ramp(40, 3, 128)

    def body(x, out, smem, barriers):
      block, me = lax.axis_index("x"), lax.axis_index("wg")
      smem[me] = x[block, me]
      any_gpu.barrier_arrive_and_wait(barriers.at[1, 2])
      out[block, me] = smem[(me + 1) % 3]

    scratch = plgpu.SMEM.like(x[0]), plgpu.Barrier(num_arrivals=3, num_barriers=(2, 3))
    agrees(kernel(body, x, *scratch, grid={"x": 40}, threads={"wg": 3}), np.roll(x, -1, 1), x)

  def test_waiter_that_sits_out_two_phases_waits_for_the_third(self):
    def body(out, smem, barrier, started):
      @pl.when(lax.axis_index("wg") == 0)
      def _():
        for _ in range(2):
          any_gpu.barrier_arrive_and_wait(barrier)
        any_gpu.barrier_arrive_and_wait(started.at[0])
        any_gpu.barrier_arrive_and_wait(started.at[1])
        smem[...] = jnp.full_like(smem, 7)
        plgpu.barrier_arrive(barrier)

      @pl.when(lax.axis_index("wg") == 1)
      def _():
        smem[...] = jnp.zeros_like(smem)
        any_gpu.barrier_arrive_and_wait(started.at[0])
        plgpu.barrier_arrive(started.at[1])
        plgpu.barrier_wait(barrier)
        out[...] = smem[...]

    want = np.full(128, 7, np.float32)
    scratch = plgpu.SMEM.like(want), plgpu.Barrier(), plgpu.Barrier(num_arrivals=2, num_barriers=2)
    agrees(kernel(body, want, *scratch, threads={"wg": 2}), want)

  def test_scope_in_a_loop_is_shared_and_keeps_its_phase(self):
    x = ramp(5, 2, 128)

    def body(x, out):
      me = lax.axis_index("wg")

      def swap(i, smem, barrier):
        smem[me] = x[i, me]
        any_gpu.barrier_arrive_and_wait(barrier)
        out[i, me] = smem[1 - me]

      @pl.loop(0, 5)
      def _(i):
        scratch = plgpu.SMEM((2, 128), x.dtype), plgpu.Barrier(num_arrivals=2)
        pl.run_scoped(lambda *refs: swap(i, *refs), *scratch, collective_axes="wg")

    agrees(kernel(body, x, threads={"wg": 2}), x[:, ::-1], x)

  @harness.virtual_only
  def test_scope_that_is_not_collective_is_private(self):
    def body(x, out, barrier):
      def keep(smem):
        smem[...] = x[lax.axis_index("wg")]
        any_gpu.barrier_arrive_and_wait(barrier)
        out[lax.axis_index("wg")] = smem[...]

      pl.run_scoped(keep, plgpu.SMEM((128,), x.dtype))

    x = ramp(2, 128)
    agrees(kernel(body, x, plgpu.Barrier(num_arrivals=2), threads={"wg": 2}), x, x, portable=False)


class WarpTest(harness.GpuTestCase):
  def test_warps_keep_their_own_phase(self):
    x = ramp(4, 128)

    def body(x, out, smem, arrived):
      @plgpu.warp_map
      def _(warp):
        pl.when(warp == 3)(lambda: plgpu.copy_gmem_to_smem(x, smem, arrived))
        plgpu.barrier_wait(arrived)
        plgpu.copy_smem_to_gmem(smem.at[warp], out.at[0, 3 - warp])
        plgpu.wait_smem_to_gmem(0)

      fetch(x, smem, arrived)
      out[1] = smem[...]

    want = np.stack([x[::-1], x])
    agrees(kernel(body, want, plgpu.SMEM.like(x), plgpu.Barrier()), want, x)

  def test_spinning_on_a_test(self):
    def body(x, out, smem, arrived):
      @plgpu.warp_map
      def _(warp):
        @pl.when(warp == 0)
        def _():
          lax.while_loop(lambda over: ~over, lambda _: plgpu.barrier_test(arrived), False)
          plgpu.copy_smem_to_gmem(smem, out)
          plgpu.wait_smem_to_gmem(0)

        pl.when(warp == 2)(lambda: plgpu.copy_gmem_to_smem(x, smem, arrived))

    x = ramp(128)
    agrees(kernel(body, x, plgpu.SMEM.like(x), plgpu.Barrier()), x, x)


class ClusterTest(harness.GpuTestCase):
  @parameterized.parameters("a", "b")
  def test_blocks_read_each_other(self, axis):
    x = ramp(3, 2, 2, 128)

    def body(x, out, smem, barrier):
      here = tuple(map(lax.axis_index, "xab"))
      smem[...] = x[here]
      any_gpu.barrier_arrive_and_wait(barrier)
      out[here] = plgpu.cluster_ref(smem, {axis: 1 - lax.axis_index(axis)})[...]
      any_gpu.barrier_arrive_and_wait(barrier)

    scratch = plgpu.SMEM((128,), x.dtype), plgpu.ClusterBarrier(collective_axes=("a", "b"))
    f = kernel(body, x, *scratch, grid={"x": 3}, cluster={"a": 2, "b": 2})
    agrees(f, np.flip(x, "xab".index(axis)), x)

  def test_leader_hears_of_every_block(self):
    x = ramp(4, 128)

    def body(x, out, smem, filled, read):
      me = lax.axis_index("c")
      smem[...] = x[me]
      plgpu.barrier_arrive(filled)

      @pl.when(me == 0)
      def _():
        plgpu.barrier_wait(filled)
        out[...] = sum(plgpu.cluster_ref(smem, {"c": i})[...] for i in range(4))

      any_gpu.barrier_arrive_and_wait(read)

    barriers = (
      plgpu.ClusterBarrier(collective_axes=("c",), leader_tracked=b) for b in (True, False)
    )
    agrees(kernel(body, x[0], plgpu.SMEM.like(x[0]), *barriers, cluster={"c": 4}), x.sum(0), x)

  def test_multicast(self):
    x = ramp(2, 8, 128)

    def body(x, out, smem, barrier):
      fetch(x.at[lax.axis_index("a")], smem, barrier, collective_axes="b")
      put(smem, out.at[lax.axis_index("b"), lax.axis_index("a")])

    want = np.stack([x] * 4)
    f = kernel(body, want, plgpu.SMEM.like(x[0]), plgpu.Barrier(), cluster={"a": 2, "b": 4})
    agrees(f, want, x)

  @parameterized.parameters(None, "add")
  def test_store_to_another_block(self, atomic):
    x = small(0, 2, 64, 32, dtype=np.int32)

    def body(x, out, smem, barrier, ready):
      me = lax.axis_index("c")
      mine = any_gpu.load(x.at[me], layout=plgpu.Layout.WGMMA, optimized=False)
      smem[...] = mine
      any_gpu.barrier_arrive_and_wait(ready)
      plgpu.async_store_smem(
        mine, smem, barrier, cluster_idx=1 - me, cluster_dim="c", atomic=atomic
      )
      plgpu.barrier_wait(barrier)
      put(smem, out.at[me])

    barriers = plgpu.Barrier(), plgpu.ClusterBarrier(collective_axes=("c",))
    f = kernel(body, x, swizzled(64, 32, dtype=x.dtype), *barriers, cluster={"c": 2})
    agrees(f, x[::-1] + (x if atomic else 0), x)


class SemaphoreTest(harness.GpuTestCase):
  def test_blocks_wait_for_later_ones(self):
    def body(out):
      me, turns = lax.axis_index("x"), pl.get_global(plgpu.SemaphoreType.REGULAR((100,)))

      @pl.when(me < 99)
      def _():
        pl.semaphore_wait(turns.at[me + 1])
        out[me] = out[me + 1] + 1

      @pl.when(me == 99)
      def _():
        out[me] = jnp.zeros(128)

      pl.when(me > 0)(lambda: pl.semaphore_signal(turns.at[me]))

    want = np.repeat(ramp(100, 1)[::-1], 128, 1)
    agrees(kernel(body, want, grid={"x": 100}), want)

  def test_more_blocks_than_a_chip_holds(self):
    def body(out, own):
      me = lax.axis_index("x")
      plgpu.semaphore_signal(own, 3)
      plgpu.semaphore_wait(own, 1)
      out[me] = me * pl.semaphore_read(own)
      pl.semaphore_wait(own, 2)

    want = ramp(5000, dtype=np.int32) * 2
    agrees(kernel(body, want, plgpu.SemaphoreType.REGULAR(()), grid={"x": 5000}), want)

  @harness.virtual_only
  @releases.needs("plgpu.alloc_semaphore")
  def test_semaphore_passes_between_kernels(self):
    def signal(semaphore, out):
      pl.semaphore_signal(semaphore, 2)
      out[lax.axis_index("x")] = 1

    def read(semaphore, ones, out):
      out[0] = pl.semaphore_read(semaphore) * ones[0]

    def f():
      semaphore = plgpu.alloc_semaphore()
      ones = kernel(signal, ramp(3, dtype=np.int32), grid={"x": 3})(semaphore)
      return kernel(read, np.int32([0]))(semaphore, ones)

    agrees(f, np.int32([6]), portable=False)


@harness.virtual_only
class ErrorTest(harness.GpuTestCase):
  def test_deadlock_names_each_warpgroup_and_its_line(self):
    lines = []

    def body(out, lonely):
      @pl.when(lax.axis_index("wg") == 0)
      def _():
        lines.append(next_line())
        plgpu.barrier_wait(lonely.at[0])

      @pl.when(lax.axis_index("wg") == 1)
      def _():
        lines.append(next_line())
        plgpu.barrier_wait(lonely.at[1])

    f = kernel(body, ramp(128), plgpu.Barrier(num_barriers=2), threads={"wg": 2})
    with self.assertRaisesRegex(Exception, "deadlock") as raised:
      np.asarray(f())
    for i, line in enumerate(lines):
      self.assertRegex(
        str(raised.exception), rf"warpgroup {i} waits on barrier `lonely\[{i}]`.*{line}"
      )

  def test_block_that_skips_a_collective_copy(self):
    def body(x, out, smem, barrier):
      pl.when(lax.axis_index("c") == 1)(lambda: fetch(x, smem, barrier, collective_axes="c"))

    x = ramp(128)
    with self.assertRaisesRegex(Exception, "(?s)deadlock.*warpgroup 0 of block 1 waits"):
      np.asarray(kernel(body, x, plgpu.SMEM.like(x), plgpu.Barrier(), cluster={"c": 2})(x))

  @parameterized.parameters(plgpu.barrier_wait, plgpu.barrier_arrive)
  def test_barrier_index_out_of_bounds(self, use):
    def body(at, out, barriers):
      use(barriers.at[at[0]])

    with self.assertRaisesRegex(Exception, "out of bounds.*`barriers`"):
      np.asarray(kernel(body, ramp(128), plgpu.Barrier(num_barriers=2))(np.int32([1 << 30])))

  def test_block_index_out_of_bounds(self):
    def body(out, smem):
      out[...] = plgpu.cluster_ref(smem, {"c": lax.axis_index("c") + 1})[...]

    with self.assertRaisesRegex(Exception, "out of bounds block index 2"):
      np.asarray(kernel(body, ramp(128), plgpu.SMEM.like(ramp(128)), cluster={"c": 2})())


if __name__ == "__main__":
  absltest.main()
