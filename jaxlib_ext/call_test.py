import concurrent.futures
import contextlib
import io
import os
import signal
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax.experimental import serialize_executable
from jax.interpreters import mlir

from smalti.jaxlib_ext import call
from smalti.jaxlib_ext import kernel_test_util as kernels
from smalti.jaxlib_ext.lockstep import rewrite
from smalti.jaxlib_ext.runtime import _runtime

jax.config.update("jax_num_cpu_devices", 8)
os.environ["SMALTI_CACHE_DIR"] = "off"

# y[i] = cbrt(x[i]) for 64 tasks; a negative x[i] is an error.
CUBE_ROOT = kernels.program(
  """br label %next
  next:
    %i = call i64 @smalti_next_task(ptr %ctx, i64 64)
    %more = icmp slt i64 %i, 64
    br i1 %more, label %task, label %done
  task:
    %from = getelementptr float, ptr %x, i64 %i
    %to = getelementptr float, ptr %y, i64 %i
    %v = load float, ptr %from
    %root = call float @cbrtf(float %v)
    store float %root, ptr %to
    %bad = fcmp olt float %v, 0.0
    br i1 %bad, label %fail, label %next
  fail:
    store i64 %i, ptr %arena
    call void @smalti_fail(ptr %ctx, ptr @text, ptr %arena)
    ret i32 1
  done:
    ret i32 0""",
  text="element {} is negative",
  extra="declare float @cbrtf(float)",
  arena_bytes=8,
  max_workers=8,
)

# Sends x[0] to the next device's y[0], signalling unless it is zero, and waits to receive.
SHIFT = kernels.program(
  """%id = call i64 @smalti_device(ptr %ctx)
    %count = call i64 @smalti_device_count(ptr %ctx)
    %up = add i64 %id, 1
    %next = urem i64 %up, %count
    %v = load float, ptr %x
    %their_y = call ptr @smalti_peer(ptr %ctx, ptr %y, i64 %next, ptr @text, ptr null)
    %their_cell = call ptr @smalti_peer(ptr %ctx, ptr %arena, i64 %next, ptr @text, ptr null)
    store float %v, ptr %their_y
    %nonzero = fcmp one float %v, 0.0
    %amount = zext i1 %nonzero to i64
    call void @smalti_signal(ptr %ctx, ptr %their_cell, i64 %amount)
    %status = call i32 @smalti_wait(ptr %ctx, ptr %arena, i64 1, i64 1, ptr @text, ptr null)
    ret i32 %status""",
  text="shift",
  arena_bytes=8,
  zeroed=((0, 8),),
  collective=True,
)


def jitted(code, **options):
  return jax.jit(lambda x: kernels.run(code, x, **options))


def sharded(f, devices=None):
  mesh = jax.sharding.Mesh(devices or jax.devices(), ("x",))
  specs = {"in_specs": jax.P("x"), "out_specs": jax.P("x")}
  return jax.jit(jax.shard_map(f, mesh=mesh, check_vma=False, **specs))


def printed(f):
  with contextlib.redirect_stdout(io.StringIO()) as output:
    jax.block_until_ready(f())
  return output.getvalue()


class OneDeviceTest(absltest.TestCase):
  x = np.arange(64, dtype=np.float32)

  def test_result_on_any_number_of_threads(self):
    self.addCleanup(call.set_max_threads, None)
    for threads in 1, 2, 8:
      call.set_max_threads(threads)
      np.testing.assert_allclose(jitted(CUBE_ROOT)(self.x), np.cbrt(self.x), rtol=1e-6)

  def test_bad_thread_setting(self):
    with mock.patch.dict(os.environ, SMALTI_THREADS="many"):
      with self.assertRaisesRegex(ValueError, "SMALTI_THREADS must be a positive integer"):
        call.set_max_threads(None)

  def test_call_names_code_by_key(self):
    text = jitted(CUBE_ROOT).lower(self.x).as_text()
    self.assertIn("@smalti_kernel", text)
    self.assertIn(kernels.key(CUBE_ROOT), text)

  def test_serialized_executable_outlives_its_kernel(self):
    code = kernels.program("store i32 11, ptr %y\n ret i32 0")
    pickled = serialize_executable.serialize(jitted(code).lower(jnp.int32(0)).compile())
    jax.clear_caches()
    kernels.unload_unused()
    self.assertIsNone(_runtime.find_kernel(kernels.key(code)))
    loaded = serialize_executable.deserialize_and_load(
      *pickled, execution_devices=jax.devices()[:1]
    )
    kernels.unload_unused()
    self.assertEqual(loaded(jnp.int32(0)), 11)

  def test_aliased_result_starts_as_the_operand_and_leaves_it_alone(self):
    x = jnp.array([1, 2, 3])
    y = jitted(kernels.program("store i32 9, ptr %y\n ret i32 0"), in_place=True)(x)
    self.assertEqual((x.tolist(), y.tolist()), ([1, 2, 3], [9, 2, 3]))

  def test_errors_stay_with_their_calls_across_threads(self):
    f = jitted(CUBE_ROOT)

    def work(i):
      with self.assertRaisesRegex(jax.errors.JaxRuntimeError, f"element {i} is negative"):
        f(np.where(self.x >= i, -1, self.x)).block_until_ready()
      np.testing.assert_allclose(f(self.x + i), np.cbrt(self.x + i), rtol=1e-6)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
      list(pool.map(work, range(64)))

  def test_print_writes_whole_lines(self):
    code = kernels.program(
      "call void @smalti_print(ptr %ctx, ptr @text, ptr %x)\n" * 2 + "ret i32 0", text="a\n{} "
    )
    self.assertEqual(printed(lambda: jitted(code)(np.int32([7, 0]))), "a\n7 a\n7 \n")

  def test_ctrl_c(self):
    forever = kernels.program(
      """br label %loop
      loop:
        %status = call i32 @smalti_poll(ptr %ctx)
        %go = icmp eq i32 %status, 0
        br i1 %go, label %loop, label %stop
      stop:
        ret i32 %status"""
    )
    self.addCleanup(
      signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler)
    )
    compiled = jitted(forever).lower(self.x).compile()
    with self.assertRaises(KeyboardInterrupt):
      threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
      compiled(self.x).block_until_ready()
    np.testing.assert_allclose(jitted(CUBE_ROOT)(self.x), np.cbrt(self.x), rtol=1e-6)


