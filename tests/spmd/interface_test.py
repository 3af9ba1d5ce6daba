"""`smalti.partition` as its users see it: specs, results, plans, errors and transformations."""

import inspect
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.sharding import AbstractMesh, NamedSharding

import smalti
from smalti.tests.spmd import devices
from smalti.tests.spmd.devices import assert_same, check, ramp

X = P("x")


def next_line():
  return inspect.currentframe().f_back.f_lineno + 1


def kinds(plan):
  return [collective.kind for collective in plan.collectives]


class CallTest(parameterized.TestCase):
  @parameterized.parameters(False, True)
  def test_results_are_plain_where_the_sharding_divides(self, explicit):
    mesh = devices.mesh(4, explicit=explicit)
    f = smalti.partition(lambda x: {"same": x * 2, "cut": x[1:]}, mesh=mesh, in_specs=X)
    with jax.set_mesh(mesh):
      results = f(ramp(8, 3))
    self.assertIsInstance(results["same"], jax.Array)
    self.assertIsInstance(results["cut"], smalti.UnevenArray)
    self.assertEqual(results["cut"].sharding, NamedSharding(mesh, X))
    assert_same(results, {"same": ramp(8, 3) * 2, "cut": ramp(8, 3)[1:]})

  def test_results_go_back_in_without_tracing_again(self):
    traces = []

    def step(state, rate):
      traces.append(1)
      return {name: x + rate * x.sum() for name, x in state.items()}

    specs = {"a": X, "b": P(None, "x")}
    f = smalti.partition(step, mesh=devices.mesh(3), in_specs=(specs, P()), out_specs=specs)
    state = expected = {"a": ramp(7), "b": ramp(2, 6)}
    for rate in (0.5, 0.25, 0.125):
      state = f(state, rate)
    self.assertLen(traces, 1)
    for rate in (0.5, 0.25, 0.125):
      expected = step(expected, rate)
    assert_same(state, expected)

  def test_a_changed_setting_traces_again(self):
    f = smalti.partition(lambda x: x + jnp.ones(5), mesh=devices.mesh(2), in_specs=X)
    self.assertEqual(f(ramp(5)).dtype, np.float32)
    with jax.enable_x64():
      self.assertEqual(f(ramp(5)).dtype, np.float64)

  def test_arguments_are_moved_from_wherever_they_are(self):
    mesh, x = devices.mesh(3, 2), ramp(7, 4)
    f = smalti.partition(jnp.negative, mesh=mesh, in_specs=P("x", "y"))
    for given in (
      jnp.asarray(x),
      smalti.device_put(x, NamedSharding(mesh, P(("y", "x")))),
      smalti.device_put(x, NamedSharding(devices.mesh(4), P(None, "x"))),
    ):
      assert_same(f(given), -x)

  def test_none_is_replicated_or_static(self):
    def fn(x, bias, axis, name):
      return getattr(jnp, name)(x + bias, axis)

    f = smalti.partition(fn, mesh=devices.mesh(3), in_specs=(X, None, None, None))
    for args in ((ramp(5, 2), ramp(2), 0, "sum"), (ramp(5, 2), ramp(2), 1, "max")):
      assert_same(f(*args), fn(*args))

  def test_no_arguments_and_no_elements(self):
    check(lambda: (jnp.arange(7), 3.0), (2,), (), (), (X, P()))
    check(lambda x: (x + 1, x.sum(0)), (2, 2), [ramp(0, 3)], P("x", "y"))

  def test_keys_as_results(self):
    f = smalti.partition(
      lambda k: jax.random.split(k, 5), mesh=devices.mesh(2), in_specs=P(), out_specs=X
    )
    data = smalti.partition(jax.random.key_data, mesh=devices.mesh(2), in_specs=X)
    key = jax.random.key(4)
    assert_same(data(f(key)), jax.random.key_data(jax.random.split(key, 5)))

  def test_host_callbacks_run_once_on_whole_arrays(self):
    seen = []

    def fn(x):
      jax.debug.callback(seen.append, x)
      return jax.pure_callback(np.flip, x, x)

    with self.assertWarnsRegex(UserWarning, "host needs whole arrays"):
      assert_same(smalti.partition(fn, mesh=devices.mesh(3), in_specs=X)(ramp(5)), ramp(5)[::-1])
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

    result = smalti.partition(fn, mesh=mesh, in_specs=X)(ramp(4, 6))
    self.assertEqual(result.sharding.spec, P(None, "x"))
    assert_same(result, 3 * ramp(4, 6))

  def test_refs_inside(self):
    def fn(x):
      ref = jax.new_ref(x)
      ref[1] += x.sum(0)
      return ref[...]

    with warnings.catch_warnings(action="ignore"):
      assert_same(
        smalti.partition(fn, mesh=devices.mesh(2), in_specs=X)(ramp(5, 2)), fn(ramp(5, 2))
      )


