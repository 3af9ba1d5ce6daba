"""A kernel's error on one device is an exception, whatever the others are doing at the time."""

import concurrent.futures
import functools
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.experimental import custom_partitioning, io_callback
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.jaxlib_ext.runtime import _runtime
from smalti.tests import harness

jax.config.update("jax_num_cpu_devices", 4)

S = jax.ShapeDtypeStruct
# Once a jitted function has succeeded, JAX's fast path reports its failures as ValueError.
_ERRORS = jax.errors.JaxRuntimeError, ValueError
_GOOD = np.zeros(4, np.int32)


def _bad(*devices):
  return np.int32([8 + i if i in devices else 0 for i in range(4)])


def _mesh(*sizes):
  devices = np.reshape(jax.devices()[: np.prod(sizes)], sizes)
  return jax.sharding.Mesh(devices, ("x", "y")[: len(sizes)])


def _sharded(f, mesh=None, **options):
  options = {"in_specs": P("x"), "out_specs": P("x"), "check_vma": False, **options}
  return jax.shard_map(f, mesh=mesh or _mesh(4), **options)


def _one(at, effects=False):
  """`[1]`, if `at[0]` is below 8."""

  def kernel(at_ref, o_ref, scratch):
    scratch[at_ref[0]] = 1
    o_ref[0] = scratch[at_ref[0]]

  return pl.pallas_call(
    kernel,
    S((1,), np.int32),
    scratch_shapes=[pltpu.SMEM((8,), np.int32)],
    compiler_params=pltpu.CompilerParams(has_side_effects=effects),
  )(at)


def _send(x, target, sends=lambda: True, receives=lambda: True):
  def kernel(x_ref, o_ref, sent, received):
    copy = pltpu.make_async_remote_copy(x_ref, o_ref, sent, received, (target(),))
    pl.when(sends())(lambda: (copy.start(), copy.wait_send()) and None)
    pl.when(receives())(copy.wait_recv)

  anywhere = pl.BlockSpec(memory_space=pl.ANY)
  options = {"in_specs": [anywhere], "out_specs": anywhere}
  semaphores = [pltpu.SemaphoreType.DMA] * 2
  return pl.pallas_call(kernel, S(x.shape, x.dtype), scratch_shapes=semaphores, **options)(x)


def _me():
  return lax.axis_index("x")


def _shift(x):
  return _send(x, lambda: (_me() + 1) % 4)


def _count_to(limit, step):
  """Never ends on poison, which is -1."""
  return lax.while_loop(lambda n: n[0] != limit, lambda n: n + step(), jnp.zeros(1, np.int32))


def _psum(x):
  return lax.psum(x, "x")


def _on_shards(f):
  split = custom_partitioning.custom_partitioning(lambda at: jnp.ones_like(at))
  split.def_partition(
    partition=lambda mesh, args, _: (mesh, f, args[0].sharding, (args[0].sharding,)),
    sharding_rule="i -> i",
  )
  return split


def _uneven_trips(at):
  inner = lambda _, n: n + lax.cond(_me() != 0, _one, jnp.ones_like, at)
  outer = lambda n, _: (_psum(lax.fori_loop(0, _me(), inner, 0 * n)), None)
  return lax.scan(outer, 0 * at, length=3)[0]


def _by_turns(at):
  step = jax.jit(lambda: lax.cond(_me() % 2 == 1, _one, jnp.ones_like, at))
  return _psum(step() + lax.cond(_me() < 3, step, lambda: 0 * at))


