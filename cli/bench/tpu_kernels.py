"""Workloads of the TPU kernels that ship with JAX. `scale` 1 suits a test, and 4 a benchmark."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import matmul as tiled
from jax.experimental.pallas.ops.tpu import megablox
from jax.experimental.pallas.ops.tpu import paged_attention as paged
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from smalti.cli.bench.workload import Workload, gaussian

_HEADS, _HEAD_SIZE = 8, 128


def plain_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
  if jnp.issubdtype(a.dtype, jnp.integer):
    return jnp.matmul(a, b, preferred_element_type=jnp.int32)
  return jnp.matmul(a, b, preferred_element_type=jnp.float32).astype(a.dtype)


def matmul(scale: float, dtype: Any = jnp.float32, block: int = 256) -> Workload:
  n = round(512 * scale)
  kernel = functools.partial(tiled.matmul, block_shape=(block, block), block_k=block)
  args = gaussian((n, n), (n, n), dtype=dtype)
  # Without bf16 instructions, PyTorch's bf16 matmul is too slow to wait for.
  names = ("torch", "numpy") if dtype == jnp.float32 else ()
  libraries = dict.fromkeys(names, lambda _, a, b: a @ b)
  tolerance = 1e-4 if dtype == jnp.float32 else 2e-2
  return Workload(kernel, plain_matmul, args, tolerance, 2 * n**3, libraries)


def plain_attention(q: jax.Array, k: jax.Array, v: jax.Array, *, causal: bool) -> jax.Array:
  scores = jnp.matmul(q, k.mT, preferred_element_type=jnp.float32)
  if causal:
    rows, columns = jnp.indices(scores.shape[-2:], sparse=True)
    scores = jnp.where(columns <= rows, scores, -jnp.inf)
  return (jax.nn.softmax(scores) @ v).astype(q.dtype)


def _torch_attention(torch: Any, q: Any, k: Any, v: Any, *, causal: bool) -> Any:
  batched = [x.reshape(-1, *x.shape[-3:]) for x in (q, k, v)]
  attend = torch.nn.functional.scaled_dot_product_attention
  return attend(*batched, is_causal=causal, scale=1.0).reshape(q.shape)


def _attention(kernel: Callable[..., Any], shape: tuple[int, ...], causal: bool) -> Workload:
  q, k, v = gaussian(shape, shape, shape)
  flops = (2 if causal else 4) * q.size * shape[-2]
  return Workload(
    kernel,
    functools.partial(plain_attention, causal=causal),
    (q / shape[-1] ** 0.5, k, v),
    1e-4,
    flops,
    {"torch": functools.partial(_torch_attention, causal=causal)},
  )


def flash_attention(scale: int, causal: bool = False, block: int = 256) -> Workload:
  sizes = {field.name: block for field in dataclasses.fields(flash.BlockSizes)} | {"block_b": 1}
  blocks = flash.BlockSizes(**sizes)
  kernel = functools.partial(flash.flash_attention, causal=causal, block_sizes=blocks)
  return _attention(kernel, (1, _HEADS, 512 * scale, _HEAD_SIZE), causal)


def flash_attention_grad(scale: int) -> Workload:
  forward = flash_attention(scale, causal=True)

  def gradient(attend: Callable[..., jax.Array]) -> Callable[..., Any]:
    return lambda *qkv: jax.grad(lambda xs: jnp.sin(attend(*xs)).sum())(qkv)

  def with_torch(torch: Any, *qkv: Any) -> Any:
    xs = [x.detach().requires_grad_() for x in qkv]
    return torch.autograd.grad(forward.libraries["torch"](torch, *xs).sin().sum(), xs)

  kernel, plain = gradient(forward.kernel), gradient(forward.plain)
  return Workload(kernel, plain, forward.args, 1e-3, 3.5 * forward.flops, {"torch": with_torch})


def splash_attention(scale: int) -> Workload:
  length = 512 * scale
  mask = splash.MultiHeadMask(_HEADS * [splash.CausalMask((length, length))])
  blocks = splash.BlockSizes(block_q=256, block_kv=256)
  attend = splash.make_splash_mha_single_device(mask, block_sizes=blocks)
  return _attention(lambda q, k, v: attend(q, k, v), (_HEADS, length, _HEAD_SIZE), causal=True)


def grouped_matmul(scale: int) -> Workload:
  """Eight groups of unequal size, one of them empty."""
  rows, size = 1024 * scale, 1024
  ends = np.array([0, 0.3, 0.3, 0.35, 0.55, 0.65, 0.8, 0.99, 1]) * rows
  groups = jnp.asarray(np.diff(ends.astype(np.int32)))
  args = *gaussian((rows, size), (len(groups), size, size)), groups
  kernel = functools.partial(megablox.gmm, tiling=(128, 256, 256))
  return Workload(kernel, jax.lax.ragged_dot, args, 1e-4, 2 * rows * size**2)


def paged_attention(scale: int) -> Workload:
  """One step of decoding, over sequences of up to 1,024 tokens in shuffled pages of 16."""
  sequences, kv_heads, heads, page_size, pages_each = 4 * scale, 2, 16, 16, 64
  rng = np.random.default_rng(0)
  lengths = jnp.asarray(rng.integers(page_size * pages_each, size=sequences) + 1, jnp.int32)
  pages = jnp.asarray(rng.permutation(sequences * pages_each), jnp.int32).reshape(sequences, -1)
  pool = kv_heads, pages.size, page_size, _HEAD_SIZE
  q, k, v = gaussian((sequences, heads, _HEAD_SIZE), pool, pool)

  def plain(q: Any, k: Any, v: Any, lengths: Any, pages: Any) -> jax.Array:
    k, v = (x[:, pages].reshape(kv_heads, sequences, -1, _HEAD_SIZE) for x in (k, v))
    scores = jnp.einsum("shqd,hstd->shqt", q.reshape(sequences, kv_heads, -1, _HEAD_SIZE), k)
    scores = jnp.where(jnp.arange(k.shape[2]) < lengths.reshape(-1, 1, 1, 1), scores, -jnp.inf)
    return jnp.einsum("shqt,hstd->shqd", jax.nn.softmax(scores), v).reshape(q.shape)

  kernel = functools.partial(paged.paged_attention, pages_per_compute_block=8)
  args = q / _HEAD_SIZE**0.5, k, v, lengths, pages
  return Workload(kernel, plain, args, 2e-2, 4 * int(lengths.sum()) * heads * _HEAD_SIZE)