class PlanTest(parameterized.TestCase):
  def plan(self, fn, shapes, in_specs, out_specs=None, mesh=(4, 4)):
    f = smalti.partition(
      fn, mesh=AbstractMesh(mesh, ("x", "y")), in_specs=in_specs, out_specs=out_specs
    )
    return f.plan(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))

  @parameterized.parameters(
    (P(), P("x", "y"), []),
    (P("x"), P(("x", "y")), []),
    (P("x"), P("y"), ["collective-permute"]),
    (P(("x", "y")), P(("y", "x")), ["collective-permute"]),
    (P("x"), P(None, "x"), ["all-to-all"]),
    (P("x", "y"), P("x"), ["all-gather"]),
  )
  def test_reshards(self, source, target, expected):
    self.assertEqual(kinds(self.plan(jnp.sin, [(64, 64)], source, target)), expected)

  @parameterized.parameters((P(), "all-reduce"), (X, "reduce-scatter"))
  def test_contraction(self, result, expected):
    plan = self.plan(jnp.dot, [(64, 64)] * 2, (P(None, "x"), X), result)
    self.assertEqual(kinds(plan), [expected])

  def test_the_smaller_operand_moves(self):
    plan = self.plan(jnp.dot, [(4096, 64), (64, 64)], (X, X))
    self.assertEqual([(c.kind, c.bytes) for c in plan.collectives], [("all-gather", 16 * 64 * 4)])

  def test_a_conflict_is_settled_in_favour_of_the_consumers(self):
    plan = self.plan(lambda x: jnp.sin(x.T + x) * 2, [(64, 64)], X, X)
    self.assertEqual(kinds(plan), ["all-to-all"])

  def test_shardings_propagate_backward(self):
    plan = self.plan(lambda: jnp.sin(jnp.ones((1024, 1024))).T, [], (), P("x", "y"))
    self.assertLessEqual(plan.peak_bytes, 3 * plan.result_bytes)
    self.assertEqual(plan.result_bytes, 1024 * 1024 * 4 // 16)

  def test_what_can_be_computed_whole_is_not_gathered(self):
    def fn(x, bias):
      shared = jnp.exp(bias)
      return x + shared, shared

    self.assertEmpty(self.plan(fn, [(64,), (64,)], (X, P()), (X, P())).collectives)

  @parameterized.parameters(P(None, "y"), P(P.UNCONSTRAINED, "y"))
  def test_constraints(self, *entries):
    spec = P(*entries)
    plan = self.plan(lambda x: lax.with_sharding_constraint(x, spec) + 1, [(7, 9)], X)
    self.assertEqual(plan.out_specs, P(None if entries[0] is None else "x", "y"))

  def test_what_a_loop_only_reads_is_resharded_once(self):
    def fn(x, w):
      return lax.fori_loop(0, 9, lambda _, x: x @ w / 99, x)

    f = check(fn, (4,), (ramp(256, 8), ramp(8, 8)), (X, X), gathers=True)
    before, _, loop = f.lower(ramp(256, 8), ramp(8, 8)).as_text().partition("stablehlo.while")
    self.assertIn("all_gather", before)
    self.assertNotIn("all_gather", loop)

  def test_padding_is_masked_once_and_only_where_it_is_seen(self):
    def masks(fn):
      f = smalti.partition(fn, mesh=devices.mesh(4), in_specs=X)
      return f.lower(ramp(7, 3)).as_text().count("stablehlo.select")

    self.assertEqual(masks(lambda x: jnp.exp(x).sum(1)), 0)
    self.assertEqual(masks(lambda x: jnp.tensordot(x, x, (0, 0)) + x.sum(0)), 1)

  def test_text_gives_bytes_lines_and_memory(self):
    line = next_line()
    fn = lambda x: jnp.roll(x, 2, 0).sum(0)
    text = str(self.plan(fn, [(40, 3)], X))
    self.assertRegex(text, rf"collective-permute +over x +24 bytes .*interface_test.py:{line}\b")
    self.assertRegex(
      text, rf"all-reduce +over x +12 bytes +reduce_sum .*interface_test.py:{line}\b"
    )
    self.assertIn("memory for each device: 120 bytes of arguments", text)

  def test_collectives_are_those_of_the_lowered_program(self):
    def fn(x):
      return jnp.sort(x, 0), jnp.cumsum(x, 0), x.argmax(0), x.prod(0), x[::-1].T.reshape(-1)

    f = smalti.partition(fn, mesh=devices.mesh(3), in_specs=X)
    found = re.findall(
      r"stablehlo\.(all_\w+|collective_\w+|reduce_sc\w+)", f.lower(ramp(7, 4)).as_text()
    )
    self.assertCountEqual(kinds(f.plan(ramp(7, 4))), [name.replace("_", "-") for name in found])

  def test_an_op_without_a_rule_is_replicated_with_a_warning(self):
    line = next_line()
    fn = lambda x: lax.ragged_dot(x, jnp.ones((2, 3, 4)), jnp.array([3, 4]))
    with self.assertWarnsRegex(
      UserWarning, rf"interface_test.py:{line}: ragged_dot_general .* no .*rule"
    ):
      f = check(fn, (2,), [ramp(7, 3)], X, gathers=True)
    self.assertIn("ragged_dot_general is replicated over 'x'", str(f.plan(ramp(7, 3))))

  def test_lowers_without_devices(self):
    f = smalti.partition(jax.nn.softmax, mesh=AbstractMesh((1024,), ("x",)), in_specs=X)
    lowered = f.lower(jax.ShapeDtypeStruct((50257,), np.float32))
    self.assertIsInstance(lowered, jax.stages.Lowered)
    self.assertIn("num_partitions = 1024", lowered.as_text())
    with self.assertRaisesRegex(ValueError, "no devices to run on"):
      f(ramp(50257))


class ErrorTest(parameterized.TestCase):
  @parameterized.parameters(
    (P("z"), ValueError, "unknown axis 'z'"),
    (P("x", "x"), ValueError, "repeats the axis 'x'"),
    (P(("x", "x")), ValueError, "repeats the axis 'x'"),
    (P(None, None, "x"), ValueError, "3 entries, but the array has rank 2"),
    ("x", TypeError, "must be a PartitionSpec"),
  )
  def test_a_bad_spec_names_its_array(self, spec, error, message):
    def fn(x, params):
      return {"y": x @ params["w"]}

    args, mesh = (ramp(4, 4), {"w": ramp(4, 4)}), devices.mesh(2)
    with self.assertRaisesRegex(error, rf"argument params\['w'\] \(args\[1\]\['w'\]\).*{message}"):
      smalti.partition(fn, mesh=mesh, in_specs=(X, {"w": spec}))(*args)
    with self.assertRaisesRegex(error, rf"out_specs for result\['y'\].*{message}"):
      smalti.partition(fn, mesh=mesh, in_specs=X, out_specs={"y": spec})(*args)

  def test_specs_that_are_no_prefix(self):
    with self.assertRaisesRegex(ValueError, "in_specs must be a pytree prefix"):
      smalti.partition(jnp.add, mesh=devices.mesh(2), in_specs=(X,))(ramp(2), ramp(2))

  def test_an_argument_that_is_no_array(self):
    with self.assertRaisesRegex(TypeError, "argument name .* is not an array"):
      smalti.partition(lambda name: 1, mesh=devices.mesh(2), in_specs=P())("text")

  def test_a_constraint_on_another_mesh(self):
    other = NamedSharding(devices.mesh(2, 2), P("y"))
    fn = lambda x: lax.with_sharding_constraint(x, other)
    with self.assertRaisesRegex(ValueError, r"interface_test.py:\d+: .* axis 'y'"):
      smalti.partition(fn, mesh=devices.mesh(4), in_specs=X)(ramp(8))


@jax.custom_jvp
def straight_through(x):
  return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (jnp.round(primals[0]), tangents[0]))


