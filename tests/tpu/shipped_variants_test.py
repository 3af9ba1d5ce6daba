"""The options of JAX's own kernels that the workloads leave out, forward and backward."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax.experimental.pallas.ops.tpu import flash_attention, megablox
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from smalti.tests import harness

LENGTH = 256
SEGMENTS = np.int32(np.arange(LENGTH) // 100)
SAME_SEGMENT = SEGMENTS[:, None] == SEGMENTS


def _normal(*shapes, dtype=np.float32):
  rng = np.random.default_rng(0)
  return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def _with_gradients(function, args):
  def run(*args):
    result, pullback = jax.vjp(function, *args)
    return result, *pullback(*_normal(result.shape, dtype=result.dtype))

  return [np.float32(x) for x in jax.jit(run)(*args)]


class VariantsTest(harness.TpuTestCase):
  def check(self, kernel, plain, args):
    wanted = _with_gradients(plain, [np.float32(x) for x in args])
    for got, want in zip(_with_gradients(kernel, args), wanted, strict=True):
      # A chip multiplies in bfloat16 whatever the type.
      self.assertLess(np.linalg.norm(got - want), 2e-2 * np.linalg.norm(want))

  def test_splash_with_one_key_head_a_window_segments_sinks_and_a_fused_backward_pass(self):
    names = "block_q", "block_kv", "block_q_dkv", "block_kv_dkv"
    blocks = splash.BlockSizes(**dict.fromkeys(names, 128), use_fused_bwd_kernel=True)
    window = splash.LocalMask((LENGTH, LENGTH), (70, 5), 0)
    attend = splash.make_splash_mqa_single_device(
      splash.MultiHeadMask([window] * 2), block_sizes=blocks, attn_logits_soft_cap=5.0
    )

    def kernel(q, k, v, sinks):
      return attend(q / 8, k, v, splash.SegmentIds(SEGMENTS, SEGMENTS), sinks=sinks)

    def plain(q, k, v, sinks):
      weights = jnp.exp(5 * jnp.tanh(q @ k.T / 40)) * (window[:, :] & SAME_SEGMENT)
      return weights @ v / (weights.sum(-1, keepdims=True) + jnp.exp(sinks)[:, None, None])

    self.check(kernel, plain, _normal((2, LENGTH, 64), (LENGTH, 64), (LENGTH, 128), (2,)))

  def test_flash_attention_in_bfloat16_with_a_bias_and_segments(self):
    def kernel(q, k, v, bias):
      segments = flash_attention.SegmentIds(SEGMENTS[None], SEGMENTS[None])
      return flash_attention.flash_attention(q, k, v, bias, segments, causal=True, sm_scale=1 / 8)

    def plain(q, k, v, bias):
      return jax.nn.softmax((q @ k.mT + bias) / 8, where=np.tril(SAME_SEGMENT)) @ v

    shapes = *[(1, 2, LENGTH, 64)] * 3, (1, 2, LENGTH, LENGTH)
    self.check(kernel, plain, _normal(*shapes, dtype=jnp.bfloat16))

  def test_grouped_matmul_with_an_empty_group_and_edge_tiles(self):
    sizes = np.int32([100, 0, 27, 257])
    self.check(
      lambda x, y: megablox.gmm(x, y, sizes),
      lambda x, y: jax.lax.ragged_dot(x, y, sizes),
      _normal((384, 200), (4, 200, 136)),
    )


if __name__ == "__main__":
  absltest.main()
