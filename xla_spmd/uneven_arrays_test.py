"""`UnevenArray`'s operations against `jax.Array`'s, with poisoned padding."""

import copy
import functools
import operator
import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

from smalti.jaxlib_ext.arrays import creation, operations, uneven
from smalti.xla_spmd import api
from smalti.xla_spmd.partition_test_util import assert_same, mesh, ramp

X = ramp(7, 5)
ROWS = P("x")
POISONING = functools.partial(api.Partitioned, poison=True)


def put(x, spec=ROWS, shape=(3,), **options):
  """With padding that shows in any result that it reaches."""
  sharding = jax.NamedSharding(mesh(*shape, **options), spec)
  array = creation.device_put(x, sharding)
  if not isinstance(x, np.ndarray) or not isinstance(array, uneven.UnevenArray):
    return array
  padded = np.full(uneven.storage(array).shape, np.nan if x.dtype.kind == "f" else 99, x.dtype)
  padded[tuple(map(slice, x.shape))] = x
  return uneven.wrap(x.shape, sharding, jax.device_put(padded, sharding))


def named(**cases):
  return parameterized.named_parameters(cases.items())


class OperationsTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(mock.patch.object(operations, "partitioner", POISONING))

  @named(
    average=lambda x: 0.9 * x + 0.1 * x.astype(jnp.bfloat16),
    reflected=lambda x: 2 ** (1 - 3 / x),
    beside_numpy=lambda x: np.float32(2) * (X[0] - x),
    beside_jax=lambda x: jnp.asarray(X) / x - jnp.float32(1),
    compared=lambda x: (X[::-1] < x) & ~(x == 8),
    integer_power=lambda x: (-x) ** 3,
    weak_scalar=lambda x: x.astype(np.int8) << 1,
    matmul=lambda x: x @ X.T,
    columns=lambda x: x[:, -2],
    new_axis=lambda x: x[..., None, ::2],
    row_sums=lambda x: x.sum(1, keepdims=True),
    cumsum=lambda x: x.cumsum(axis=0),
    transposed=lambda x: x.T,
    set=lambda x: x.at[5:, 1].set(0),
    add=lambda x: x.at[np.array([6, 6, -7])].add(X[:3]),
    masked_set=lambda x: x.at[x > 20].set(-1.0),
  )
  def test_stays_sharded(self, fn):
    got = fn(put(X))
    self.assertIsInstance(got, uneven.UnevenArray)
    assert_same(got, fn(jnp.asarray(X)))

  @named(
    reductions=lambda x: (x.mean(), x.std(0, ddof=1), x.argmin(), np.max(x)),
    last_row=lambda x: (x[-1], x[100]),
    reversed=lambda x: x[:2:-1],
    gather=lambda x: x[np.array([6, 0]), [1, 4]],
    fill=lambda x: x.at[np.array([7, 6])].get(mode="fill", fill_value=-1.0),
    mask=lambda x: x[x[:, 0] > 9],
    reshape=lambda x: x.reshape(5, -1),
    repeat=lambda x: x.repeat(np.arange(7), axis=0),
    divmod=lambda x: divmod(100, x),
    contracted=lambda x: X.T @ x,
  )
  def test_equals_jax(self, fn):
    assert_same(fn(put(X, P("x", "y"), (3, 2), explicit=True)), fn(jnp.asarray(X)))

  def test_operands_on_other_shardings(self):
    assert_same(put(X) + put(X, P(None, "x")) + put(X, P("x"), (2,)), 3 * X)

  def test_another_number_or_row_compiles_nothing(self):
    x = put(X)
    (x * 2)[0], x * 0.5
    with mock.patch.object(api.executable, "build", side_effect=AssertionError):
      assert_same(list(x * 3), list(X * 3))
      assert_same(x * 0.25, X * 0.25)

  def test_closed_over_under_a_transformation(self):
    x = put(X)
    assert_same(jax.grad(lambda w: (w * x).sum())(X[0]), X.sum(0))

  def test_attributes(self):
    x = put(X)
    for name in "shape", "ndim", "size", "dtype", "itemsize", "nbytes":
      self.assertEqual(getattr(x, name), getattr(X, name))
    self.assertEqual((len(x), x.tolist(), x.item(34)), (7, X.tolist(), X.item(34)))
    self.assertEqual(x.devices(), set(jax.devices()[:3]))
    self.assertEqual(jax.tree.structure(x), jax.tree.structure(0))
    self.assertFalse(put(np.zeros(1, np.float32)))
    self.assertFalse(operator.eq(x, None))
    assert_same(jnp.zeros_like(x), np.zeros_like(X))

  @named(
    jit=lambda x: jax.jit(lambda x: x + 1)(x),
    closure=lambda x: jax.jit(lambda: jnp.sum(x))(),
    grad=lambda x: jax.grad(jnp.sum)(x),
    vmap=lambda x: jax.vmap(jnp.sum)(x),
    ufunc=jnp.sqrt,
    function=lambda x: jnp.concatenate([x, x]),
    primitive=jax.lax.exp,
    device_put=lambda x: jax.device_put(x, jax.devices()[0]),
  )
  def test_jax_says_what_to_do(self, fn):
    for explicit in False, True:
      with self.assertRaisesRegex(TypeError, r"smalti\.partition"):
        fn(put(X, explicit=explicit))

  def test_misuse(self):
    x = put(X)
    with self.assertRaisesRegex(TypeError, r"x\.at\[i\]\.set"):
      x[0] = 1
    with self.assertRaisesRegex(TypeError, "not a list"):
      operator.eq(x, X.tolist())
    with self.assertRaisesRegex(ValueError, "truth value"):
      bool(x)
    with self.assertRaisesRegex((TypeError, ValueError), r"\(7, 5\)"):
      x + ramp(9, 5)  # The padded shape.

  def test_eval_shape_on_explicit_axes(self):
    x = put(ramp(7, 4), P("x", "y"), (3, 2), explicit=True)
    self.assertEqual(jax.eval_shape(jnp.sin, x).shape, (7, 4))
    self.assertEqual(jax.eval_shape(api.Partitioned(jnp.sin), x).shape, (7, 4))


