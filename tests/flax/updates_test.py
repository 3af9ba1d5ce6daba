"""optax on uneven arrays, and Flax NNX under `partition`."""

import jax
import jax.numpy as jnp
import optax
from absl.testing import absltest, parameterized
from flax import nnx
from jax import P

import smalti
from smalti.xla_spmd.partition_test_util import assert_same, mesh, ramp

OLD = {"w": ramp(7, 5), "b": ramp(4)}
NEW = jax.tree.map(lambda x: x[::-1] / 4, OLD)


def rows(tree, **options):
  return smalti.device_put(tree, jax.NamedSharding(mesh(3, **options), P("x")))


class OptaxTest(parameterized.TestCase):
  @parameterized.parameters(
    lambda new, old: optax.incremental_update(new, old, 0.1),
    lambda new, old: optax.tree.add_scale(new, -2.0, old),
    lambda new, old: optax.tree.cast(optax.tree.sub(new, old), jnp.bfloat16),
    lambda new, old: (tx := optax.sgd(0.1, momentum=0.9)).update(new, tx.init(old))[0],
  )
  def test_arithmetic_stays_sharded(self, fn):
    got = fn(rows(NEW), rows(OLD))
    self.assertIsInstance(got["w"], smalti.UnevenArray)
    assert_same(got, fn(*jax.tree.map(jnp.asarray, (NEW, OLD))))

  def test_apply_updates(self):
    for apply in optax.apply_updates, smalti.partition(optax.apply_updates):
      assert_same(apply(rows(OLD), rows(NEW)), optax.apply_updates(OLD, NEW))

  def test_what_optax_jits_needs_partition(self):
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
    state = smalti.partition(adam.init)(rows(OLD))
    with self.assertRaisesRegex(TypeError, r"smalti\.partition"):
      adam.update(rows(NEW), state)
    assert_same(smalti.partition(adam.update)(rows(NEW), state), adam.update(NEW, adam.init(OLD)))


def create():
  rngs = nnx.Rngs(0)
  layers = nnx.Linear(4, 7, use_bias=False, rngs=rngs), nnx.BatchNorm(7, rngs=rngs)
  model = nnx.Sequential(*layers, nnx.Dropout(0.2, rngs=rngs), nnx.Linear(7, 1, rngs=rngs))
  return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


def train_step(model, optimizer, x):
  loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - 1) ** 2))(model)
  optimizer.update(model, grads)
  return loss


class NnxTest(parameterized.TestCase):
  @parameterized.parameters((False, ()), (True, (0, 1)))
  def test_updates_in_place_as_under_nnx_jit(self, explicit, donated):
    def train(step, x):
      model, optimizer = create()
      losses = [step(model, optimizer, x) for _ in range(3)]
      return losses, jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))

    step, x = smalti.partition(train_step, donate_argnums=donated), ramp(13, 4)
    assert_same(train(step, rows(x, explicit=explicit)), train(nnx.jit(train_step), x), 1e-3)

  def test_an_update_that_would_be_lost_raises(self):
    def grow(model, x):
      model.seen = nnx.Variable(x.sum())

    with self.assertRaisesRegex(ValueError, "adds variables"):
      smalti.partition(grow)(create()[0], rows(ramp(4)))


if __name__ == "__main__":
  absltest.main()
