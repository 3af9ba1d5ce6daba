"""Copies that other threads do take effect in the order issued, even if nothing waits for them."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from smalti.jaxlib_ext import call as runtime
from smalti.tests import harness
from smalti.tests.kernels import assert_equal, like, ramp

jax.config.update("jax_num_cpu_devices", 3)

_ROWS, _WIDTH, _STEPS = 64, 512, 400
_INPUT, _OUTPUT, _SCRATCH, _SCOPED = range(4)


def _program(seed):
  """Each statement copies or adds some rows between two buffers, from places that vary by step."""
  rng = np.random.default_rng(seed)
  statements = [
    (rng.random() < 0.7, rng.integers(1, 4), rng.integers(4), int(rng.choice([1, 4, 40])))
    for _ in range(10)
  ]
  places = [rng.integers(_ROWS - rows + 1, size=(_STEPS, 2)) for *_, rows in statements]
  return statements, np.stack(places, 1).astype(np.int32)


def _in_numpy(statements, places, x):
  buffers = [x, x.copy(), x + 1, None]
  for step, starts in enumerate(places):
    buffers[_SCOPED] = np.full_like(x, step)
    for (copies, to, source, rows), (i, j) in zip(statements, starts):
      moved, window = buffers[source][j : j + rows].copy(), buffers[to][i : i + rows]
      window[...] = moved if copies else window + moved
  return buffers[_OUTPUT] + buffers[_SCRATCH]


def _in_a_kernel(statements, places, x):
  def kernel(places_ref, x_ref, o_ref, scratch_ref, semaphore):
    o_ref[...], scratch_ref[...] = x_ref[...], x_ref[...] + 1

    @pl.loop(0, _STEPS)
    def _(step):
      @pl.with_scoped(pltpu.VMEM(x.shape, x.dtype))
      def run(scoped_ref):
        buffers = x_ref, o_ref, scratch_ref, scoped_ref
        scoped_ref[...] = jnp.full(x.shape, step)
        for n, (copies, to, source, rows) in enumerate(statements):
          window = buffers[to].at[pl.ds(places_ref[step, n, 0], rows)]
          moved = buffers[source].at[pl.ds(places_ref[step, n, 1], rows)]
          if copies:
            pltpu.async_copy(moved, window, semaphore)
          else:
            window[...] += moved[...]

      run()

    o_ref[...] += scratch_ref[...]

  scratch = [pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA]
  return pl.pallas_call(kernel, like(x), scratch_shapes=scratch)(places, x)


class QueuedCopiesTest(harness.TpuTestCase):
  def setUp(self):
    super().setUp()
    runtime.set_max_threads(3)
    self.addCleanup(runtime.set_max_threads, None)

  @parameterized.parameters(range(6))
  def test_random_programs_match_numpy(self, seed):
    arguments = *_program(seed), ramp(_ROWS, _WIDTH, dtype=np.int32)
    assert_equal(_in_a_kernel(*arguments), _in_numpy(*arguments))

  def test_a_ring_of_devices_passes_on_what_each_has_changed(self):
    x, laps = ramp(3, 256, 512, dtype=np.int32), 20

    def kernel(x_ref, o_ref, slots, sent, received):
      me = jax.lax.axis_index("x")
      slots[0] = x_ref[...]

      @pl.loop(0, laps)
      def _(i):
        pltpu.async_remote_copy(
          slots.at[i], slots.at[i + 1], sent, received.at[i], ((me + 1) % 3,)
        ).wait()
        slots[i + 1] = slots[i + 1] * 3 + me
        slots[i] = jnp.zeros_like(x_ref)

      o_ref[...] = slots[laps]

    dma, shard = pltpu.SemaphoreType.DMA, like(x[:1])
    scratch = [pltpu.VMEM((laps + 1, *shard.shape), x.dtype), dma, dma((laps,))]
    mesh, spec = jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x")
    call = pl.pallas_call(kernel, shard, scratch_shapes=scratch)
    got = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))(x)
    for _ in range(laps):
      x = np.roll(x, 1, 0) * 3 + ramp(3, 1, 1, dtype=np.int32)
    assert_equal(got, x)

  @parameterized.product(dtype=[np.int32, np.int8], width=[128, 2048, 4096])
  def test_what_no_copy_has_written_is_poison_to_copies_loads_and_the_caller(self, dtype, width):
    x = ramp(32, 4096, dtype=dtype)

    def kernel(row_ref, x_ref, o_ref, seen_ref, semaphore):
      rows = lambda ref, i: ref.at[pl.ds(row_ref[i], 16), :width]
      pltpu.async_copy(rows(x_ref, 0), rows(o_ref, 1), semaphore).wait()
      pltpu.async_copy(rows(o_ref, 2), rows(o_ref, 3), semaphore).wait()
      seen_ref[...] = o_ref[pl.ds(row_ref[4], 32)]

    out, rows = jax.ShapeDtypeStruct((128, 4096), dtype), np.int32([3, 8, 16, 64, 52])
    call = pl.pallas_call(kernel, [out, like(x)], scratch_shapes=[pltpu.SemaphoreType.DMA])
    want = np.full(out.shape, np.iinfo(dtype).max, dtype)
    want[8:24, :width], want[64:72, :width] = x[3:19, :width], x[11:19, :width]
    assert_equal(call(rows, x), (want, want[52:84]))

  def test_poison_does_not_cover_what_an_earlier_device_has_sent(self):
    x = ramp(3, 8, 512, dtype=np.int32)

    def kernel(x_ref, o_ref, sent, received):
      me = jax.lax.axis_index("x")
      pltpu.async_remote_copy(x_ref.at[0], o_ref.at[me], sent, received, ((me + 1) % 3,)).wait()

    mesh, spec = jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x")
    call = pl.pallas_call(kernel, like(x), scratch_shapes=[pltpu.SemaphoreType.DMA] * 2)
    got = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))(x)
    want = np.full((3, *x.shape), np.iinfo(np.int32).max, np.int32)
    want[[1, 2, 0], [0, 1, 2]] = x
    assert_equal(got, want.reshape(got.shape))

  def test_a_kernel_may_end_or_fail_with_copies_in_flight(self):
    x = ramp(64, 32, 1024)

    def kernel(last_ref, x_ref, o_ref, semaphore):
      @pl.loop(0, last_ref[0] + 1)
      def _(i):
        pltpu.async_copy(x_ref.at[i], o_ref.at[i], semaphore)

    call = pl.pallas_call(kernel, like(x), scratch_shapes=[pltpu.SemaphoreType.DMA])
    with self.assertRaisesRegex(Exception, "out of bounds"):
      jax.block_until_ready(call(np.int32([64]), x))
    assert_equal(call(np.int32([63]), x), x)


if __name__ == "__main__":
  absltest.main()
