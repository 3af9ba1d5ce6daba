"""Calls of a partitioned function: arguments, results and what is remembered."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.sharding import NamedSharding

from smalti.jaxlib_ext.arrays import creation, uneven
from smalti.xla_spmd import api
from smalti.xla_spmd import partition_test_util as devices
from smalti.xla_spmd.partition_test_util import assert_same, check, ramp

X = P("x")


class CallTest(parameterized.TestCase):
  @parameterized.parameters(False, True)
  def test_results_are_plain_where_the_sharding_divides(self, explicit):
    mesh = devices.mesh(4, explicit=explicit)
    f = api.Partitioned(lambda x: {"same": x * 2, "cut": x[1:]}, mesh=mesh, in_specs=X)
    with jax.set_mesh(mesh):
      results = f(ramp(8, 3))
    self.assertIsInstance(results["same"], jax.Array)
    self.assertIsInstance(results["cut"], uneven.UnevenArray)
    self.assertEqual(results["cut"].sharding, NamedSharding(mesh, X))
    assert_same(results, {"same": ramp(8, 3) * 2, "cut": ramp(8, 3)[1:]})

  def test_results_go_back_in_without_tracing_again(self):
    traces = []

    def step(state, rate):
      traces.append(1)
      return {name: x + rate * x.sum() for name, x in state.items()}

    specs = {"a": X, "b": P(None, "x")}
    f = api.Partitioned(step, mesh=devices.mesh(3), in_specs=(specs, P()), out_specs=specs)
    state = expected = {"a": ramp(7), "b": ramp(2, 6)}
    for rate in (0.5, 0.25, 0.125):
      state = f(state, rate)
    self.assertLen(traces, 1)
    for rate in (0.5, 0.25, 0.125):
      expected = step(expected, rate)
    assert_same(state, expected)

  def test_a_changed_setting_traces_again(self):
    f = api.Partitioned(lambda x: x + jnp.ones(5), mesh=devices.mesh(2), in_specs=X)
    self.assertEqual(f(ramp(5)).dtype, np.float32)
    with jax.enable_x64():
      self.assertEqual(f(ramp(5)).dtype, np.float64)

  def test_arguments_are_moved_from_wherever_they_are(self):
    mesh, x = devices.mesh(3, 2), ramp(7, 4)
    f = api.Partitioned(jnp.negative, mesh=mesh, in_specs=P("x", "y"))
    for given in (
      jnp.asarray(x),
      creation.device_put(x, NamedSharding(mesh, P(("y", "x")))),
      creation.device_put(x, NamedSharding(devices.mesh(4), P(None, "x"))),
    ):
      assert_same(f(given), -x)

  def test_none_is_replicated_or_static(self):
    def fn(x, bias, axis, name):
      return getattr(jnp, name)(x + bias, axis)

    f = api.Partitioned(fn, mesh=devices.mesh(3), in_specs=(X, None, None, None))
    for args in ((ramp(5, 2), ramp(2), 0, "sum"), (ramp(5, 2), ramp(2), 1, "max")):
      assert_same(f(*args), fn(*args))

  def test_no_arguments_and_no_elements(self):
    check(lambda: (jnp.arange(7), 3.0), (2,), (), (), (X, P()))
    check(lambda x: (x + 1, x.sum(0)), (2, 2), [ramp(0, 3)], P("x", "y"))

  def test_keys_as_results(self):
    f = api.Partitioned(
      lambda k: jax.random.split(k, 5), mesh=devices.mesh(2), in_specs=P(), out_specs=X
    )
    data = api.Partitioned(jax.random.key_data, mesh=devices.mesh(2), in_specs=X)
    key = jax.random.key(4)
    assert_same(data(f(key)), jax.random.key_data(jax.random.split(key, 5)))

  def test_host_callbacks_run_once_on_whole_arrays(self):
    seen = []

    def fn(x):
      jax.debug.callback(seen.append, x)
      return jax.pure_callback(np.flip, x, x)

    with self.assertWarnsRegex(UserWarning, "host needs whole arrays"):
      assert_same(api.Partitioned(fn, mesh=devices.mesh(3), in_specs=X)(ramp(5)), ramp(5)[::-1])
    jax.effects_barrier()
    assert_same(seen, [ramp(5)])

  def test_shard_map_inside(self):
    mesh = devices.mesh(2, 2)
    inner = jax.shard_map(lambda x: lax.psum(x * 2, "x") + x, mesh=mesh, in_specs=X, out_specs=X)
    check(lambda x: inner(x[1:] + 1)[1:], (2, 2), [ramp(7, 3)], X)

  def test_a_function_written_for_explicit_axes(self):
    mesh = devices.mesh(2, explicit=True)
    bias = jax.device_put(ramp(4, 6), NamedSharding(mesh, X))
    double = jax.shard_map(lambda x: x * 2, mesh=mesh, in_specs=X, out_specs=X)

    def fn(x):
      return jax.sharding.reshard(double(x) + bias, P(None, "x"))

    result = api.Partitioned(fn, mesh=mesh, in_specs=X)(ramp(4, 6))
    self.assertEqual(result.sharding.spec, P(None, "x"))
    assert_same(result, 3 * ramp(4, 6))

  def test_refs_inside(self):
    def fn(x):
      ref = jax.new_ref(x)
      ref[1] += x.sum(0)
      return ref[...]

    with warnings.catch_warnings(action="ignore"):
      assert_same(api.Partitioned(fn, mesh=devices.mesh(2), in_specs=X)(ramp(5, 2)), fn(ramp(5, 2)))


if __name__ == "__main__":
  absltest.main()
