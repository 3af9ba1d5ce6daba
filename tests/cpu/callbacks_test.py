"""Python callbacks and breakpoints inside kernels."""

import contextlib
import gc
import io
import itertools
import sys
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.tests.kernels import assert_equal, in_kernel, like, ramp

jax.config.update("jax_num_cpu_devices", 4)

_ERRORS = jax.errors.JaxRuntimeError, ValueError
_X = ramp(32, 128)
_ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))


def _by_rows(function, **options):
  def kernel(x_ref, o_ref):
    o_ref[...] = function(x_ref[...])

  return pl.pallas_call(kernel, like(_X), grid=4, in_specs=[_ROWS], out_specs=_ROWS, **options)


def _sharded(f):
  mesh = jax.sharding.Mesh(jax.devices(), ("x",))
  return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False))


def tearDownModule():
  # JAX raises the error of the last call with effects again at exit.
  _sharded(lambda x: io_callback(abs, x, x))(_X)


class CallbackTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(smalti.enabled("tpu-v5e"))

  @parameterized.parameters(
    {}, {"interpret": True}, {"interpret": pltpu.InterpretParams()}, {"sanitize": True}
  )
  def test_in_grid_order(self, sanitize=False, **options):
    seen = []

    def count(step, x):
      seen.append(("io", int(step), float(x.sum())))
      return np.float32(len(seen))

    def function(x):
      jax.debug.callback(
        lambda *, step, tag: seen.append((tag, int(step))), step=pl.program_id(0), tag="a"
      )
      doubled = jax.pure_callback(lambda tree: {"y": 2 * tree[0]}, {"y": x}, [x])["y"]
      return doubled + io_callback(count, x[0, 0], pl.program_id(0), x[:, :2], ordered=True)

    parallel = pltpu.CompilerParams(dimension_semantics=["parallel"])
    with smalti.enabled("tpu-v5e", sanitize=sanitize):
      got = _by_rows(function, compiler_params=parallel, **options)(_X)
    assert_equal(got, 2 * _X + np.repeat([2, 4, 6, 8], 8)[:, None].astype(np.float32))
    sums = _X.reshape(4, 8, 128)[..., :2].sum((1, 2))
    self.assertEqual(seen, [x for i in range(4) for x in (("a", i), ("io", i, sums[i]))])

  @parameterized.product(
    dtype=("bool", "int4", "uint4", "float4_e2m1fn", "bfloat16", "int32", "complex64"),
    shape=((), (0, 2), (3, 5)),
  )
  def test_types(self, dtype, shape):
    x = (np.arange(np.prod(shape)).reshape(shape) % 5 - 2 * (dtype != "uint4")).astype(dtype)
    x = x * np.complex64(1 + 2j) if dtype == "complex64" else x

    def flip(got):
      self.assertIsInstance(got, jax.Array)
      np.testing.assert_array_equal(got, x, strict=True)
      return np.flip(x)

    assert_equal(in_kernel(lambda x: jax.pure_callback(flip, x, x))(x), np.flip(x))

  def test_uniform_transposed_and_key_arguments(self):
    seen = []

    def function(x):
      jax.debug.callback(
        lambda *args: seen.extend(args), jnp.ones((4, 128)), x.T + 1, jax.random.key(3)
      )
      return x

    in_kernel(function)(_X)
    jax.effects_barrier()
    assert_equal(seen[0], np.ones((4, 128), np.float32))
    assert_equal(seen[1], _X.T + 1)
    self.assertEqual(seen[2], jax.random.key(3))

  def test_like_kernels_keep_their_own_callbacks_and_drop_them(self):
    def run(factor):
      scale = lambda x: factor * x
      assert_equal(in_kernel(lambda x: jax.pure_callback(scale, x, x))(_X), factor * _X)
      return weakref.ref(scale)

    first, _ = run(2), run(3)
    jax.clear_caches()
    run(4)
    gc.collect()
    self.assertIsNone(first())

  def test_an_exception_reaches_the_caller(self):
    def check(step, x):
      if step == 2 and x[0, 0]:
        raise KeyError("third {step}")

    call = jax.jit(_by_rows(lambda x: jax.debug.callback(check, pl.program_id(0), x) or x))
    pattern = r"(?s)callbacks_test.py:\d+, grid position \(2\).*KeyError: 'third \{step\}'"
    with self.assertRaisesRegex(_ERRORS, pattern):
      call(_X).block_until_ready()
    assert_equal(call(0 * _X), 0 * _X)

  @parameterized.parameters(KeyboardInterrupt, SystemExit)
  @absltest.skipUnless(hasattr(sys, "monitoring"), "needs Python 3.12")
  def test_leaving_the_program(self, exception):
    leave = mock.Mock(side_effect=exception)
    with self.assertRaises(exception):
      _by_rows(lambda x: jax.debug.callback(leave) or x)(_X).block_until_ready()
    leave.assert_called_once()

  def test_a_wrong_result_is_an_error(self):
    with self.assertRaisesRegex(
      _ERRORS, r"result 0 has the shape \(128,\).*in place of \(8, 128\)"
    ):
      _by_rows(lambda x: jax.pure_callback(lambda x: x[0], x, x))(_X).block_until_ready()

  def test_costly_jax_code_on_every_device_at_once(self):
    square = lambda x: (jnp.tile(x, (64, 1)) @ jnp.eye(128))[:8] + in_kernel(jnp.negative)(2 * x)
    assert_equal(_sharded(in_kernel(lambda x: jax.pure_callback(square, x, x)))(_X), -_X)

  def test_once_for_all_devices_outside_shard_map(self):
    counter = itertools.count()

    def function(x):
      pl.debug_print("step {}", pl.program_id(0))
      return x + io_callback(lambda: np.float32(next(counter)), x[0, 0])

    x = jax.device_put(_X, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), P("x")))
    with contextlib.redirect_stdout(io.StringIO()) as output:
      shards = jax.jit(_by_rows(function))(x).block_until_ready().addressable_shards
    self.assertEqual(output.getvalue(), "".join(f"step {i}\n" for i in range(4)))
    self.assertLen(shards, 4)
    for shard in shards:
      assert_equal(shard.data, (_X + np.repeat(np.float32(range(4)), 8)[:, None])[shard.index])

  def test_deep_recursion_in_a_kernel_on_fibers(self):
    def depth(n):
      return sum(map(depth, [n - 1])) + 1 if n else 0

    def kernel(x_ref, o_ref, send, receive):
      target = ((lax.axis_index("x") + 1) % 4,)
      pltpu.async_remote_copy(x_ref, o_ref, send, receive, target).wait()
      o_ref[...] += jax.pure_callback(lambda: jnp.sqrt(depth(400.0)), o_ref[0, 0])

    semaphores = [pltpu.SemaphoreType.DMA] * 2
    call = pl.pallas_call(kernel, like(_X[:8]), scratch_shapes=semaphores)
    assert_equal(_sharded(call)(_X), np.roll(_X, 8, 0) + 20)

  def test_gpu_threads(self):
    seen = []

    def kernel(o_ref):
      jax.debug.callback(lambda *ids: seen.append([*map(int, ids)]), *map(lax.axis_index, "gt"))

    options = {"grid": (2,), "grid_names": ("g",), "num_threads": 2, "thread_name": "t"}
    with smalti.enabled("h100"):
      plgpu.kernel(kernel, out_type=like(_X), **options)().block_until_ready()
    self.assertEqual([sorted(seen[:2]), sorted(seen[2:])], [[[g, 0], [g, 1]] for g in (0, 1)])

  def test_breakpoint_shows_values_and_refs(self):
    typed, shown = io.StringIO("p int(step), total, x_ref[1, 2]\nc\n" * 2), io.StringIO()

    def kernel(x_ref, o_ref, done):
      step, total, row = pl.program_id(0), x_ref[0, :2].sum(), x_ref.at[0]  # noqa: F841
      jax.debug.breakpoint(stdin=typed, stdout=shown, backend="cli")
      o_ref[...] = x_ref[...]

    options = {"in_specs": [_ROWS], "out_specs": _ROWS, "scratch_shapes": [pltpu.SemaphoreType.DMA]}
    call = pl.pallas_call(kernel, like(_X[:16]), grid=2, **options)
    assert_equal(jax.jit(lambda outer: call(outer))(_X[:16]), _X[:16])
    for i, x in enumerate(np.split(_X[:16], 2)):
      self.assertIn(str((i, jnp.asarray(x[0, :2].sum()), jnp.asarray(x[1, 2]))), shown.getvalue())

  def test_other_kernels_run_no_python(self):
    call = jax.jit(_by_rows(jnp.negative))
    call(_X)
    x, calls = jnp.asarray(_X), []
    call(x)
    sys.setprofile(lambda frame, event, _: calls.append(frame) if event == "call" else None)
    call(x).block_until_ready()
    sys.setprofile(None)
    self.assertEmpty(calls)


class StrictTest(parameterized.TestCase):
  def test_a_tpu_drops_debug_callbacks(self):
    calls = []
    with smalti.enabled("tpu-v5e", strict=True), self.assertWarnsRegex(UserWarning, "will not run"):
      assert_equal(_by_rows(lambda x: jax.debug.callback(calls.append, x) or x)(_X), _X)
    self.assertEmpty(calls)

  @parameterized.parameters(
    ("pure_callback", lambda x: jax.pure_callback(abs, x, x)),
    ("io_callback", lambda x: io_callback(abs, x, x)),
  )
  def test_a_tpu_refuses_the_others(self, name, function):
    with smalti.enabled("tpu-v5e", strict=True), self.assertRaisesRegex(NotImplementedError, name):
      _by_rows(function)(_X)

  def test_a_gpu_refuses_debug_callbacks(self):
    def kernel(x_ref, o_ref):
      jax.debug.callback(abs, x_ref[0, 0])
      o_ref[...] = x_ref[...]

    refusal = self.assertRaisesRegex(NotImplementedError, "debug_callback")
    with smalti.enabled("h100", strict=True), refusal:
      plgpu.kernel(kernel, out_type=like(_X))(_X)


if __name__ == "__main__":
  absltest.main()
