"""Kernels that reach the memory and semaphores of other GPUs."""

import functools

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas.ops.gpu import (
  all_gather_mgpu,
  collective_matmul_mgpu,
  reduce_scatter_mgpu,
)
from jax.sharding import PartitionSpec as P

from smalti.pallas.compat import mosaic_gpu_test_util as any_gpu
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.gpu.kernels import (
  agrees,
  kernel,
  product,
  put,
  ramp,
  small,
)

jax.config.update("jax_num_cpu_devices", 4)


ROWS, COLUMNS = P("d"), P(None, "d")


def on_devices(f, in_specs=ROWS, out_specs=ROWS):
  mesh = jax.sharding.Mesh(jax.devices()[:4], ("d",))
  return jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def meet_all(semaphore):
  plgpu.semaphore_signal_multicast(semaphore, collective_axes="d")
  pl.semaphore_wait(semaphore, 4)


SEMAPHORE = plgpu.SemaphoreType.REGULAR(())


@harness.virtual_only
class DevicesTest(harness.GpuTestCase):
  @parameterized.parameters("store", "copy")
  def test_each_block_sends_to_the_next_device(self, how):
    x = ramp(4 * 3, 128)

    def body(x, out, smem, arrived):
      block, right = lax.axis_index("x"), (lax.axis_index("d") + 1) % 4
      there = plgpu.remote_ref(out, right).at[block]
      smem[...] = x[block]
      put(smem, there) if how == "copy" else any_gpu.store(there, smem[...])
      plgpu.semaphore_signal_parallel(plgpu.SemaphoreSignal(arrived, device_id=right))
      pl.semaphore_wait(arrived)
      out[block] += 1

    f = kernel(body, x[:3], plgpu.SMEM.like(x[0]), SEMAPHORE, grid={"x": 3})
    agrees(on_devices(f), np.roll(x, 3, 0) + 1, x, portable=False)

  @parameterized.parameters("store", "copy")
  def test_multicast(self, how):
    x = ramp(4, 128)

    def body(x, out, smem, semaphore):
      smem[...], mine = x[0], out.at[lax.axis_index("d")]
      if how == "copy":
        put(smem, plgpu.multicast_ref(mine, "d"))
      else:
        plgpu.multimem_store(smem[...], mine, "d")
      meet_all(semaphore)

    f = kernel(body, x, plgpu.SMEM.like(x[0]), SEMAPHORE)
    agrees(on_devices(f), np.tile(x, (4, 1)), x, portable=False)

  @parameterized.parameters(("add", np.add), ("min", np.minimum), ("xor", np.bitwise_xor))
  def test_load_that_reduces(self, how, plain):
    x = small(0, 4, 128, dtype=np.int32)

    def body(x, out):
      out[...] = plgpu.multimem_load_reduce(x, collective_axes="d", reduction_op=how)

    agrees(on_devices(kernel(body, x[:1])), np.tile(plain.reduce(x), (4, 1)), x, portable=False)

  @releases.needs("plgpu.get_barrier_semaphore")
  def test_barrier_semaphores_outlast_a_kernel(self):
    def signal(x, out):
      pl.semaphore_signal(
        plgpu.get_barrier_semaphore().at[700], 5, device_id=3 - lax.axis_index("d")
      )
      out[...] = x[...]

    def wait(x, out):
      pl.semaphore_wait(plgpu.get_barrier_semaphore().at[700], 5)
      out[...] = x[...] + 1

    x = ramp(4, 128)
    first, second = (kernel(body, x[:1], params={"collective_id": 3}) for body in (signal, wait))
    agrees(on_devices(lambda x: second(first(x))), x + 1, x, portable=False)

  def test_shipped_all_gather(self):
    x = ramp(4 * 8, 1024)
    f = on_devices(functools.partial(all_gather_mgpu.all_gather, axis_name="d", num_blocks=2))
    agrees(f, np.tile(x, (4, 1)), x, portable=False)

  def test_shipped_reduce_scatter(self):
    x = small(0, 4 * 32, 1024, dtype=np.float32)
    f = on_devices(
      functools.partial(reduce_scatter_mgpu.reduce_scatter, axis_name="d", num_blocks=2)
    )
    agrees(f, x.reshape(4, 32, -1).sum(0), x, portable=False)

  def test_shipped_collective_matmul(self):
    a, b = small(0, 4 * 128, 128), small(1, 128, 4 * 128)
    config = collective_matmul_mgpu.TuningConfig(64, 64, 64, max_concurrent_steps=2)
    f = functools.partial(
      collective_matmul_mgpu.all_gather_lhs_matmul, axis_name="d", config=config
    )
    agrees(on_devices(f, (ROWS, COLUMNS), COLUMNS), product(a, b), a, b, portable=False)


if __name__ == "__main__":
  absltest.main()
