"""Programs that XLA's partitioner refuses, gathers for or gets wrong. None may gather here."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax

from smalti.xla_spmd import api
from smalti.xla_spmd.partition_test_util import assert_same, check, mesh, ramp

X, COLUMNS = P("x"), P(None, "x")


def stencil_energy(x):
  def stencil(v):
    return jnp.roll(v, 1) + jnp.roll(v, -1)

  return jnp.sum(jax.linear_transpose(stencil, x)(x)[0] ** 2)


def max_pool(x):
  return lax.reduce_window(x, -jnp.inf, lax.max, (3, 2), (2, 1), "SAME")


def convolve(x, w):
  return lax.conv_general_dilated(x, w, (2, 1), "SAME")


def embedding_loss(table, tokens):
  return jnp.sum(table[tokens] ** 2)


@jax.custom_vjp
def clip_gradient(x):
  return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -3, 3),))


class KnownTroubleTest(parameterized.TestCase):
  def test_padding_of_inner_operands_stays_out_of_a_concatenation(self):
    args = ramp(7, 3), ramp(5, 3), ramp(2, 3)
    check(lambda *xs: jnp.concatenate([x + 1 for x in xs]), (4,), args, X, X)

  def test_one_dimensional_concatenation(self):
    args = ramp(4096), ramp(64)
    f = check(lambda a, b: jnp.concatenate([a, b]), (4,), args, X, X)
    self.assertLessEqual(sum(c.bytes for c in f.plan(*args).collectives), 2 * args[1].nbytes)

  def test_empty_shards(self):
    check(lambda x: jnp.max(-x, 0) + jnp.mean(x, 0), (8,), [ramp(3, 5)], X)

  def test_both_sides_of_a_contraction_are_masked(self):
    args = ramp(5, 10), ramp(10, 7)
    check(lambda a, b: jnp.log(a) @ (1 / b), (3, 2), args, (P("y", "x"), X), P("y"))

  def test_softmax(self):
    check(jax.nn.softmax, (5,), [ramp(4, 103)], COLUMNS, COLUMNS)

  def test_clamped_update(self):
    def update(x, i):
      return lax.dynamic_update_slice(x, jnp.full((3, 1), -7), (0, i))

    check(update, (2,), (ramp(3, 2, dtype=np.int32), np.int32(5)), (COLUMNS, P()), COLUMNS)

  def test_transposed_stencil(self):
    check(jax.grad(stencil_energy), (4,), [ramp(4)], X, X)


class ShardedDimensionTest(parameterized.TestCase):
  """Each op along a dimension of 22 over 4 devices."""

  @parameterized.named_parameters(
    ("slice", lambda x: x[3:19:2]),
    ("row", lambda x: x[13] * x),
    ("pad", lambda x: lax.pad(x, 2.0, [(5, -1, 1), (0, 0, 0)])),
    ("reverse", lambda x: x[::-1]),
    ("roll", lambda x: jnp.roll(x, 9, 0)),
    ("dynamic_roll", lambda x: jnp.roll(x, x[0, 1].astype(int), 0)),
    ("split", lambda x: jnp.split(x, [5, 6])),
    ("tile", lambda x: jnp.tile(x, (3, 1))),
    ("merge", lambda x: x.reshape(-1)),
    ("regroup", lambda x: x.reshape(6, 22)),
    ("merge_from_minor", lambda x: x.T.reshape(-1)),
    ("set_interior", lambda x: x.at[1:-1].set(x[2:] - x[:-2])),
    ("dynamic_slice", lambda x: lax.dynamic_slice_in_dim(x, x[3, 3].astype(int), 9)),
    ("iota", lambda x: x + jnp.arange(22.0)[:, None]),
    ("product", lambda x: jnp.prod(x / 10, 0)),
    ("variance", lambda x: jnp.var(x, 0)),
    ("argmin", lambda x: jnp.argmin(x, 0)),
    ("cumsum", lambda x: lax.cumsum(x, 0, reverse=True)),
    ("cumlogsumexp", lambda x: lax.cumlogsumexp(x, 0)),
    ("associative_scan", lambda x: lax.associative_scan(jnp.maximum, x)),
    ("sort", lambda x: jnp.argsort(x, 0)),
    ("top_k", lambda x: lax.top_k(x.T, 8)),
    ("pool", max_pool),
    ("pool_gradient", jax.grad(lambda x: jnp.sum(max_pool(x) ** 2))),
    ("pool_tangent", lambda x: jax.jvp(max_pool, (x,), (2 * x,))),
    ("remat", jax.grad(jax.checkpoint(lambda x: jnp.sum(jnp.sin(x) * x.sum(0))))),
    ("custom_vjp", jax.grad(lambda x: jnp.sum(clip_gradient(x) ** 2))),
    ("custom_jvp", lambda x: jax.nn.relu(x - 9)),
    ("map", lambda x: lax.map(jnp.cumsum, x)),
    ("scan", lambda x: lax.scan(lambda c, row: (c + row, c.sum()), x[:, 0], x.T)),
    ("while", lambda x: lax.while_loop(lambda x: x.max() < 99, lambda x: x + x[::-1], x)),
    ("cond", lambda x: lax.cond(x.min() > 0, jnp.flip, jnp.sin, x)),
    ("by_platform", lambda x: lax.platform_dependent(x, cpu=jnp.flip, default=jnp.sin)),
    ("batched_solve", lambda x: jnp.linalg.solve(x[:, None] * jnp.eye(6), x[..., None])),
    ("batched_fft", lambda x: jnp.fft.rfft(x / 99)),
    ("search", lambda x: jnp.searchsorted(jnp.arange(0.0, 30, 4), x)),
    ("segment_sum", lambda x: jax.ops.segment_sum(x, x[:, 0].astype(int), 9)),
    ("iterative_solve", lambda x: jax.scipy.sparse.linalg.cg(lambda v: v * x, x, maxiter=2)[0]),
    ("bitcast", lambda x: x.view(np.uint8)),
    ("no_elements", lambda x: jnp.concatenate([x[:0], x, x[5:5]]) + x[:, :0].sum(1)[:, None]),
  )
  def test_no_gather(self, fn):
    check(fn, (4,), [ramp(22, 6)], X)

  @parameterized.parameters((P("x"), P()), (P(None, "x"), P()), (P("x"), P("y")), (P(), P("x")))
  def test_embedding_and_its_gradient(self, table, tokens):
    args = ramp(37, 5), ramp(7, 3, dtype=np.int32)
    check(jax.value_and_grad(embedding_loss), (3, 2), args, (table, tokens), (P(), table))

  def test_convolution_and_its_gradients_exchange_halos(self):
    args = ramp(2, 3, 17, 9) / 9, ramp(4, 3, 3, 3) / 9
    gradients = jax.value_and_grad(lambda x, w: jnp.mean(convolve(x, w) ** 2), (0, 1))
    check(gradients, (3, 2), args, (P(None, None, "x", "y"), P()), tolerance=1e-4)


class ValuesTest(parameterized.TestCase):
  @parameterized.parameters(np.float32, jnp.bfloat16)
  def test_nan_and_infinity_survive_collectives(self, dtype):
    x = np.tile(ramp(7, 1), 5)
    x[5, 0], x[[2, 6], 1], x[:, 2], x[:, 3] = np.nan, -np.nan, -np.inf, np.inf
    x[:, 4] = [-1, -0.0, -2, 0.0, -3, -0.0, 0.0]

    def extremes(x):
      found = [f(x, 0) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.argsort)]
      return *found, lax.top_k(x.T, 3)[1], lax.cummax(x)

    got = check(extremes, (3,), [x.astype(dtype)], X)(x.astype(dtype))
    self.assertTrue(np.isnan(np.asarray(got[0], np.float32)[0]))

  def test_a_picked_element_keeps_its_bits(self):
    x = np.array([1, 2, -0.0, 4, 5], np.float32)
    f = check(lambda x, i: (x[i], x[2], (x > 3)[i + 1]), (3,), (x, 2), (X, P()))
    self.assertTrue(np.signbit(f(x, 2)[:2]).all())

  @parameterized.parameters(np.bool_, np.int8, np.uint32, np.float16, np.complex64)
  def test_dtypes(self, dtype):
    def fn(x):
      return x.max(0), x.sum(0), jnp.roll(x, 3, 0), x[jnp.array([6, 0])], jnp.any(x, 0)

    check(fn, (4,), [(ramp(7, 3) % 3).astype(dtype)], X)

  @parameterized.named_parameters(
    ("dot", lambda x: x.T @ x),
    ("convolution", lambda x: lax.conv(x.T[None], x.T[None], (1,), "VALID")),
    ("sum", lambda x: lax.reduce_sum(x, (0,))),
  )
  def test_narrow_partial_sums_are_rounded_once(self, fn):
    x = (ramp(301, 6) * 7).astype(jnp.bfloat16)
    got = api.Partitioned(fn, mesh(7), X)(x)
    assert_same(got, fn(jnp.asarray(x, np.float32)).astype(x.dtype), tolerance=0)

  def test_x64(self):
    def fn(x, i):
      noise = jax.random.normal(jax.random.key(1), x.shape)
      return (x + noise).max(0), jnp.argsort(x, 0), x.at[i].add(1.0), lax.top_k(x.T, 2), x.argmax()

    with jax.enable_x64():
      args = ramp(7, 3, dtype=np.float64) + 1e-12, np.array([6, 2**40, 1])
      check(fn, (3,), args, (X, P()), tolerance=1e-14)

  @parameterized.parameters(True, False)
  def test_random_bits_equal_one_device(self, partitionable):
    def draw(key, keys):
      rows = jax.vmap(lambda k: jax.random.bits(jax.random.fold_in(k, 3), (4,)))(keys)
      return jax.random.bits(key, (7, 5)), jax.random.bernoulli(key, 0.3, (9, 2)), rows

    with jax.threefry_partitionable(partitionable):
      args = jax.random.key(0), jax.random.split(jax.random.key(1), 5)
      check(draw, (3, 2), args, (P(), X), (P("x", "y"), P(("y", "x")), X), tolerance=0)


if __name__ == "__main__":
  absltest.main()
