"""`emit_pipeline` in its forms, both expanded while it is traced and as a primitive."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness

ANY = pl.BlockSpec(memory_space=pl.ANY)
TILE = pl.BlockSpec((8, 128), lambda i, j: (i, j))
X = np.arange(32 * 256, dtype=np.float32).reshape(32, 256)


def _call(kernel, out, *args, **options):
  out = jax.ShapeDtypeStruct(out.shape, out.dtype)
  options = {"in_specs": [ANY] * len(args), "out_specs": ANY} | options
  return pl.pallas_call(kernel, out, **options)(*args)


def _double(x_ref, o_ref):
  o_ref[...] = 2 * x_ref[...]


class PipelineTest(harness.TpuTestCase):
  as_primitive = False

  def setUp(self):
    super().setUp()
    if self.as_primitive:
      releases.require("jax._src.pallas.mosaic.pipeline:emit_pipeline_to_jaxpr")
    flag = "jax_use_emit_pipeline_primitive"
    self.addCleanup(jax.config.update, flag, jax.config.values[flag])
    jax.config.update(flag, self.as_primitive)

  @parameterized.named_parameters(
    ("plain", None, {}),
    ("single_buffered", pl.Buffered(1), {}),
    ("deep", pl.Buffered(4), {}),
    ("lookahead", pl.Buffered(3, use_lookahead=True), {}),
    ("not_pipelined", None, {"no_pipelining": True}),
  )
  def test_matmul(self, mode, options):
    rng = np.random.default_rng(0)
    a, b = (np.float32(rng.integers(-4, 5, shape)) for shape in ((16, 384), (384, 256)))

    def body(a_ref, b_ref, o_ref):
      @pl.when(pl.program_id(2) == 0)
      def _():
        o_ref[...] = jnp.zeros_like(o_ref)

      o_ref[...] += a_ref[...] @ b_ref[...]

    pipeline = pltpu.emit_pipeline(
      body,
      grid=(2, 2, 3),
      in_specs=[
        pl.BlockSpec((8, 128), lambda i, j, k: (i, k), pipeline_mode=mode),
        pl.BlockSpec((128, 128), lambda i, j, k: (k, j), pipeline_mode=mode),
      ],
      out_specs=pl.BlockSpec((8, 128), lambda i, j, k: (i, j)),
      **options,
    )

    def kernel(*refs):
      pipeline(*refs)

    np.testing.assert_array_equal(_call(kernel, a @ b, a, b), a @ b)

  @parameterized.parameters(
    ((21, 200), jnp.float32), ((5, 100), jnp.float32), ((37, 129), jnp.int8)
  )
  def test_blocks_that_do_not_divide_the_array(self, shape, dtype):
    x = (np.arange(np.prod(shape)).reshape(shape) % 50).astype(dtype)
    spec = pl.BlockSpec((32 // x.itemsize, 128), lambda i, j: (i, j))
    grid = tuple(map(pl.cdiv, shape, spec.block_shape))

    def kernel(*refs):
      pltpu.emit_pipeline(_double, grid=grid, in_specs=[spec], out_specs=spec)(*refs)

    np.testing.assert_array_equal(_call(kernel, x, x), 2 * x)

  def test_bounded_slices_and_a_dynamic_grid(self):
    x, edges = X.reshape(8, 8, 128), np.int32([0, 3, 4, 8, 3])

    def kernel(edges_ref, x_ref, o_ref):
      spec = pl.BlockSpec(
        (pl.BoundedSlice(4), 8, 128),
        lambda i: (pl.ds(edges_ref[i], edges_ref[i + 1] - edges_ref[i]), 0, 0),
      )
      pltpu.emit_pipeline(_double, grid=(edges_ref[4],), in_specs=[spec], out_specs=spec)(
        x_ref, o_ref
      )

    in_specs = [pl.BlockSpec(memory_space=pltpu.SMEM), ANY]
    np.testing.assert_array_equal(_call(kernel, x, edges, x, in_specs=in_specs), 2 * x)

  def test_overlapping_element_windows(self):
    def body(x_ref, o_ref):
      o_ref[...] = x_ref[:8] + x_ref[8:]

    def kernel(*refs):
      window = pl.BlockSpec((pl.Element(16), pl.Element(128)), lambda i, j: (8 * i, 128 * j))
      pltpu.emit_pipeline(body, grid=(3, 2), in_specs=[window], out_specs=TILE)(*refs)

    np.testing.assert_array_equal(_call(kernel, X[8:], X), X[:-8] + X[8:])

  @harness.virtual_only
  def test_indirect_rows(self):
    if self.as_primitive:
      self.skipTest("JAX's primitive takes only scalars from an index map")
    rows = np.int32(np.random.default_rng(0).permutation(32))

    def kernel(rows_ref, x_ref, o_ref):
      picked = pl.BlockSpec((pl.Indirect(8), 128), lambda i, j: (rows_ref[pl.ds(8 * i, 8)], j))
      pltpu.emit_pipeline(_double, grid=(4, 2), in_specs=[picked], out_specs=TILE)(x_ref, o_ref)

    np.testing.assert_array_equal(_call(kernel, X, rows, X), 2 * X[rows])

  def test_nested_over_blocks_left_in_hbm(self):
    def outer(*refs):
      pltpu.emit_pipeline(_double, grid=(2, 2), in_specs=[TILE], out_specs=TILE)(*refs)

    def kernel(*refs):
      half = pl.BlockSpec((16, 256), lambda i: (i, 0), memory_space=pltpu.HBM)
      pltpu.emit_pipeline(outer, grid=(2,), in_specs=[half], out_specs=half)(*refs)

    np.testing.assert_array_equal(_call(kernel, X, X), 2 * X)

  def test_allocations_serve_two_runs(self):
    def kernel(x_ref, o_ref):
      pipeline, allocate = pltpu.emit_pipeline_with_allocations(
        _double, grid=(4, 2), in_specs=[TILE], out_specs=[TILE]
      )

      @functools.partial(pl.run_scoped, allocations=allocate(x_ref, o_ref))
      def _(allocations):
        pipeline(x_ref, o_ref, allocations=allocations)
        pipeline(o_ref, o_ref, allocations=allocations)

    np.testing.assert_array_equal(_call(kernel, X, X), 4 * X)

  def test_split_over_a_grid_axis(self):
    def kernel(*refs):
      pltpu.emit_pipeline(
        _double,
        grid=(4, 2),
        in_specs=[TILE],
        out_specs=TILE,
        core_axis=0,
        dimension_semantics=(pltpu.PARALLEL, pltpu.ARBITRARY),
      )(*refs)

    np.testing.assert_array_equal(_call(kernel, X, X, grid=3), 2 * X)

  @releases.skip_if_jax_raises("missing 1 required positional argument: 'scratch'")
  def test_split_over_cores_with_scratch(self):
    def body(x_ref, o_ref, scratch):
      _double(x_ref, scratch)
      _double(scratch, o_ref)

    mesh = releases.tensor_core_mesh("core", num_cores=2)

    @pl.kernel(out_type=jax.typeof(X), mesh=mesh, scratch_types=[pltpu.VMEM((8, 128), X.dtype)])
    def kernel(x_ref, o_ref, scratch):
      pltpu.emit_pipeline(
        body,
        grid=(4, 2),
        in_specs=[TILE],
        out_specs=TILE,
        core_axis_name="core",
        dimension_semantics=(pltpu.PARALLEL, pltpu.ARBITRARY),
      )(x_ref, o_ref, scratches=[scratch])

    np.testing.assert_array_equal(kernel(X), 4 * X)
    if self.as_primitive:
      np.testing.assert_array_equal(jax.vmap(kernel)(np.stack([X, -X])), [4 * X, -4 * X])

  @parameterized.parameters(1, 2)
  @releases.needs("pltpu.emit_pipeline_with_async_prefetch")
  def test_prefetch_by_an_earlier_kernel(self, cores):
    mesh = releases.tensor_core_mesh("core", num_cores=cores)
    pipeline, prefetch = pltpu.emit_pipeline_with_async_prefetch(
      _double,
      grid=(4, 2),
      in_specs=[TILE.replace(pipeline_mode=pl.Buffered(3, prefetched_count=2))],
      out_specs=[TILE],
      mesh=mesh,
      core_axis_name="core",
      dimension_semantics=(pltpu.PARALLEL, pltpu.ARBITRARY),
    )

    @jax.jit
    def f(x):
      allocations = prefetch(x)

      @pl.kernel(out_type=jax.typeof(x), mesh=mesh)
      def kernel(x_ref, o_ref):
        pipeline(x_ref, o_ref, allocations=allocations)

      return kernel(x)

    if cores == 1 or harness.ON_HARDWARE:
      np.testing.assert_array_equal(f(X), 2 * X)
    else:
      self.assertRaisesRegex(smalti.UnsupportedError, "each of several cores", f, X)


class PrimitivePipelineTest(PipelineTest):
  as_primitive = True


if __name__ == "__main__":
  absltest.main()
