"""Keys and random bits equal one device's, for every generator."""

import warnings

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

from smalti.xla_spmd import api
from smalti.xla_spmd.partition_test_util import assert_same, mesh


class GeneratorTest(parameterized.TestCase):
  @parameterized.parameters("threefry2x32", "rbg", "unsafe_rbg")
  def test_a_batch_of_keys(self, impl):
    def fn(ids):
      root = jax.random.key(1, impl=impl)
      folded = jax.vmap(lambda i: jax.random.fold_in(root, i))(ids)
      seeded = jax.vmap(lambda i: jax.random.key(i, impl=impl))(ids)
      both = jax.vmap(jax.random.fold_in)(seeded, ids)
      keys = folded, seeded, both, jax.vmap(jax.random.split)(both)
      return *map(jax.random.key_data, keys), jax.vmap(lambda k: jax.random.bits(k, (3,)))(folded)

    ids = np.array([7, 1, 7, 3, 2], np.int32)
    f = api.Partitioned(fn, mesh=mesh(3), in_specs=P("x"))
    with warnings.catch_warnings(action="error" if impl == "threefry2x32" else "ignore"):
      assert_same(f(ids), jax.jit(fn)(ids), tolerance=0)


if __name__ == "__main__":
  absltest.main()
