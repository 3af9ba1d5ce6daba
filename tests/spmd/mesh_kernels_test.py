"""The blocks of a `plgpu.kernel`, and the pipeline of a TPU's `pl.kernel`, are split."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.gpu import attention_mgpu

import smalti
from smalti import partitioning
from smalti.pallas.compat import releases_test_util as releases
from smalti.xla_spmd import partition_test_util as devices
from smalti.xla_spmd.jaxprs import jax_internals
from smalti.xla_spmd.partition_test_util import ramp

check = functools.partial(devices.check, analyze_kernel=partitioning.analyze_kernel)
X, S = P("x"), jax.ShapeDtypeStruct
ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))


class KernelTestCase(parameterized.TestCase):
  chip: str

  def setUp(self):
    super().setUp()
    self.enter_context(smalti.enabled(self.chip))
    self.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("error", ".* is replicated")

  def assert_lowers_for_the_chip(self, f, *args):
    platform = "tpu" if self.chip.startswith("tpu") else "cuda"
    self.assertIn("custom_call", f.trace(*args).lower(lowering_platforms=(platform,)).as_text())


def on_blocks(body, x, *others, rows=64, **options):
  grid = {"grid": (pl.cdiv(len(x), rows),), "grid_names": ("i",)}
  return plgpu.kernel(body, out_type=S(x.shape, x.dtype), **grid, **options)(x, *others)


def numbered_rows(x, table):
  def body(x_ref, table_ref, o_ref, smem, barrier):
    i = lax.axis_index("i")
    rows = pl.ds(i * 64, 64)
    plgpu.copy_gmem_to_smem(x_ref.at[rows], smem, barrier)
    plgpu.barrier_wait(barrier)
    smem[...] = smem[...] * table_ref[i] + (i + lax.axis_size("i")).astype(x.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(smem, o_ref.at[:, :].at[rows])
    plgpu.wait_smem_to_gmem(0)

  scratch = [plgpu.SMEM((64, 128), x.dtype), plgpu.Barrier()]
  return on_blocks(body, x, table, scratch_types=scratch)


def product(a, b):
  swizzled = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)

  def body(a_ref, b_ref, o_ref):
    m, n = lax.axis_index("m"), lax.axis_index("n")

    def accumulate(total):
      def step(_, a_smem, b_smem):
        plgpu.wgmma(total, a_smem, b_smem)
        plgpu.wgmma_wait(0)

      maps = lambda k: (m, k), lambda k: (k, n)
      specs = [plgpu.BlockSpec((64, 64), index, transforms=swizzled) for index in maps]
      plgpu.emit_pipeline(step, grid=(len(b) // 64,), in_specs=specs)(a_ref, b_ref)

    result = pl.run_state(accumulate)(plgpu.ACC.init(jnp.zeros((64, 64), np.float32)))
    o_ref[pl.ds(m * 64, 64), pl.ds(n * 64, 64)] = result

  out = S((len(a), b.shape[1]), np.float32)
  grid = {"grid": (len(a) // 64, b.shape[1] // 64), "grid_names": ("m", "n")}
  return plgpu.kernel(body, out_type=out, **grid)(a, b)


class GpuBlocksTest(KernelTestCase):
  chip = "h100"

  @parameterized.parameters((256, 2), (300, 4))
  def test_copies_and_global_positions(self, rows, count):
    args = ramp(rows, 128), ramp(pl.cdiv(rows, 64))
    f = check(numbered_rows, (count,), args, (X, P()))
    self.assert_lowers_for_the_chip(f, *args)

  @releases.skip_if_jax_raises("Only WGMMA layouts supported in WGMMAAccumulator")
  def test_a_product_over_two_axes(self):
    args = ramp(192, 128, dtype=np.float16), ramp(128, 128, dtype=np.float16)
    self.assert_lowers_for_the_chip(check(product, (2, 2), args, (X, P(None, "y"))), *args)

  def test_vmapped(self):
    check(jax.vmap(numbered_rows, (0, None)), (2,), (ramp(4, 128, 128), ramp(2)), (X, P()))

  def test_attention_over_heads(self):
    config = attention_mgpu.TuningConfig(block_q=64, block_kv=64, max_concurrent_steps=2)
    qkv = [ramp(1, 128, 4, 64, dtype=np.float16) / 64] * 3
    fn = functools.partial(attention_mgpu.attention, config=config)
    check(fn, (2,), qkv, P(None, None, "x"))

  def test_an_operand_that_blocks_share_is_held_whole(self):
    def body(x_ref, o_ref):
      i = lax.axis_index("i")
      o_ref[pl.ds(i * 64, 64)] = (
        x_ref[pl.ds(i * 64, 64)] + x_ref[pl.ds(jnp.minimum(i + 1, 3) * 64, 64)]
      )

    fn = functools.partial(on_blocks, body)
    check(fn, (2,), [ramp(256, 128)], X, X, gathers=True)

  def test_a_store_that_would_become_contiguous_and_overhang(self):
    def body(x_ref, o_ref, smem):
      smem[...] = jnp.ones_like(smem)
      plgpu.commit_smem()
      i, j, k = map(lax.axis_index, "ijk")
      plgpu.copy_smem_to_gmem(smem, o_ref.at[i, pl.ds(j * 16, 16), pl.ds(k * 128, 128)])
      plgpu.wait_smem_to_gmem(0)

    x = ramp(2, 24, 256)
    options = {"grid": (2, 2, 2), "grid_names": tuple("ijk"), "out_type": S(x.shape, x.dtype)}
    fn = plgpu.kernel(body, scratch_types=[plgpu.SMEM((16, 128), x.dtype)], **options)
    with self.assertWarnsRegex(UserWarning, "does not clip its overhang"):
      check(lambda x: fn(x), (2,), [x], P(), P(None, None, "x"))

  def test_blocks_that_do_not_tile_the_result(self):
    def body(x_ref, o_ref):
      i = lax.axis_index("i")
      o_ref[pl.ds((3 - i) * 64, 64)] = x_ref[pl.ds(i * 64, 64)]

    with self.assertWarnsRegex(UserWarning, r"mesh_kernels_test.py:\d+: .* blocks of no result"):
      check(functools.partial(on_blocks, body), (2,), [ramp(256, 128)], X, gathers=True)


def on_cores(body, out, *args, cores=1, **options):
  mesh = releases.tensor_core_mesh("core", num_cores=cores)
  return pl.kernel(body, out_type=out, mesh=mesh, **options)(*args)


def piped(x, table, cores=1):
  steps = pl.cdiv(len(x), 8)

  def body(x_hbm, table_hbm, o_hbm, bias):
    pltpu.sync_copy(table_hbm.at[pl.ds(0, 8)], bias)

    def step(x_ref, table_ref, o_ref):
      o_ref[...] = x_ref[...] + table_ref[...] * pl.program_id(0) + bias[...]

    cycle = pl.BlockSpec((8, 128), lambda i: (i % 2, 0))
    shared = {"core_axis_name": "core", "dimension_semantics": (pltpu.PARALLEL,)}
    pipeline = pltpu.emit_pipeline(
      step, grid=(steps,), in_specs=[ROWS, cycle], out_specs=ROWS, **shared
    )
    pipeline(x_hbm, table_hbm, o_hbm)

  scratch = [pltpu.VMEM((8, 128), x.dtype)]
  return on_cores(body, S(x.shape, x.dtype), x, table, cores=cores, scratch_types=scratch)


def totals(x, out_spec=ROWS, rows=None):
  """Running totals of the blocks of `x`."""

  def body(x_hbm, o_hbm, total):
    def step(x_ref, o_ref):
      @pl.when(pl.program_id(0) == 0)
      def _():
        total[...] = jnp.zeros_like(total)

      total[...] += x_ref[...]
      o_ref[...] = total[...].astype(o_ref.dtype)

    pltpu.emit_pipeline(step, grid=(len(x) // 8,), in_specs=[ROWS], out_specs=out_spec)(
      x_hbm, o_hbm
    )

  out = S((rows or len(x), 128), jnp.bfloat16)
  return on_cores(body, out, x, scratch_types=[pltpu.VMEM((8, 128), x.dtype)])


@absltest.skipUnless(jax_internals.reads_pipelines(), "this JAX does not show a pipeline's grid")
class PipelineTest(KernelTestCase):
  chip = "tpu-v5p"

  @parameterized.parameters((32, 2, 1), (56, 3, 2), (37, 4, 1))
  def test_independent_steps(self, rows, count, cores):
    args = ramp(rows, 128), ramp(16, 128) / 2
    f = check(functools.partial(piped, cores=cores), (count,), args, (X, P()))
    self.assert_lowers_for_the_chip(f, *args)

  def test_a_ref_that_is_updated_in_place(self):
    def fn(x):
      def step(x_ref, o_ref):
        o_ref[...] = x_ref[...] * pl.program_id(0)

      ref, mesh = jax.new_ref(x), releases.tensor_core_mesh("core", num_cores=1)

      def body():
        pltpu.emit_pipeline(step, grid=(4,), in_specs=[ROWS], out_specs=ROWS)(ref, ref)

      pl.kernel(body, mesh=mesh)()
      return jax.freeze(ref)

    check(fn, (2,), [ramp(32, 128)], X)

  def test_a_kernel_that_is_the_pipeline_itself(self):
    def step(x_ref, o_ref):
      o_ref[...] = x_ref[...] * pl.program_id(0)

    pipeline = pltpu.emit_pipeline(step, grid=(4,), in_specs=[ROWS], out_specs=ROWS)
    check(lambda x: on_cores(pipeline, S(x.shape, x.dtype), x), (2,), [ramp(32, 128)], X)

  def test_steps_that_only_accumulate(self):
    fn = functools.partial(totals, out_spec=pl.BlockSpec((8, 128), lambda _: (0, 0)), rows=8)
    check(fn, (4,), [ramp(40, 128) * 9], X, tolerance=0)

  def test_steps_that_carry_scratch(self):
    with self.assertWarnsRegex(UserWarning, "may carry data"):
      check(totals, (2,), [ramp(32, 128)], X, gathers=True)


if __name__ == "__main__":
  absltest.main()
