"""Kernels whose schedules can be worked out by hand."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

HBM = pl.BlockSpec(memory_space=pl.ANY)
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)


def abstract(*shape, dtype=jnp.float32):
  return jax.ShapeDtypeStruct(shape, dtype)


def matmul(x, y, *, block=(512, 512, 512), semantics=None, precision=None, mode=None):
  (m, k), n, (bm, bk, bn) = x.shape, y.shape[1], block
  wide = jnp.int32 if x.dtype == jnp.int8 else jnp.float32

  def product(x_ref, y_ref, o_ref):
    @pl.when(pl.program_id(2) == 0)
    def _():
      o_ref[...] = jnp.zeros_like(o_ref)

    o_ref[...] += jnp.dot(x_ref[...], y_ref[...], precision=precision, preferred_element_type=wide)

  return pl.pallas_call(
    product,
    abstract(m, n, dtype=wide),
    grid=(pl.cdiv(m, bm), pl.cdiv(n, bn), pl.cdiv(k, bk)),
    in_specs=[
      pl.BlockSpec((bm, bk), lambda i, j, k: (i, k), pipeline_mode=mode),
      pl.BlockSpec((bk, bn), lambda i, j, k: (k, j)),
    ],
    out_specs=pl.BlockSpec((bm, bn), lambda i, j, k: (i, j)),
    compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
  )(x, y)


def rowwise(function, x, rows=512):
  def apply(x_ref, o_ref):
    o_ref[...] = function(x_ref[...])

  spec = pl.BlockSpec((rows, x.shape[1]), lambda i: (i, 0))
  grid = (pl.cdiv(x.shape[0], rows),)
  return pl.pallas_call(apply, x, grid=grid, in_specs=[spec], out_specs=spec)(x)


SQUARING = 2 * 128**3  # The FLOPs of each turn of `square`.


def square(count, x):
  """Squares a 128 by 128 matrix `count` times, so that its FLOPs tell what `count` was."""

  def repeat(count_ref, x_ref, o_ref):
    o_ref[...] = jax.lax.fori_loop(0, count_ref[0], lambda _, x: x @ x, x_ref[...])

  call = pl.pallas_call(repeat, x, in_specs=[SMEM, pl.BlockSpec()])
  return call(jnp.reshape(count, 1).astype(jnp.int32), x)