class SeveralDevicesTest(absltest.TestCase):
  x = np.arange(1, 9, dtype=np.float32)

  def setUp(self):
    def in_lockstep(*args, **options):
      lowered = mlir.lower_jaxpr_to_module(*args, **options)
      rewrite.run(lowered, options["axis_context"], may_splice_kernels=False)
      return lowered

    name = f"{mlir.lower_jaxpr_to_module.__module__}.lower_jaxpr_to_module"
    self.enter_context(mock.patch(name, in_lockstep))

  def shift(self, x):
    return kernels.run(SHIFT, x)

  def test_ids_are_positions_in_the_mesh(self):
    for order in range(8), [5, 2, 7], [3]:
      x = self.x[: len(order)]
      y = sharded(self.shift, [jax.devices()[i] for i in order])(x)
      np.testing.assert_array_equal(y, np.roll(x, 1))

  def test_independent_kernels_and_xla_collectives_in_a_loop(self):
    def program(shift):
      def step(_, carry):
        a, b, c, d = carry
        return shift(a), shift(shift(b)), jax.lax.pmax(c, "x") + 1, jax.lax.pmin(shift(d), "x") + d

      return sharded(lambda x: jax.lax.fori_loop(0, 5, step, (x, x + 1, x + 2, x + 3)))

    ring = [(i, (i + 1) % 8) for i in range(8)]
    expected = program(lambda x: jax.lax.ppermute(x, "x", ring))(self.x)
    f = program(self.shift)
    for result in [f(self.x) for _ in range(5)]:
      np.testing.assert_array_equal(result, expected)

  def test_calls_from_several_threads(self):
    f = sharded(self.shift)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
      for i, y in enumerate(pool.map(lambda i: f(self.x + i), range(20))):
        np.testing.assert_array_equal(y, np.roll(self.x + i, 1))

  def test_deadlock(self):
    f = sharded(self.shift)
    with self.assertRaisesRegex(
      jax.errors.JaxRuntimeError, r"deadlock.*\n  device 3: shift \(holds 0, needs 1\)$"
    ):
      f(self.x - 3).block_until_ready()
    np.testing.assert_array_equal(f(self.x), np.roll(self.x, 1))

  def test_an_earlier_kernels_error_on_one_device_reaches_all(self):
    f = sharded(lambda x: self.shift(kernels.run(CUBE_ROOT, x)[:1]))
    x = np.full(8 * 64, 8, np.float32)
    for shard in f(np.where(np.arange(x.size) == 5 * 64 + 2, -1, x)).addressable_shards:
      with self.assertRaisesRegex(jax.errors.JaxRuntimeError, "element 2 is negative"):
        shard.data.block_until_ready()
    np.testing.assert_allclose(f(x), np.full(8, 2.0), rtol=1e-6)

  def test_an_error_on_one_device_does_not_strand_the_others_in_a_psum(self):
    f = sharded(lambda x: jax.lax.psum(kernels.run(CUBE_ROOT, x), "x"))
    x = np.full(8 * 64, 8, np.float32)
    with self.assertRaisesRegex(jax.errors.JaxRuntimeError, "device 7: element 63 is negative"):
      f(np.append(x[:-1], np.float32(-1))).block_until_ready()
    np.testing.assert_allclose(f(x), np.full(8 * 64, 16.0), rtol=1e-6)

  def test_devices_may_run_a_kernel_different_numbers_of_times(self):
    def roots(x):
      steps = jax.lax.axis_index("x") % 3
      return jax.lax.fori_loop(0, steps, lambda _, x: kernels.run(CUBE_ROOT, x), x)

    y = sharded(roots)(np.full(8 * 64, 512, np.float32))
    np.testing.assert_allclose(np.asarray(y)[::64], [512, 8, 2, 512, 8, 2, 512, 8], rtol=1e-6)

  def test_side_effects_in_a_program_that_xla_partitions(self):
    mesh = jax.sharding.Mesh(jax.devices(), ("x",))
    x = jax.device_put(np.full(64, 8, np.float32), jax.NamedSharding(mesh, jax.P("x")))
    say = kernels.program(
      "call void @smalti_print(ptr %ctx, ptr @text, ptr null)\n ret i32 0", text="said"
    )

    @jax.jit
    def f(x):
      kernels.run_for_effect(say, x)
      return kernels.run(CUBE_ROOT, x, has_side_effect=True)

    results = []
    self.assertEqual(printed(lambda: results.append(f(x)) or results), "said\n" * 8)
    np.testing.assert_allclose(results[0], np.full(64, 2.0), rtol=1e-6)

  def test_needs_every_mesh_axis(self):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (4, 2)), ("x", "y"))
    specs = {"in_specs": jax.P("x"), "out_specs": jax.P("x")}
    f = jax.shard_map(self.shift, mesh=mesh, axis_names={"x"}, check_vma=False, **specs)
    with self.assertRaisesRegex(ValueError, "shard_map over all the axes"):
      jax.jit(f)(self.x)


if __name__ == "__main__":
  absltest.main()