# Each maps an index for each device to the value beside it, and fails if the second index is 9.
_PROGRAMS = {
  "psum": (lambda: _sharded(lambda at: _psum(_one(at))), 4),
  "independent_psum": (lambda: _sharded(lambda at: _one(at) + _psum(at + 1)), 5),
  "collective_kernel": (lambda: _sharded(lambda at: _shift(_one(at))), 1),
  "sum_that_xla_partitions": (lambda: lambda at: _sharded(_one)(at).sum(), 4),
  "result_that_cannot_be_split": (lambda: lambda at: _sharded(_one)(at)[1:], 1),
  "replicated": (lambda: lambda at: _one(at[1:2]) + at.sum(), 1),
  "partly_manual": (
    lambda: _sharded(lambda at: _psum(_one(at[1:])), _mesh(2, 2), axis_names={"x"}),
    2,
  ),
  "loop_in_partly_manual": (
    lambda: _sharded(
      lambda at: _count_to(6, lambda: _psum(_one(at[1:], True))), _mesh(2, 2), axis_names={"x"}
    ),
    6,
  ),
  "nested_shard_maps": (
    lambda: _sharded(
      jax.shard_map(
        lambda at: lax.psum(_one(at), ("x", "y")),
        in_specs=P("y"),
        out_specs=P("y"),
        axis_names={"y"},
        check_vma=False,
      ),
      _mesh(2, 2),
      axis_names={"x"},
    ),
    4,
  ),
  "loop_on_own_result": (lambda: _sharded(lambda at: _psum(_count_to(3, lambda: _one(at)))), 12),
  "loop_with_psum": (lambda: _sharded(lambda at: _count_to(3, lambda: _one(at) + _psum(at))), 3),
  "loop_on_summed_result": (
    lambda: _sharded(lambda at: _count_to(8, functools.partial(abs, _psum(_one(at))))),
    8,
  ),
  "kernel_in_a_condition": (
    lambda: _sharded(
      lambda at: lax.while_loop(lambda n: n[0] != 8 * _one(at)[0], lambda n: n + _psum(1), 0 * at)
    ),
    8,
  ),
  "loop_around_shard_map": (lambda: lambda at: _count_to(8, lambda: _sharded(_one)(at).sum()), 8),
  "branch_with_psum": (
    lambda: _sharded(lambda at: lax.cond(_one(at)[0] > 0, _psum, jnp.negative, at + 1)),
    4,
  ),
  "uneven_trips": (lambda: _sharded(_uneven_trips), 6),
  "function_called_twice": (lambda: _sharded(_by_turns), 7),
  "custom_partitioning": (lambda: lambda at: _on_shards(_one)(at).sum(), 4),
  "custom_partitioning_after_a_kernel": (
    lambda: lambda at: _on_shards(_one)(at + _sharded(_one)(0 * at) - 1).sum(),
    4,
  ),
}


def tearDownModule():
  # JAX raises the error of the last call with effects again at exit.
  jax.jit(_sharded(lambda at: io_callback(abs, at, at)))(_GOOD)


