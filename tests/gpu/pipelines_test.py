"""JAX's pipelines and loops over a grid, and the kernels that it ships."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas.ops.gpu import (
  attention_mgpu,
  blackwell_matmul_mgpu,
  blackwell_ragged_dot_mgpu,
  hopper_matmul_mgpu,
  hopper_mixed_type_matmul_mgpu,
  ragged_dot_mgpu,
  transposed_ragged_dot_mgpu,
)

from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.gpu.kernels import (
  LANE,
  WARPGROUP,
  agrees,
  kernel,
  product,
  ramp,
  small,
)


class PipelineTest(harness.GpuTestCase):
  @parameterized.product(stages=(1, 3), semantics=(LANE, WARPGROUP))
  def test_blocks_that_do_not_divide(self, stages, semantics):
    x = ramp(40, 96)
    spec = pl.BlockSpec((16, 64), lambda i, j: (i, j))

    def step(indices, x, out):
      out[...] = x[...] + 1

    specs = {"in_specs": [spec], "out_specs": [spec], "max_concurrent_steps": stages}
    body = lambda *refs: plgpu.emit_pipeline(step, grid=(3, 2), **specs)(*refs)  # noqa: E731
    agrees(kernel(body, x, semantics=semantics), x + 1, x)

  @parameterized.parameters(None, ("c",))
  def test_warp_specialized_with_a_carry(self, collective):
    x = ramp(7, 2, 128)

    def body(x, out):
      me = lax.axis_index("wg")

      def compute(pipeline):
        zeros = plgpu.layout_cast(jnp.zeros(128), plgpu.Layout.WG_STRIDED((128,), vec_size=1))
        out[lax.axis_index("c"), me] = pipeline(zeros)

      axes = (collective,) if collective else ()
      plgpu.emit_pipeline_warp_specialized(
        lambda indices, x, total: total + x[me],
        grid=(7,),
        in_specs=[plgpu.BlockSpec((None, 2, 128), lambda i: (i, 0, 0), collective_axes=axes)],
        num_compute_wgs=2,
        wg_axis="wg",
        memory_registers=40,
        compute_context=compute,
      )(x)

    want = np.stack([x.sum(0)] * 2)
    agrees(kernel(body, want, cluster={"c": 2}, threads={"wg": 3}), want, x)

  def test_nd_loop(self):
    def body(out):
      @plgpu.nd_loop((3, 5), collective_axes="x")
      def _(info):
        out[info.index] = lax.axis_index("x")

    want = ramp(3, 5, dtype=np.int32) % 4
    agrees(kernel(body, want, grid={"x": 4}), want)


class SchedulingTest(harness.GpuTestCase):
  chip = "b200"

  def test_dynamic_scheduling_visits_each_place_once(self):
    want = ramp(3, 100, 2, 2, dtype=np.int32)

    def body(out):
      @plgpu.dynamic_scheduling_loop(("x", "y"), thread_axis="wg", cluster_axes=("c",))
      def _(info):
        (x, y), within = info.index, lax.axis_index(("c", "wg"))
        out[x, y, within // 2, within % 2] = (x * 100 + y) * 4 + within

    agrees(kernel(body, want, grid={"x": 3, "y": 100}, cluster={"c": 2}, threads={"wg": 2}), want)


def attention(q, k, v, causal):
  wide = (x.astype(np.float32) for x in (q, k, v))
  return jax.nn.dot_product_attention(*wide, scale=1.0, is_causal=causal)


def normal(seed, *shape):
  return np.random.default_rng(seed).normal(0, 0.5, shape).astype(np.float16)


SIZES = np.int32([100, 0, 7, 149])


class ShippedHopperTest(harness.GpuTestCase):
  @parameterized.parameters(
    {},
    {
      "wg_dimension": hopper_matmul_mgpu.MatmulDimension.M,
      "cluster_dimension": hopper_matmul_mgpu.MatmulDimension.N,
    },
  )
  def test_matmul(self, **options):
    a, b = small(0, 256, 384), small(1, 384, 256)
    config = hopper_matmul_mgpu.TuningConfig(64, 64, 64, max_concurrent_steps=3, **options)
    f = functools.partial(hopper_matmul_mgpu.matmul, c=None, config=config)
    agrees(f, product(a, b), a, b, portable=False)

  def test_matmul_of_mixed_types(self):
    a, b = small(0, 128, 256, dtype=np.int8), small(1, 256, 128, dtype=jnp.bfloat16)
    config = hopper_mixed_type_matmul_mgpu.TuningConfig(64, 64, 128, max_concurrent_steps=2)
    f = functools.partial(
      hopper_mixed_type_matmul_mgpu.mixed_matmul_kernel, out_dtype=np.float16, config=config
    )
    agrees(f, product(a, b), a, b, portable=False)

  @parameterized.parameters(("attention", True), ("attention_with_pipeline_emitter", False))
  def test_attention(self, name, causal):
    qkv = normal(0, 1, 256, 2, 64), normal(1, 1, 256, 1, 64), normal(2, 1, 256, 1, 64)
    config = attention_mgpu.TuningConfig(64, 64, max_concurrent_steps=2, causal=causal)
    got = getattr(attention_mgpu, name)(*qkv, config)
    np.testing.assert_allclose(got, attention(*qkv, causal), atol=4e-3)

  def test_attention_gradient(self):
    dy, *qkv = (normal(seed, 1, 256, 1, 64) for seed in range(4))
    blocks = {f"block_{x}_{y}": 64 for x in ("q", "kv") for y in ("dq", "dkv")}
    config = attention_mgpu.TuningConfig(64, 64, max_concurrent_steps=2, **blocks)
    got = jax.vjp(lambda *xs: attention_mgpu.attention(*xs, config), *qkv)[1](dy)
    want = jax.vjp(lambda *xs: attention(*xs, False), *qkv)[1](dy.astype(np.float32))
    np.testing.assert_allclose(got, want, atol=4e-3)

  def test_ragged_dot(self):
    a, b = small(0, 256, 128), small(1, 4, 128, 128)
    blocks = {"block_m": 64, "block_n": 64, "block_k": 64, "grid_block_n": 1}
    f = functools.partial(ragged_dot_mgpu.ragged_dot, max_concurrent_steps=2, **blocks)
    want = np.asarray(lax.ragged_dot(a, b, SIZES))
    agrees(lambda a, b, sizes: f(a, b, group_sizes=sizes), want, a, b, SIZES, portable=False)

  def test_transposed_ragged_dot(self):
    a, b = small(0, 256, 128), small(1, 256, 128)
    blocks = {"block_m": 64, "block_n": 64, "block_k": 64, "grid_block_n": 1}
    f = functools.partial(
      transposed_ragged_dot_mgpu.transposed_ragged_dot, max_concurrent_steps=2, **blocks
    )
    ends = np.cumsum(SIZES)
    want = np.stack([product(a[i:j].T, b[i:j]) for i, j in zip(ends - SIZES, ends)])
    agrees(lambda a, b, sizes: f(a, b, group_sizes=sizes), want, a, b, SIZES, portable=False)


class ShippedBlackwellTest(harness.GpuTestCase):
  chip = "b200"

  @parameterized.parameters(False, True)
  def test_matmul(self, collective):
    deadlocks = collective and "cluster_axes" not in inspect.getsource(blackwell_matmul_mgpu)
    releases.skip_if_jax_has_fault(deadlocks, "the blocks of a pair take different tiles")
    a, b = small(0, 512, 256), small(1, 256, 512)
    config = blackwell_matmul_mgpu.TuningConfig(128, 128, 64, 2, collective)
    f = functools.partial(blackwell_matmul_mgpu.matmul_kernel, config=config)
    agrees(f, product(a, b), a, b, portable=False)

  def test_ragged_dot(self):
    a, b = small(0, 256, 128), small(1, 4, 128, 256)
    config = blackwell_ragged_dot_mgpu.TuningConfig(128, 128, 64, 2, True, 1, 0)
    f = functools.partial(blackwell_ragged_dot_mgpu.ragged_dot_kernel, config=config)
    agrees(f, np.asarray(lax.ragged_dot(a, b, SIZES)), a, b, SIZES, portable=False)


if __name__ == "__main__":
  absltest.main()
