"""Workloads of common kernels that JAX does not ship for TPUs, written as users write them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from smalti.cli.bench.tpu_kernels import plain_matmul
from smalti.cli.bench.workload import Workload, gaussian

_WIDTH = 4096


def _by_rows(function: Callable[..., jax.Array], scale: int, *vectors: jax.Array) -> Workload:
  """Applies `function` to blocks of 128 whole rows. At scale 4 the matrix takes 256 MB."""
  (x,) = gaussian((4096 * scale, _WIDTH))

  def kernel(*refs: Any) -> None:
    refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

  rows = pl.BlockSpec((128, _WIDTH), lambda i: (i, 0))

  def call(*args: jax.Array) -> jax.Array:
    specs = [rows, *(pl.BlockSpec() for _ in vectors)]
    return pl.pallas_call(kernel, x, grid=(len(x) // 128,), in_specs=specs, out_specs=rows)(*args)

  return Workload(call, function, (x, *vectors), 1e-4)


def elementwise(scale: int) -> Workload:
  return _by_rows(jax.nn.gelu, scale)


def softmax(scale: int) -> Workload:
  return _by_rows(jax.nn.softmax, scale)


def layer_norm(scale: int) -> Workload:
  def normalize(x: jax.Array, gain: jax.Array, bias: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain + bias

  return _by_rows(normalize, scale, *gaussian((1, _WIDTH), (1, _WIDTH)))


def matmul_int8(scale: int) -> Workload:
  n, block = 512 * scale, 512

  def kernel(a: Any, b: Any, out: Any) -> None:
    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
      out[...] = jnp.zeros_like(out)

    out[...] += plain_matmul(a[...], b[...])

  def call(a: jax.Array, b: jax.Array) -> jax.Array:
    maps = lambda i, j, k: (i, k), lambda i, j, k: (k, j), lambda i, j, k: (i, j)
    *inputs, output = (pl.BlockSpec((block, block), index_map) for index_map in maps)
    result = jax.ShapeDtypeStruct((n, n), jnp.int32)
    grid = (n // block,) * 3
    return pl.pallas_call(kernel, result, grid=grid, in_specs=inputs, out_specs=output)(a, b)

  args = jnp.asarray(np.random.default_rng(0).integers(-128, 128, (2, n, n), np.int8))
  return Workload(call, plain_matmul, tuple(args), 0, 2 * n**3)