class DevicesTest(harness.TpuTestCase):
  def tearDown(self):
    self.assertEqual(_runtime.live_executions(), 0)

  def place(self, at, mesh=None):
    return jax.device_put(at, jax.NamedSharding(mesh or _mesh(4), P("x")))

  def assertFails(self, pattern, f, *args):
    """Every shard of the result must hold the error, or a later call would wait for some."""
    try:
      results = f(*args).addressable_shards
    except _ERRORS as error:
      return self.assertRegex(str(error), pattern)
    for shard in results:
      with self.assertRaisesRegex(_ERRORS, pattern):
        shard.data.block_until_ready()

  @parameterized.named_parameters((name, *case) for name, case in _PROGRAMS.items())
  def test_error_then_success(self, make, expected):
    f = jax.jit(make())
    mesh = _mesh(2, 2) if "manual" in self.id() or "nested" in self.id() else None
    for _ in range(5):
      self.assertFails(r"out of bounds write to `scratch`: \[9:", f, self.place(_bad(1), mesh))
      np.testing.assert_array_equal(f(self.place(_GOOD, mesh)), expected)

  def test_uneven_map(self):
    f = smalti.partition(lambda at: lax.map(_one, at).sum(0), mesh=_mesh(2), in_specs=P("x"))
    with self.assertRaisesRegex(_ERRORS, "out of bounds"):
      np.asarray(f(np.int32([[0], [9], [0]])))
    np.testing.assert_array_equal(np.asarray(f(np.int32([[0], [1], [0]]))), 3)

  def test_pmap(self):
    f = jax.pmap(lambda at: _psum(_one(at)), axis_name="x")
    self.assertFails("device 2: out of bounds", f, _bad(2)[:, None])
    np.testing.assert_array_equal(f(_GOOD[:, None]), 4)

  def test_explicit_mesh_and_donation(self):
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
      step = jax.shard_map(lambda at: at + _psum(_one(at)), out_specs=P("x"), check_vma=False)
      f = jax.jit(lambda at: lax.fori_loop(0, 2, lambda _, at: step(at), at), donate_argnums=0)
      at = jax.device_put(_GOOD, P("x"))
      self.assertNotIn("smalti_loop", f.lower(at).as_text())
      result = f(at)
      self.assertTrue(at.is_deleted())
      np.testing.assert_array_equal(result, 8)
      self.assertFails("out of bounds", f, result)

  def test_the_lowest_device_is_reported_though_it_is_late(self):
    def stagger(device):
      time.sleep(0.3 * int(device == 1))
      return np.int32(0)

    f = jax.jit(_sharded(lambda at: _psum(_one(at + io_callback(stagger, at[0], _me())))))
    np.testing.assert_array_equal(f(_GOOD), 4)
    self.assertFails(r"device 1: .*\[9:", f, _bad(1, 3))

  def test_poison_does_not_hide_the_first_error(self):
    f = jax.jit(_sharded(lambda at: _one(-20 * _shift(_one(at)) + 20)))
    self.assertFails(r"device 3: .*\[11:", f, _bad(3))

  def test_a_long_loop_ends_at_an_error(self):
    f = jax.jit(_sharded(lambda at: lax.fori_loop(0, 2**30, lambda _, n: _psum(_one(at)), at)))
    self.assertFails("out of bounds", f, _bad(1))

  def test_calls_that_are_fed_a_failed_result(self):
    f = jax.jit(_sharded(lambda at: _psum(_one(at)) - 4))
    self.assertFails("device 3: out of bounds", lambda at: f(f(f(at))), _bad(3))

  def test_threads_keep_their_errors(self):
    f = jax.jit(_sharded(lambda at: _psum(_one(at))))

    def work(i):
      if i % 2:
        np.testing.assert_array_equal(f(_GOOD), 4)
      else:
        self.assertFails(rf"\[{8 + i}:", f, np.int32([0, 0, 8 + i, 0]))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
      list(pool.map(work, range(100)))

  def test_no_callback_sees_poison(self):
    seen = []

    def program(at):
      total = _psum(_one(at))
      return io_callback(lambda x: seen.append(int(x[0])) or x, total, total)

    f = jax.jit(_sharded(program))
    np.testing.assert_array_equal(f(_GOOD), 4)
    jax.effects_barrier()
    self.assertFails("out of bounds", f, _bad(1))
    self.assertEqual(seen, [4] * 4)

  def test_ordered_callback_outside_shard_map(self):
    seen = []

    @jax.jit
    def f(at):
      total = _sharded(_one)(at).sum()
      return io_callback(lambda x: seen.append(int(x)) or x, total, total, ordered=True)

    self.assertEqual((f(_GOOD), seen), (4, [4]))

  def test_a_callback_that_raises_keeps_no_device_waiting(self):
    def load(at):
      if at[0]:
        raise OSError("no such batch")
      return at

    f = jax.jit(_sharded(lambda at: _psum(_shift(io_callback(load, at, at)))))
    self.assertFails("OSError: no such batch", f, _bad(2))
    np.testing.assert_array_equal(f(_GOOD), 0)

  @parameterized.named_parameters(
    ("branch", lambda x: lax.cond(_me() != 2, _shift, jnp.negative, x)),
    ("trips", lambda x: lax.fori_loop(0, 2 - (_me() == 2), lambda _, x: _shift(x), x)),
  )
  def test_a_skipped_collective_kernel_is_a_deadlock(self, program):
    f = jax.jit(_sharded(lambda x: _psum(program(x))))
    self.assertFails("(?s)deadlock: device 2 never reached.*device 2 is absent", f, _GOOD)

  def test_a_collective_kernel_runs_without_devices_that_it_does_not_need(self):
    swap = lambda x: _send(x, lambda: _me() ^ 1)
    f = _sharded(lambda x: lax.fori_loop(0, 2 + _me() // 2, lambda _, x: swap(x), x))
    np.testing.assert_array_equal(jax.jit(f)(np.arange(4)), [0, 1, 3, 2])

  def test_no_collective_is_added(self):
    f = jax.jit(_sharded(lambda at: _count_to(3, lambda: _one(at))))
    self.assertNotRegex(f.lower(_GOOD).compile().as_text(), "all-reduce|all-gather|permute")


class SideEffectTest(harness.TpuTestCase):
  @parameterized.named_parameters(
    ("one_device", lambda f: f),
    ("replicated", lambda f: lambda at: f(lax.with_sharding_constraint(at, _on_two()))),
    ("shard_map", lambda f: _sharded(f, _mesh(2))),
    ("partly_manual", lambda f: _sharded(f, _mesh(2, 2), axis_names={"x"})),
  )
  def test_side_effects(self, place):
    def calls(effects, uses):
      def f(at):
        a, b = _one(at, effects), _one(at, effects)
        return at + a + b if uses else at + 1

      text = jax.jit(place(f)).lower(_GOOD).compile().as_text()
      return len(re.findall(r'smalti = "\w*kernel"', text))

    kinds = False, pltpu.SideEffectType.DATAFLOW_SIDE_EFFECTING, True
    self.assertEqual([calls(kind, uses=True) for kind in kinds], [1, 2, 2])
    self.assertEqual([calls(kind, uses=False) for kind in (False, True)], [0, 2])
    with self.assertRaisesRegex(_ERRORS, "out of bounds"):
      np.asarray(jax.jit(place(lambda at: (_one(at, True), at + 1)[1]))(_bad(0)))


def _on_two():
  return jax.NamedSharding(_mesh(2), P())


if __name__ == "__main__":
  absltest.main()