def loss(x, scale):
  """Zeros in the padding would give this infinite derivatives."""
  return jnp.sum(jnp.log(straight_through(x)) * scale), jnp.sqrt(x[1:] * scale)


class TransformationTest(parameterized.TestCase):
  @parameterized.product(
    transform=[
      jax.jit,
      lambda f: jax.grad(f, (0, 1), has_aux=True),
      lambda f: jax.jit(jax.grad(lambda *a: f(*a)[1].sum(), (0, 1))),
      lambda f: lambda *args: jax.jvp(f, args, args),
      lambda f: lambda x, scale: jax.vmap(f, (None, 0))(x, jnp.stack([scale, scale + 1])),
    ],
    explicit=[False, True],
  )
  def test_results_are_plain_and_right(self, transform, explicit):
    f = smalti.partition(loss, mesh=devices.mesh(3, explicit=explicit), in_specs=(X, P()))
    args = jnp.asarray(ramp(7, 2)), jnp.asarray(ramp(2))
    results = transform(f)(*args)
    for leaf in jax.tree.leaves(results):
      self.assertIsInstance(leaf, jax.Array)
    assert_same(results, transform(loss)(*args))

  @parameterized.parameters(False, True)
  def test_sharded_arguments_under_an_ambient_mesh(self, explicit):
    mesh = devices.mesh(2, explicit=explicit)
    f = smalti.partition(loss, mesh=mesh, in_specs=(X, P()))
    want = jax.grad(loss, has_aux=True)(ramp(8, 2), ramp(2))
    with jax.set_mesh(mesh):
      x = jax.device_put(ramp(8, 2), X)
      assert_same(jax.jit(jax.grad(f, has_aux=True))(x, ramp(2)), want)

  def test_closed_over_tracers_and_uneven_arrays(self):
    mesh = devices.mesh(3)
    x = smalti.device_put(ramp(7), NamedSharding(mesh, X))

    def outer(scale):
      return smalti.partition(lambda x: jnp.sum(x * scale), mesh=mesh, in_specs=X)(x)

    self.assertEqual(jax.jit(jax.grad(outer))(2.0), ramp(7).sum())

  def test_nested(self):
    mesh = devices.mesh(3, explicit=True)
    inner = smalti.partition(jnp.cumsum, mesh=mesh, in_specs=X)
    outer = smalti.partition(lambda x: inner(x + 1)[::-1], mesh=mesh, in_specs=X)
    assert_same(outer(ramp(7)), np.cumsum(ramp(7) + 1)[::-1])


if __name__ == "__main__":
  absltest.main()
