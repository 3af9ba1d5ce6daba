"""Random kernels for the partitioner's fuzzer. Each maps a matrix of whole numbers to another.

They use their positions in the grid, so one that lost its place gives another answer.
"""

import random
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from smalti.pallas.compat import releases_test_util as releases
from smalti.xla_spmd.jaxprs import jax_internals

Kernel = Callable[[jax.Array], jax.Array]


def draw(rng: random.Random, chip: str | None) -> Kernel:
  if chip == "h100":
    return _gpu_blocks(rng)
  has_pipelines = chip is not None and jax_internals.reads_pipelines()
  return rng.choice([_blockwise, _folded, _folded, *[_pipeline] * has_pipelines])(rng, chip)


def _blockwise(rng: random.Random, chip: str | None) -> Kernel:
  """With no chip an edge block's padding is zeros, which this sums."""
  block, transposes = (rng.randint(1, 4), rng.randint(1, 5)), rng.random() < 0.5

  def kernel(x_ref, o_ref, scratch):
    scratch[...] = x_ref[...] + pl.program_id(0) - 2 * pl.program_id(1)
    y = scratch[...] + (0 if chip else x_ref[...].sum())
    o_ref[...] = y.T if transposes else y

  def call(x):
    order = slice(None, None, -1 if transposes else 1)
    return pl.pallas_call(
      kernel,
      jax.ShapeDtypeStruct(x.shape[order], x.dtype),
      grid=tuple(map(pl.cdiv, x.shape, block)),
      in_specs=[pl.BlockSpec(block, lambda *at: at)],
      out_specs=pl.BlockSpec(block[order], lambda *at: at[order]),
      scratch_shapes=[pltpu.VMEM(block, x.dtype)],
    )(x)

  return call


def _fold(rng: random.Random) -> Callable[..., None]:
  """A step that folds blocks into one. Most only accumulate, and can be split."""
  update = rng.choice(
    [jnp.add, jnp.add, jnp.subtract, jnp.maximum, jnp.minimum, lambda a, b: b - a]
  )
  start, in_scratch, finish = rng.randint(-2, 2), rng.random() < 0.6, rng.random() < 0.2

  def step(x, o_ref, scratch, k, steps):
    total = scratch if in_scratch else o_ref

    @pl.when(k == 0)
    def _():
      total[...] = jnp.full_like(x, start)

    total[...] = update(total[...], x + k)

    @pl.when(k == steps - 1)
    def _():
      if finish or in_scratch:
        o_ref[...] = jnp.abs(total[...]) if finish else total[...]

  return step


def _folded(rng: random.Random, _: str | None) -> Kernel:
  block, step = (rng.randint(1, 4), rng.randint(1, 4)), _fold(rng)

  def call(x):
    grid = tuple(map(pl.cdiv, x.shape, block))

    def kernel(x_ref, o_ref, scratch):
      k = pl.program_id(1)
      exists = k * block[1] + lax.broadcasted_iota(np.int32, block, 1) < x.shape[1]
      step(jnp.where(exists, x_ref[...], 0), o_ref, scratch, k, grid[1])

    return pl.pallas_call(
      kernel,
      jax.ShapeDtypeStruct((len(x), block[1]), x.dtype),
      grid=grid,
      in_specs=[pl.BlockSpec(block, lambda *at: at)],
      out_specs=pl.BlockSpec(block, lambda i, _: (i, 0)),
      scratch_shapes=[pltpu.VMEM(block, x.dtype)],
    )(x)

  return call


def _widened(x: jax.Array) -> jax.Array:
  """Each element becomes a tile, such as a chip's copies want."""
  return jnp.repeat(jnp.repeat(x, 8, 0), 128, 1)


def _pipeline(rng: random.Random, _: str | None) -> Kernel:
  step, folds = _fold(rng), rng.random() < 0.5

  def call(x):
    x = x[:, :7]

    def body(x_hbm, o_hbm, scratch):
      def each(x_ref, o_ref):
        if folds:
          step(x_ref[...], o_ref, scratch, pl.program_id(1), x.shape[1])
        else:
          o_ref[...] = x_ref[...] + pl.program_id(0) - 2 * pl.program_id(1)

      tiles = pl.BlockSpec((8, 128), lambda *at: at)
      out = pl.BlockSpec((8, 128), lambda i, _: (i, 0)) if folds else tiles
      pltpu.emit_pipeline(each, grid=x.shape, in_specs=[tiles], out_specs=out)(x_hbm, o_hbm)

    return pl.kernel(
      body,
      out_type=jax.ShapeDtypeStruct((len(x) * 8, 128 * (1 if folds else x.shape[1])), x.dtype),
      mesh=releases.tensor_core_mesh("core", num_cores=1),
      scratch_types=[pltpu.VMEM((8, 128), x.dtype)],
    )(_widened(x))[3::8, 5::128]

  return call


def _gpu_blocks(rng: random.Random) -> Kernel:
  rows = rng.choice([8, 16, 24])  # The last block may overhang.

  def body(x_ref, o_ref, smem, barrier):
    i, j = lax.axis_index("i"), lax.axis_index("j")
    window = pl.ds(i * rows, rows), pl.ds(j * 128, 128)
    plgpu.copy_gmem_to_smem(x_ref.at[window], smem, barrier)
    plgpu.barrier_wait(barrier)
    smem[...] += (i - 2 * j).astype(smem.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(smem, o_ref.at[window[0]].at[:, window[1]])
    plgpu.wait_smem_to_gmem(0)

  def call(x):
    wide = _widened(jnp.tile(x, 2)[:, :7])  # A GPU would not clip windows of whole rows.
    return plgpu.kernel(
      body,
      out_type=jax.ShapeDtypeStruct(wide.shape, x.dtype),
      grid=(pl.cdiv(len(wide), rows), wide.shape[1] // 128),
      grid_names=("i", "j"),
      scratch_types=[plgpu.SMEM((rows, 128), x.dtype), plgpu.Barrier()],
    )(wide)[3::8, 5::128]

  return call