class LifetimeTest(parameterized.TestCase):
  @named(
    copy=copy.copy,
    deepcopy=copy.deepcopy,
    pickle=lambda x: pickle.loads(pickle.dumps(x)),
  )
  def test_a_copy_outlives_the_original(self, duplicate):
    x = put(X, P(None, ("y", "x")), (3, 2), explicit=True)
    y = duplicate(x)
    x.delete()
    self.assertEqual((x.is_deleted(), y.is_deleted(), y.sharding), (True, False, x.sharding))
    assert_same(y, X)
    for use in np.asarray, abs, duplicate:
      with self.assertRaisesRegex(RuntimeError, r"deleted.*\(7, 5\)"):
        use(x)

  def test_a_pickle_keeps_keys_and_weak_types(self):
    keys, weak = jax.random.split(jax.random.key(0), 5), jnp.full(5, 2.0)
    new_keys, new_weak = pickle.loads(pickle.dumps([put(keys), put(weak)]))
    self.assertTrue((new_keys == keys).all())
    self.assertTrue(new_weak.weak_type)

  def test_a_pickle_opens_with_fewer_devices(self):
    data = pickle.dumps(put(X))
    with mock.patch.object(jax, "devices", return_value=jax.devices()[:2]):
      self.assertIsInstance(whole := pickle.loads(data), jax.Array)
    assert_same(whole, X)


class MovesTest(absltest.TestCase):
  def test_a_change_of_sharding_never_reads_to_the_host(self):
    others = jax.sharding.Mesh(np.array(jax.devices()[:2:-1]), ("z",))
    targets = [
      *(jax.NamedSharding(mesh(3, 2), spec) for spec in (P(("y", "x")), P("y", "x"))),
      jax.NamedSharding(others, P("z")),
      jax.devices()[1],
      jax.NamedSharding(mesh(2), P(None, "x")),
      jax.NamedSharding(mesh(2), P()),
    ]
    moves, reads = [put(X)], property(lambda _: self.fail("read to the host"))
    with mock.patch.object(type(jnp.zeros(1)), "_value", reads):
      for target in targets:
        moves.append(creation.device_put(moves[-1], target))
    for moved, target in zip(moves[1:], targets):
      self.assertEqual(moved.device, target)
      assert_same(moved, X)

  def test_trees_and_keys(self):
    keys = jax.random.split(jax.random.key(0), 5)
    tree = {"even": ramp(6, 2), "keys": [keys]}
    for shape, spec in ((3,), P("x")), ((2,), P("x")), ((2,), P()):
      tree = creation.device_put(tree, jax.NamedSharding(mesh(*shape), spec))
    assert_same(tree["even"], ramp(6, 2))
    assert_same(jax.random.key_data(tree["keys"][0]), jax.random.key_data(keys))


if __name__ == "__main__":
  absltest.main()
