"""A partitioned function under an outer `jit`, `grad` or `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P
from jax.sharding import NamedSharding

from smalti.jaxlib_ext.arrays import creation
from smalti.xla_spmd import api
from smalti.xla_spmd import partition_test_util as devices
from smalti.xla_spmd.partition_test_util import assert_same, ramp

X = P("x")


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
    f = api.Partitioned(loss, mesh=devices.mesh(3, explicit=explicit), in_specs=(X, P()))
    args = jnp.asarray(ramp(7, 2)), jnp.asarray(ramp(2))
    results = transform(f)(*args)
    for leaf in jax.tree.leaves(results):
      self.assertIsInstance(leaf, jax.Array)
    assert_same(results, transform(loss)(*args))

  @parameterized.parameters(False, True)
  def test_sharded_arguments_under_an_ambient_mesh(self, explicit):
    mesh = devices.mesh(2, explicit=explicit)
    f = api.Partitioned(loss, mesh=mesh, in_specs=(X, P()))
    want = jax.grad(loss, has_aux=True)(ramp(8, 2), ramp(2))
    with jax.set_mesh(mesh):
      x = jax.device_put(ramp(8, 2), X)
      assert_same(jax.jit(jax.grad(f, has_aux=True))(x, ramp(2)), want)

  def test_closed_over_tracers_and_uneven_arrays(self):
    mesh = devices.mesh(3)
    x = creation.device_put(ramp(7), NamedSharding(mesh, X))

    def outer(scale):
      return api.Partitioned(lambda x: jnp.sum(x * scale), mesh=mesh, in_specs=X)(x)

    self.assertEqual(jax.jit(jax.grad(outer))(2.0), ramp(7).sum())

  def test_nested(self):
    mesh = devices.mesh(3, explicit=True)
    inner = api.Partitioned(jnp.cumsum, mesh=mesh, in_specs=X)
    outer = api.Partitioned(lambda x: inner(x + 1)[::-1], mesh=mesh, in_specs=X)
    assert_same(outer(ramp(7)), np.cumsum(ramp(7) + 1)[::-1])


if __name__ == "__main__":
  absltest.main()
