"""Workloads of the Hopper kernels that ship with JAX."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.gpu import attention_mgpu, hopper_matmul_mgpu

from smalti.cli.bench.tpu_kernels import plain_attention, plain_matmul
from smalti.cli.bench.workload import Workload, gaussian


def hopper_matmul(scale: int) -> Workload:
  n = 512 * scale
  tuning = hopper_matmul_mgpu.TuningConfig(tile_m=128, tile_n=64, tile_k=64, max_concurrent_steps=4)

  def kernel(a: jax.Array, b: jax.Array) -> jax.Array:
    return hopper_matmul_mgpu.matmul(a, b, None, tuning)

  args = gaussian((n, n), (n, n), dtype=jnp.bfloat16)
  return Workload(kernel, plain_matmul, args, 2e-2, 2 * n**3)


def hopper_attention(scale: int) -> Workload:
  shape = _, length, _, size = 1, 512 * scale, 4, 128
  tuning = attention_mgpu.TuningConfig(block_q=64, block_kv=64, max_concurrent_steps=2)

  def kernel(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return attention_mgpu.attention(q, k, v, tuning)

  def plain(*qkv: jax.Array) -> jax.Array:
    q, k, v = (jnp.moveaxis(x, 2, 1) for x in qkv)
    return jnp.moveaxis(plain_attention(q, k, v, causal=False), 1, 2)

  q, k, v = gaussian(shape, shape, shape, dtype=jnp.float16)
  return Workload(kernel, plain, (q / size**0.5, k, v), 2e-2, 4 * q.size * length)
