"""Kernels on several cores, and on several devices."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness

jax.config.update("jax_num_cpu_devices", 8)

ANY, SMEM, SEMAPHORE = (
  pl.BlockSpec(memory_space=space) for space in (pl.ANY, pltpu.SMEM, pltpu.SEMAPHORE)
)
DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR
CORES = releases.tensor_core_mesh("core", num_cores=2)
X = np.arange(2 * 8 * 128, dtype=np.float32).reshape(2, 8, 128)
index = jax.lax.axis_index


def _like(x):
  return jax.ShapeDtypeStruct(x.shape, x.dtype)


class CoresTest(harness.TpuTestCase):
  chip = "tpu-v5p"

  def test_cores_exchange_scratch(self):
    buffer = pltpu.VMEM.like(X[0])

    @pl.kernel(out_type=_like(X), mesh=CORES, scratch_types=[buffer, buffer, DMA((2,)), REGULAR])
    def kernel(x_ref, o_ref, mine, theirs, sems, barrier):
      pltpu.sync_copy(x_ref.at[index("core")], mine)
      pltpu.core_barrier(barrier, core_axis_name="core")
      other = {"core": 1 - index("core")}
      pltpu.async_remote_copy(mine, theirs, sems.at[0], sems.at[1], other).wait()
      pltpu.sync_copy(theirs, o_ref.at[index("core")])

    np.testing.assert_array_equal(kernel(X), X[::-1])

  def test_first_core_waits_for_the_second(self):
    @jax.jit
    def f(x, scale):
      ref = jax.new_ref(x)

      @pl.kernel(mesh=CORES)
      @pl.with_scoped(pltpu.VMEM.like(X[0]), REGULAR)
      def kernel(buffer, sem):
        core = index("core")
        pl.when(core == 0)(lambda: pl.semaphore_wait(sem))
        pltpu.sync_copy(ref.at[1 - core], buffer)
        buffer[...] *= scale
        pltpu.sync_copy(buffer, ref.at[core])
        pl.when(core == 1)(lambda: pl.semaphore_signal(sem, core_index=0))

      kernel()
      return ref[...]

    np.testing.assert_array_equal(f(X, 3.0), [9 * X[0], 3 * X[0]])

  def test_barrier_semaphore(self):
    params = pltpu.CompilerParams(collective_id=0)

    @pl.kernel(out_type=_like(X), mesh=CORES, compiler_params=params)
    def kernel(x_ref, o_ref):
      pl.when(index("core") == 1)(lambda: pltpu.sync_copy(x_ref.at[1], o_ref.at[1]))
      pltpu.core_barrier(pltpu.get_barrier_semaphore(), core_axis_name="core")
      pltpu.run_on_first_core("core")(lambda: pltpu.sync_copy(o_ref.at[1], o_ref.at[0]))

    np.testing.assert_array_equal(kernel(X), [X[1], X[1]])

  def test_parallel_grid_axis_as_cores(self):
    def kernel(x_ref, o_ref, theirs, send, receive):
      other = {"core": 1 - index("core")}
      pltpu.async_remote_copy(x_ref, theirs, send, receive, other).wait()
      o_ref[...] = theirs[...]

    spec = pl.BlockSpec((None, 8, 128), lambda i: (i, 0, 0))
    call = pl.pallas_call(
      kernel,
      _like(X),
      grid=(("core", 2),),
      in_specs=[spec],
      out_specs=spec,
      scratch_shapes=[pltpu.VMEM.like(X[0]), DMA, DMA],
      compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
    )
    np.testing.assert_array_equal(call(X), X[::-1])

  @harness.virtual_only
  def test_deadlock_names_each_core(self):
    @pl.kernel(out_type=_like(X), mesh=CORES, scratch_types=[REGULAR((2,))])
    def kernel(o_ref, sems):
      pl.semaphore_wait(sems.at[1 - index("core")])

    pattern = r"(?s)deadlock.*core 0 waits on semaphore `sems\[1\]`.*core 1 waits on .*`sems\[0\]`"
    with self.assertRaisesRegex(jax.errors.JaxRuntimeError, pattern):
      kernel().block_until_ready()

  @harness.virtual_only
  def test_core_index_out_of_bounds(self):
    @pl.kernel(out_type=_like(X), mesh=CORES, scratch_types=[REGULAR])
    def kernel(o_ref, sem):
      pl.semaphore_signal(sem, core_index=index("core") + 1)

    with self.assertRaisesRegex(jax.errors.JaxRuntimeError, "core index 2 is out of bounds"):
      kernel().block_until_ready()


def _sharded(f, **axes):
  """Runs `f` on each device's (8, 128) part of an array, and returns that array and the result."""
  mesh = jax.make_mesh(tuple(axes.values()), tuple(axes))
  x = np.arange(mesh.size * 1024, dtype=np.float32).reshape(-1, 128)
  spec = jax.P(tuple(axes))
  g = jax.jit(jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
  result = np.asarray(g(jax.device_put(x, jax.NamedSharding(mesh, spec))))
  return x.reshape(*axes.values(), 8, 128), result.reshape(*axes.values(), -1, 128)


def _send(x, target, *, spec=ANY, collective_id=None, **options):
  def kernel(x_ref, o_ref, send, receive):
    if collective_id is not None:
      barrier = pltpu.get_barrier_semaphore()
      pl.semaphore_signal(barrier, device_id=target())
      pl.semaphore_wait(barrier)
    pltpu.async_remote_copy(x_ref, o_ref, send, receive, target()).wait()

  return pl.pallas_call(
    kernel,
    _like(x),
    in_specs=[spec],
    out_specs=spec,
    scratch_shapes=[DMA, DMA],
    compiler_params=pltpu.CompilerParams(collective_id=collective_id),
    **options,
  )(x)


def _along(name, step):
  return lambda: {name: (index(name) + step) % jax.lax.axis_size(name)}


class DevicesTest(harness.TpuTestCase):
  chip = "tpu-v5p"

  @parameterized.named_parameters(
    ("coordinates", lambda: (index("x"), (index("y") + 1) % 4)),
    ("one_axis", _along("y", 1)),
    ("both_axes", lambda: {"y": (index("y") + 1) % 4, "x": index("x")}),
    ("joint_axes", lambda: {("y", "x"): (index(("y", "x")) + 2) % 8}),
  )
  def test_device_id(self, target):
    x, got = _sharded(lambda x: _send(x, target), x=2, y=4)
    np.testing.assert_array_equal(got, np.roll(x, 1, axis=1))

  @harness.virtual_only
  def test_code_for_a_small_mesh_is_not_reused_on_a_larger_one(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...]
      o_ref[index("x") * 4, :] = x_ref[0, :]  # In range on the first two devices alone.

    def run(devices):
      return _sharded(lambda x: pl.pallas_call(kernel, _like(x))(x), x=devices)

    run(2)
    with self.assertRaisesRegex(jax.errors.JaxRuntimeError, "out of bounds write to `o_ref`"):
      run(3)

  def test_block_that_is_updated_in_place(self):
    options = {"spec": pl.BlockSpec(), "input_output_aliases": {0: 0}}
    x, got = _sharded(lambda x: _send(x, lambda: (index("x") + 1) % 8, **options), x=8)
    np.testing.assert_array_equal(got, np.roll(x, 1, axis=0))

  def test_two_independent_collectives(self):
    def f(x):
      right = _send(x, _along("x", 1), collective_id=0)
      return right + _send(2 * x, _along("x", -3), collective_id=1)

    for _ in range(3):
      x, got = _sharded(f, x=8)
      np.testing.assert_array_equal(got, np.roll(x, 1, axis=0) + 2 * np.roll(x, -3, axis=0))

  def test_ring_all_reduce_over_the_grid(self):
    def kernel(x_ref, o_ref, slots, send, receive, room):
      step, left, right = pl.program_id(0), _along("x", -1)(), _along("x", 1)()

      @pl.when(step == 0)
      def _():
        o_ref[...] = slots[0] = x_ref[...]

      pl.semaphore_signal(room, device_id=left)
      pl.semaphore_wait(room)
      pltpu.async_remote_copy(
        slots.at[step % 2], slots.at[1 - step % 2], send, receive, right
      ).wait()
      o_ref[...] += slots[1 - step % 2]

    scratch = [pltpu.VMEM.like(X), DMA, DMA, REGULAR]
    x, got = _sharded(pl.pallas_call(kernel, _like(X[0]), grid=7, scratch_shapes=scratch), x=8)
    np.testing.assert_array_equal(got, [x.sum(0)] * 8)

  def test_other_core_of_another_device(self):
    half = pltpu.VMEM((4, 128), X.dtype)

    @pl.kernel(out_type=_like(X[0]), mesh=CORES, scratch_types=[half, DMA, DMA])
    def kernel(x_ref, o_ref, buffer, send, receive):
      rows, target = pl.ds(4 * index("core"), 4), _along("x", 1)() | _along("core", 1)()
      pltpu.async_remote_copy(x_ref.at[rows], buffer, send, receive, target).wait()
      pltpu.sync_copy(buffer, o_ref.at[rows])

    x, got = _sharded(kernel, x=8)
    np.testing.assert_array_equal(got, np.roll(x, (1, 4), axis=(0, 1)))

  def test_one_kernel_sends_and_another_waits(self):
    def copy(x_ref, o_ref, send, receive):
      return pltpu.make_async_remote_copy(x_ref, o_ref, send, receive, _along("x", 1)())

    def f(x):
      in_flight = pl.pallas_call(
        lambda x_ref, _, *refs: copy(x_ref, *refs).start(),
        (_like(x), _like(x), DMA(()), DMA(())),
        in_specs=[ANY],
        out_specs=(ANY, ANY, SEMAPHORE, SEMAPHORE),
        input_output_aliases={0: 0},
      )(x)
      return pl.pallas_call(
        lambda *refs: copy(*refs[:4]).wait(),
        _like(x),
        in_specs=[ANY, ANY, SEMAPHORE, SEMAPHORE],
        out_specs=ANY,
        input_output_aliases={1: 0},
      )(*in_flight)

    x, got = _sharded(f, x=8)
    np.testing.assert_array_equal(got, np.roll(x, 1, axis=0))

  def test_axis_index_without_communication(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = jnp.full_like(o_ref, 10 * index("x") + index("y"))

    _, got = _sharded(pl.pallas_call(kernel, _like(X[0])), x=2, y=4)
    np.testing.assert_array_equal(got[..., 0, 0], [[0, 1, 2, 3], [10, 11, 12, 13]])

  @harness.virtual_only
  def test_deadlock_names_the_device_and_line(self):
    def kernel(x_ref, o_ref, sem):
      pl.when(index("x") != 4)(lambda: pl.semaphore_signal(sem, device_id=_along("x", 1)()))
      pl.semaphore_wait(sem)

    line = inspect.getsourcelines(kernel)[1] + 2
    with self.assertRaisesRegex(
      jax.errors.JaxRuntimeError, rf"(?s)deadlock.*device 5.*semaphore `sem`.*peers_test.py:{line}"
    ):
      _sharded(pl.pallas_call(kernel, _like(X[0]), scratch_shapes=[REGULAR]), x=8)
    x, got = _sharded(functools.partial(_send, target=_along("x", 0)), x=8)
    np.testing.assert_array_equal(got, x)

  @harness.virtual_only
  def test_device_id_out_of_bounds(self):
    with self.assertRaisesRegex(jax.errors.JaxRuntimeError, "device id 4 is out of bounds.*'y'"):
      _sharded(lambda x: _send(x, lambda: (0, index("y") + 1)), x=2, y=4)


def _zeroes_first(x_ref, o_ref, send):
  o_ref[...] = jnp.zeros_like(o_ref)
  send(x_ref, o_ref).wait()


def _reads_before_the_wait(x_ref, o_ref, send):
  copy = send(x_ref, o_ref)
  o_ref[...] += 1
  copy.wait()


def _shifts_in_place(x_ref, o_ref, send):
  o_ref[...] = x_ref[...]
  send(o_ref.at[:6], o_ref.at[2:]).wait()


def _reuses_one_buffer(x_ref, o_ref, send):
  o_ref[:4] = x_ref[:4]

  @pl.loop(0, 3)
  def _(i):
    jax.lax.while_loop(lambda n: n < index("x"), lambda n: n + 1, 0)
    send(x_ref.at[pl.ds(i, 4)], o_ref.at[4:]).wait()
    o_ref[:4] = 2 * o_ref[:4] + o_ref[4:]


@harness.virtual_only
class InterpretedDevicesTest(parameterized.TestCase):
  """Kernels that race on a chip, but not in JAX's interpreter, whose devices advance in step."""

  @parameterized.product(
    body=(_zeroes_first, _reads_before_the_wait, _shifts_in_place, _reuses_one_buffer),
    step=(1, -1),
  )
  def test_as_jax(self, body, step):
    def kernel(x_ref, o_ref, *sems):
      target = (index("x") + step) % 4
      options = {"device_id": target, "device_id_type": pl.DeviceIdType.LOGICAL}
      body(x_ref, o_ref, lambda *refs: pltpu.async_remote_copy(*refs, *sems, **options))

    call = pl.pallas_call(kernel, _like(X[0]), scratch_shapes=[DMA, DMA], interpret=True)
    _, expected = _sharded(call, x=4)
    with smalti.enabled():
      np.testing.assert_array_equal(_sharded(call, x=4)[1], expected)

  def test_one_device_may_send_alone(self):
    def kernel(x_ref, o_ref, *sems):
      o_ref[...] = x_ref[...]
      copy = pltpu.make_async_remote_copy(x_ref, o_ref, *sems, {"x": 2})
      pl.when(index("x") == 0)(lambda: (copy.start(), copy.wait_send()) and None)
      pl.when(index("x") == 2)(copy.wait_recv)

    call = pl.pallas_call(kernel, _like(X[0]), scratch_shapes=[DMA, DMA], interpret=True)
    with smalti.enabled():
      x, got = _sharded(call, x=4)
    np.testing.assert_array_equal(got, x[[0, 1, 0, 3]])


if __name__ == "__main__":
  absltest.main()
