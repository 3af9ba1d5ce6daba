"""tokamax's Hopper and Blackwell kernels, unmodified, against plain JAX."""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import qwix
import tokamax
from absl import flags
from absl.testing import absltest, parameterized
from tokamax._src.ops.attention import pallas_mosaic_gpu as attention

import smalti

CHIPS = ("h100", "b200")


def normal(seed, *shape):
  return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.bfloat16)


def wide(x):
  return x.astype(jnp.float32)


def plain_attention(q, k, v, bias=None, mask=None, is_causal=False, logits_soft_cap=None):
  k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
  logits = jnp.einsum("bqhd,bkhd->bhqk", wide(q), wide(k)) / np.sqrt(q.shape[-1])
  logits += 0 if bias is None else wide(bias)
  if logits_soft_cap:
    logits = logits_soft_cap * jnp.tanh(logits / logits_soft_cap)
  seen = jnp.tri(*logits.shape[2:], dtype=bool) if is_causal else True if mask is None else mask
  weights = jax.nn.softmax(jnp.where(seen, logits, -jnp.inf))
  return jnp.einsum("bhqk,bkhd->bqhd", weights, wide(v))


class TokamaxTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    if not flags.FLAGS.is_parsed():  # tokamax reads its settings from flags.
      flags.FLAGS(sys.argv[:1])

  def compare(self, chip, kernel, plain, *args):
    with smalti.enabled(chip):
      lowered = jax.jit(kernel).lower(*args)
      self.assertIn("smalti", lowered.as_text())
      results = lowered.compile()(*args)
    expected = jax.jit(plain)(*args)
    for got, want in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
      np.testing.assert_allclose(wide(got), wide(want), atol=2e-2 * float(abs(want).max()))

  @parameterized.product(chip=CHIPS, variant=("plain", "causal", "bias", "mask", "cap", "odd"))
  def test_attention(self, chip, variant):
    seq = 200 if variant == "odd" else 256
    options = {
      "causal": {"is_causal": True},
      "bias": {"bias": normal(3, 1, 4, seq, seq)},
      "mask": {"mask": normal(4, 1, 1, seq, seq) > 0},
      "cap": {"logits_soft_cap": 2.0},
    }.get(variant, {})
    kernel = functools.partial(tokamax.dot_product_attention, implementation="mosaic", **options)
    qkv = normal(0, 2, seq, 4, 64), normal(1, 2, seq, 2, 64), normal(2, 2, seq, 2, 64)
    self.compare(chip, kernel, functools.partial(plain_attention, **options), *qkv)

  def test_attention_whose_warps_vote_on_rescaling(self):
    kernel = attention.PallasMosaicGpuFlashAttention(rescale_threshold=0.5)
    self.compare("b200", kernel, plain_attention, *(normal(i, 1, 512, 2, 128) for i in range(3)))

  @parameterized.product(chip=CHIPS, is_causal=(False, True))
  def test_attention_gradient(self, chip, is_causal):
    def gradient(f):
      return lambda dy, *qkv: jax.vjp(lambda *xs: wide(f(*xs, is_causal=is_causal)), *qkv)[1](dy)

    kernel = functools.partial(tokamax.dot_product_attention, implementation="mosaic")
    dy, *qkv = (normal(i, 1, 256, 2, 64) for i in range(4))
    self.compare(chip, gradient(kernel), gradient(plain_attention), wide(dy), *qkv)

  @parameterized.parameters(*itertools.product(CHIPS, ("bfloat16", "int4")), ("h100", "int8"))
  def test_ragged_dot(self, chip, stored):
    lhs, rhs, sizes = normal(0, 512, 512), normal(1, 4, 512, 256), jnp.array([200, 0, 37, 275])
    if stored != "bfloat16":
      rhs = qwix.quantize(rhs, stored, channelwise_axes=(0, 2), tiled_axes={1: 256})

    def plain(lhs, rhs, sizes):
      rhs = rhs if stored == "bfloat16" else qwix.dequantize(rhs)
      return jax.lax.ragged_dot(wide(lhs), wide(rhs), sizes)

    kernel = functools.partial(tokamax.ragged_dot, implementation="mosaic")
    self.compare(chip, kernel, plain, lhs, rhs, sizes)

  @parameterized.parameters(jnp.int8, jnp.float8_e4m3fn)
  def test_ragged_dot_with_both_sides_quantized(self, stored):
    lhs = qwix.quantize(normal(0, 128, 512), stored, channelwise_axes=(0,), tiled_axes={1: 512})
    rhs = normal(1, 3, 512, 256)
    rhs = qwix.quantize(rhs, jnp.int4, channelwise_axes=(0, 2), tiled_axes={1: 512})

    def plain(lhs, rhs, sizes):
      return jax.lax.ragged_dot(*(wide(qwix.dequantize(x)) for x in (lhs, rhs)), sizes)

    kernel = functools.partial(tokamax.ragged_dot, implementation="mosaic")
    self.compare("b200", kernel, plain, lhs, rhs, jnp.array([50, 0, 78]))

  def test_ragged_dot_gradient(self):
    sizes = jnp.array([100, 0, 156])

    def gradient(f):
      return lambda dy, *xs: jax.vjp(lambda *xs: f(*xs, sizes), *xs)[1](dy)

    kernel = functools.partial(tokamax.ragged_dot, implementation="mosaic")
    args = normal(0, 256, 256), normal(1, 256, 256), normal(2, 3, 256, 256)
    plain = lambda *xs: gradient(jax.lax.ragged_dot)(*map(wide, xs))  # noqa: E731
    self.compare("h100", gradient(kernel), plain, *args)

  @parameterized.parameters(*CHIPS)
  def test_gated_linear_unit(self, chip):
    def kernel(x, weights):
      return tokamax.gated_linear_unit(x, weights, activation=jax.nn.silu, implementation="mosaic")

    def plain(x, weights):
      return jax.nn.silu(wide(x) @ wide(weights[:, 0])) * (wide(x) @ wide(weights[:, 1]))

    self.compare(chip, kernel, plain, normal(0, 512, 256), normal(1, 256, 2, 512))

  @parameterized.parameters(*CHIPS)
  def test_triangle_multiplication_and_its_gradient(self, chip):
    def with_gradient(implementation, convert):
      def f(x, *weights):
        options = {"triangle_type": "outgoing", "implementation": implementation}
        return tokamax.triangle_multiplication(x, mask, *weights, **options)

      def both(dy, *args):
        y, pull_back = jax.vjp(f, *map(convert, args))
        return y, pull_back(convert(dy))

      return both

    mask = normal(0, 64, 64) > -1
    shapes = (128, 2, 128), (128, 2, 128), (128, 128), (128, 128)
    weights = [normal(i, *shape) / 8 for i, shape in enumerate(shapes)]
    args = *(normal(i, 64, 64, 128) for i in (4, 5)), *weights, *(normal(i, 128) for i in range(4))
    self.compare(chip, with_gradient("mosaic", jnp.asarray), with_gradient("xla", wide), *args)


if __name__ == "__main__":
  absltest.main()
