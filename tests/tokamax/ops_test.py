"""Production TensorCore kernels of the tokamax package, unmodified, against plain JAX."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import qwix
import tokamax
from absl.testing import absltest, parameterized
from jax import lax
from tokamax._src.ops.kda import api as kda
from tokamax._src.ops.router_topk import api as router_topk
from tokamax._src.ops.splash_attention import api as splash

from smalti.tests import harness


def normal(seed, shape, dtype=jnp.float32, scale=1.0):
  return jnp.asarray(scale * np.random.default_rng(seed).normal(size=shape), dtype)


def with_gradients(function, count):
  """The result, and the gradients by the first `count` arguments of a fixed projection of it."""

  def both(*args):
    result, pull_back = jax.vjp(lambda *xs: function(*xs, *args[count:]), *args[:count])
    return result, pull_back(normal(99, result.shape, result.dtype))

  return both


class TokamaxTest(harness.TpuTestCase):
  chip = "tpu-v6e"

  def assert_compiled_and_close(self, kernel, reference, *args, tolerance, kernels=1):
    """`tolerance` is a share of each result's greatest magnitude."""
    compiled = jax.jit(kernel).lower(*args).compile()
    targets = re.findall(r'custom_call_target="([^"]*)"', compiled.as_text())
    self.assertGreaterEqual(compiled.as_text().count('smalti = "kernel"'), kernels)
    self.assertEmpty([target for target in targets if "callback" in target])
    got, want = (jax.tree.leaves(f(*args)) for f in (compiled, jax.jit(reference)))
    for x, y in zip(got, want, strict=True):
      x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
      np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * abs(y).max(), equal_nan=False)

  @parameterized.parameters((jnp.float32, True, 1e-4), (jnp.bfloat16, False, 2e-2))
  def test_splash_attention_with_its_gradient(self, dtype, causal, tolerance):
    def reference(*qkv):
      q, k, v = (x.astype(jnp.float32) for x in qkv)
      k, v = jnp.repeat(k, 2, 0), jnp.repeat(v, 2, 0)
      visible = jnp.tri(512, dtype=bool) | (not causal)
      return (jax.nn.softmax(q @ k.mT, where=visible) @ v).astype(dtype)

    kernel = functools.partial(
      splash.splash_attention, is_causal=causal, implementation="mosaic_tpu"
    )
    args = [normal(i, (heads, 512, 128), dtype, 0.3) for i, heads in enumerate((4, 2, 2))]
    functions = with_gradients(kernel, 3), with_gradients(reference, 3)
    self.assert_compiled_and_close(*functions, *args, tolerance=tolerance, kernels=2)

  def test_ragged_dot_v2_in_bf16_with_its_gradient(self):
    kernel = functools.partial(tokamax.ragged_dot, implementation="mosaic_tpu_v2")
    args = normal(0, (384, 512), jnp.bfloat16), normal(1, (4, 512, 256), jnp.bfloat16)
    functions = with_gradients(kernel, 2), with_gradients(lax.ragged_dot, 2)
    sizes = jnp.int32([100, 0, 27, 257])
    self.assert_compiled_and_close(*functions, *args, sizes, tolerance=1e-2, kernels=3)

  def test_ragged_dot_v2_in_int4(self):
    def kernel(x, codes, scales, sizes):
      weights = qwix.QArray(codes, scales)
      return tokamax.ragged_dot(x, weights, sizes, implementation="mosaic_tpu_v2")

    def reference(x, codes, scales, sizes):
      weights = codes.astype(jnp.float32) * jnp.repeat(scales, 256, 1)
      return lax.ragged_dot(x.astype(jnp.float32), weights, sizes)

    codes = jnp.asarray(np.random.default_rng(0).integers(-8, 8, (4, 512, 256)), jnp.int4)
    args = normal(0, (384, 512), jnp.bfloat16), codes, 1 + normal(1, (4, 2, 256), scale=0.2)
    sizes = jnp.int32([100, 0, 27, 257])
    self.assert_compiled_and_close(kernel, reference, *args, sizes, tolerance=1e-2)

  def test_linear_softmax_cross_entropy_with_its_gradient(self):
    def kernel(x, weights, labels):
      loss = tokamax.linear_softmax_cross_entropy_loss
      return loss(x, labels, weights, reduction="mean", implementation="mosaic_tpu")

    def reference(x, weights, labels):
      return -jnp.take_along_axis(jax.nn.log_softmax(x @ weights), labels[:, None], 1).mean()

    labels = jnp.asarray(np.random.default_rng(0).integers(0, 2500, 1024), jnp.int32)
    args = normal(0, (1024, 256)), normal(1, (256, 2500), scale=0.1), labels
    functions = with_gradients(kernel, 2), with_gradients(reference, 2)
    self.assert_compiled_and_close(*functions, *args, tolerance=1e-2, kernels=2)

  def test_top_k(self):
    kernel = functools.partial(router_topk.router_topk, k=8, implementation="mosaic_tpu")
    reference = functools.partial(lax.top_k, k=8)
    self.assert_compiled_and_close(kernel, reference, normal(0, (300, 256)), tolerance=0)

  def test_delta_attention_with_its_gradient(self):
    def kernel(*args):
      return kda.kimi_delta_attention(*args, scale=1.0, implementation="mosaic")[0]

    def step(state, token):
      q, k, v, gate, beta = token
      state *= jnp.exp(gate)[:, None]
      state += beta * jnp.outer(k, v - k @ state)
      return state, q @ state

    @jax.vmap
    @jax.vmap
    def reference(*tokens):
      return lax.scan(step, jnp.zeros((128, 128)), tokens)[1]

    shape = (2, 1, 256, 128)
    q, k, v = (normal(i, shape, scale=128**-0.5) for i in range(3))
    args = q, k, v, -abs(normal(3, shape, scale=0.1)), jax.nn.sigmoid(normal(4, shape[:-1]))
    functions = with_gradients(kernel, 5), with_gradients(reference, 5)
    self.assert_compiled_and_close(*functions, *args, tolerance=1e-2, kernels=2)


if __name__ == "__main__":
  absltest.main()
