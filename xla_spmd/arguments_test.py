"""Arguments as `jax.jit` takes them: sharded, by keyword, static, donated, and refs."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.sharding import NamedSharding

from smalti.jaxlib_ext.arrays import creation, uneven
from smalti.xla_spmd.api import Partitioned
from smalti.xla_spmd.partition_test_util import assert_same, mesh, ramp

X = P("x")


def put(x, spec=X, devices=(4,), explicit=False):
  return creation.device_put(x, NamedSharding(mesh(*devices, explicit=explicit), spec))


class QuietTestCase(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(warnings.catch_warnings(action="error"))


class ShardingTest(QuietTestCase):
  @parameterized.product(rows=[8, 7], explicit=[False, True])
  def test_arguments_and_keywords_keep_their_shardings(self, rows, explicit):
    traces = []

    def fn(x, *, w, shift):
      traces.append(1)
      return x @ w + shift, w * 2

    x = put(ramp(rows, 6), P("x", None), (2, 2), explicit)
    w = put(ramp(6, 6), P(None, "y"), (2, 2), explicit)
    f = Partitioned(fn)
    y, doubled = f(x, w=w, shift=1.0)
    self.assertEqual(y.sharding.spec, P("x", "y"))
    self.assertEqual(doubled.sharding, w.sharding)
    assert_same(f(x, w=doubled, shift=ramp(1)[0].item())[0], ramp(rows, 6) @ ramp(6, 6) * 2 + 1)
    self.assertLen(traces, 1)
    self.assertEmpty(f.plan(x, w=w, shift=1.0).collectives)

  def test_keywords_beside_specs(self):
    f = Partitioned(lambda x, y: (x + 1, y + 1), mesh(4), P())
    x, y = f(put(ramp(7)), y=put(ramp(7)))
    self.assertEqual((x.sharding.spec, y.sharding.spec), (P(), X))

  def test_the_ambient_mesh(self):
    f = Partitioned(lambda: jnp.arange(7.0), out_specs=X)
    for count in (2, 3):
      with jax.set_mesh(mesh(count)):
        self.assertEqual(f().sharding, NamedSharding(mesh(count), X))
    with self.assertRaisesRegex(ValueError, "no argument is on a mesh; pass `mesh=`"):
      f()

  def test_the_mesh_of_a_constraint(self):
    rows = NamedSharding(mesh(3), X)
    y = Partitioned(lambda x: lax.with_sharding_constraint(x, rows) * 2)(ramp(7))
    self.assertEqual(y.sharding, rows)
    assert_same(y, ramp(7) * 2)

  def test_no_mesh_at_all(self):
    f, x = Partitioned(jnp.cumsum), jax.device_put(ramp(5), jax.devices()[1])
    self.assertEqual(f(x).sharding, jax.jit(jnp.cumsum)(x).sharding)
    assert_same(f.lower(x).compile()(x), np.cumsum(ramp(5)))
    self.assertEmpty(f.plan(x).collectives)

  def test_arguments_on_different_meshes(self):
    y = Partitioned(jnp.add)(put(ramp(7), devices=(2,)), put(ramp(7)))
    self.assertEqual(y.sharding, NamedSharding(mesh(4), X))
    assert_same(y, 2 * ramp(7))

  def test_a_method(self):
    class Scaler:
      factor = 3

      def scale(self, x):
        return x * self.factor

      scale = Partitioned(scale, static_argnums=0)

    assert_same(Scaler().scale(put(ramp(7))), 3 * ramp(7))

  @parameterized.parameters(False, True)
  def test_under_transformations(self, explicit):
    fn = lambda x, scale=1: jnp.sum(jnp.cumsum(x) * scale)
    f, x = Partitioned(fn), put(ramp(8), explicit=explicit)
    with jax.set_mesh(x.sharding.mesh):
      got = jax.grad(f)(x, scale=2), jax.jit(f)(x), Partitioned(lambda x: f(x[1:]))(x)
    assert_same(got, (jax.grad(fn)(ramp(8), 2), fn(ramp(8)), fn(ramp(8)[1:])))

  def test_a_function_for_explicit_axes(self):
    def fn(ref, a):
      ref[...] += jnp.matmul(a.T, a, out_sharding=X)
      return jnp.matmul(a.T, a, out_sharding=X).sum()

    a = put(ramp(8, 4), explicit=True)
    with jax.set_mesh(a.sharding.mesh):
      ref = jax.new_ref(jnp.zeros((4, 4), out_sharding=X))
      jax.jit(Partitioned(fn))(ref, a)
      assert_same(ref[...], ramp(8, 4).T @ ramp(8, 4))
      gram = lambda a: jnp.matmul(a.T, a, out_sharding=X)
      self.assertEqual(jax.typeof(Partitioned(gram)(a)), jax.typeof(jax.jit(gram)(a)))
      loss = lambda a: gram(a).sum()
      assert_same(jax.grad(Partitioned(loss))(a), jax.grad(loss)(a))

  @parameterized.parameters(False, True)
  def test_eval_shape(self, explicit):
    f, x = (
      Partitioned(lambda x, n: {"y": x[n:]}, static_argnums=1),
      put(ramp(7, 2), X, (4,), explicit),
    )
    shape = f.eval_shape(x, 1)["y"]
    self.assertEqual((shape.shape, shape.sharding.spec), ((6, 2), X))
    self.assertEqual(f.eval_shape(shape, 1)["y"].shape, (5, 2))
    self.assertEqual(jax.eval_shape(lambda: f(x, 2))["y"].shape, (5, 2))


class StaticTest(QuietTestCase):
  @parameterized.parameters(
    {"static_argnums": 1}, {"static_argnames": "how"}, {"static_argnums": [1], "in_specs": (X,)}
  )
  def test_by_position_or_by_keyword(self, **options):
    f = Partitioned(lambda x, how: getattr(jnp, how[0])(x, how[1]), **options)
    x = put(ramp(8, 2))
    assert_same(f(x, ("sum", 0)), ramp(8, 2).sum(0))
    assert_same(f(x, how=("max", 1)), ramp(8, 2).max(1))
    assert_same(f.lower(x, ("min", 0)).compile()(x), ramp(8, 2).min(0))

  def test_equal_values_of_different_types(self):
    f = Partitioned(lambda x, n: x * n, static_argnums=-1)
    x = put(ramp(4, dtype=np.int32))
    self.assertEqual((f(x, 1).dtype, f(x, 1.0).dtype), (np.int32, np.float32))

  def test_mistakes(self):
    fn = lambda x, options: x
    for options, message in [
      ({"static_argnames": "option"}, "'option', which is no parameter"),
      ({"donate_argnums": 2}, "takes 2 positional"),
      ({"static_argnums": 0, "donate_argnames": "x"}, "'x' cannot be both"),
    ]:
      with self.assertRaisesRegex(ValueError, message):
        Partitioned(fn, **options)
    with self.assertRaisesRegex(ValueError, "'options' must be hashable"):
      Partitioned(fn, static_argnums=1)(1.0, [])
    with self.assertRaisesRegex(TypeError, r"argument options\['a'\] is not an array"):
      Partitioned(fn)(1.0, options={"a": "text"})
    with self.assertRaisesRegex(jax.errors.TracerBoolConversionError, "argument options"):
      Partitioned(lambda x, options: x if options else -x)(1.0, True)


class DonationTest(QuietTestCase):
  @parameterized.product(rows=[8, 7], by_keyword=[False, True])
  def test_a_result_takes_the_buffers(self, rows, by_keyword):
    def pointers(x):
      return [shard.data.unsafe_buffer_pointer() for shard in uneven.storage(x).addressable_shards]

    f = Partitioned(lambda kept, state: {"w": state["w"] + kept}, donate_argnames="state")
    kept = put(ramp(rows, 64))
    state = {"w": Partitioned(jnp.negative)(kept)}
    before = pointers(state["w"])
    new = f(kept, state=state) if by_keyword else f(kept, state)
    self.assertEqual((state["w"].is_deleted(), kept.is_deleted()), (True, False))
    self.assertEqual(pointers(new["w"]), before)
    assert_same(new["w"], np.zeros((rows, 64), np.float32))
    self.assertRegex(f.lower(kept, state=new).as_text(), "buffer_donor|aliasing_output")

  def test_a_result_is_sharded_like_the_argument_that_it_replaces(self):
    w = put(ramp(8, 8), P())
    new = Partitioned(lambda w, update: w - update, donate_argnums=0)(w, put(ramp(8, 8)))
    self.assertEqual(new.sharding.spec, P())
    self.assertTrue(w.is_deleted())

  def test_an_argument_that_is_moved_first(self):
    x = put(ramp(7, 4), P(None, "x"))
    assert_same(Partitioned(jnp.negative, in_specs=X, donate_argnums=0)(x), -ramp(7, 4))
    self.assertTrue(x.is_deleted())


class RefTest(QuietTestCase):
  @parameterized.parameters(False, True)
  def test_as_an_argument_and_closed_over(self, explicit):
    ref = jax.new_ref(put(ramp(8, 2), explicit=explicit))
    total = jax.new_ref(put(np.float32(0), P(), explicit=explicit))

    def step(ref, x):
      ref[...] += x
      ref[:, 1:] = -ref[:, 1:]
      total[...] += x.sum()
      return ref[...].sum(0)

    f, want = Partitioned(step), ramp(8, 2)
    for _ in range(2):
      want += ramp(8, 2)
      want[:, 1] *= -1
      assert_same(f(ref, ramp(8, 2)), want.sum(0))
    with jax.set_mesh(ref.sharding.mesh):
      assert_same((ref[...], total[...]), (want, 2 * ramp(8, 2).sum()))
    self.assertEqual(ref.sharding.spec[0], "x")
    self.assertNotIn("all_gather", f.lower(ref, ramp(8, 2)).as_text())

  def test_refs_that_are_elsewhere_stay_there(self):
    ref, calls = jax.new_ref(ramp(7)), jax.new_ref(0)

    def step(ref):
      ref[...] = jnp.cumsum(ref[...])
      calls[...] += 1

    Partitioned(step, mesh(3), X)(ref)
    assert_same(ref[...], np.cumsum(ramp(7)))
    self.assertEqual((calls[...], len(ref.sharding.device_set)), (1, 1))

  @parameterized.parameters(X, None)
  def test_under_jit(self, *spec):
    def step(ref):
      ref[...] = ref[...][::-1]

    f = Partitioned(step, mesh(4), None if spec == (None,) else P(*spec))
    ref = jax.new_ref(put(ramp(8)))
    jax.jit(f)(ref)
    assert_same(ref[...], ramp(8)[::-1])

  def test_one_ref_twice(self):
    ref = jax.new_ref(ramp(4))
    with self.assertRaisesRegex(ValueError, "more than once"):
      Partitioned(lambda a, b: a[...] + b[...], mesh(2), X)(ref, ref)
    with self.assertRaisesRegex(ValueError, "more than once"):
      Partitioned(lambda a: a[...] + ref[...], mesh(2), X)(ref)

  def test_a_ref_cannot_be_returned(self):
    with self.assertRaisesRegex(ValueError, "the result is a ref"):
      Partitioned(jax.new_ref)(put(ramp(4)))


if __name__ == "__main__":
  absltest.main()
