"""`custom_partitioning` is split by its own rule, and runs its own per-device code."""

import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding

from smalti.xla_spmd import api
from smalti.xla_spmd.partition_test_util import assert_same, check, mesh, ramp

X, COLUMNS = P("x"), P(None, "x")


def row_sums(sharding_rule, shards):
  """Cumulative sums of rows, which its callback wants whole. It notes the shards that it gets."""
  op = custom_partitioning(lambda x: jnp.cumsum(x, -1))

  def partition(mesh, args, _):
    rows = NamedSharding(mesh, P(args[0].sharding.spec[0]))
    return mesh, lambda x: shards.append(x.shape) or jnp.cumsum(x, -1), rows, (rows,)

  op.def_partition(partition, sharding_rule=sharding_rule)
  return lambda x: op(x + 1)


@custom_partitioning
def product(a, b):
  return {"ab": a @ b}


def _partition_product(mesh, args, _):
  rows, summed = args[0].sharding.spec
  local = lambda a, b: {"ab": lax.psum(a @ b, summed) if summed else a @ b}
  on_mesh = lambda *spec: NamedSharding(mesh, P(*spec))
  return mesh, local, {"ab": on_mesh(rows)}, (on_mesh(rows, summed), on_mesh(summed))


product.def_partition(_partition_product, sharding_rule="i k, k j -> i j", reduction_factors=("k",))


@custom_partitioning
def centred(x):
  return x - x.max(0)


centred.def_partition(
  lambda mesh, args, _: (
    mesh,
    lambda x: x - lax.pmax(x.max(0), args[0].sharding.spec[0] or ()),
    args[0].sharding,
    (args[0].sharding,),
  ),
  sharding_rule="i j -> i j",
)


class CustomPartitioningTest(parameterized.TestCase):
  @parameterized.parameters("i j -> i j", "... j -> ... j", lambda *_: "i j -> i j", None)
  def test_its_own_code_runs_on_shards(self, sharding_rule):
    shards = []
    check(row_sums(sharding_rule, shards), (4,), [ramp(12, 5)], X, X)
    self.assertEqual(set(shards), {(3, 5)})

  def test_uneven_rows(self):
    shards = []
    check(row_sums("i j -> i j", shards), (4,), [ramp(10, 5)], X, X)
    self.assertEqual(set(shards), {(3, 5)})

  def test_it_gets_the_shardings_that_it_asks_for(self):
    shards = []
    check(row_sums("i j -> i j", shards), (2, 2), [ramp(4, 6)], P("x", "y"), gathers=True)
    self.assertEqual(set(shards), {(2, 6)})

  def test_its_own_collectives(self):
    args = ramp(5, 8), ramp(8, 3)
    f = check(lambda a, b: product(a, b), (2, 2), args, (P("x", "y"), P("y")))
    self.assertEqual([c.kind for c in f.plan(*args).collectives], ["all-reduce"])

  def test_padding_is_kept_from_code_that_communicates(self):
    x = -ramp(7, 3)
    assert_same(api.Partitioned(lambda x: centred(x), mesh(4), X)(x), x - x.max(0))

  def test_inside_the_steps_of_a_loop(self):
    check(lambda x: lax.map(centred, x), (2,), [ramp(3, 4, 2)], X)

  def test_with_nothing_sharded(self):
    check(lambda x: centred(x), (2,), [ramp(4, 2)], P())

  def test_a_rule_that_does_not_fit(self):
    with self.assertRaisesRegex(ValueError, "does not fit its operands"):
      api.Partitioned(row_sums("i j k -> i j k", []), mesh(2), X)(ramp(4, 2))


if __name__ == "__main__":
  absltest.main()
