"""Grids, loads and stores, copies between GMEM and SMEM, unions and atomics."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from smalti.pallas.compat import interpreters
from smalti.pallas.compat import mosaic_gpu_test_util as any_gpu
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.gpu.kernels import (
  LANE,
  WARPGROUP,
  agrees,
  fetch,
  kernel,
  put,
  ramp,
  small,
  swizzled,
)


class LaunchTest(harness.GpuTestCase):
  @parameterized.parameters(LANE, WARPGROUP)
  def test_every_thread_knows_its_place(self, semantics):
    want = np.repeat(ramp(2, 3, 2, 2, 2, 1, dtype=np.int32), 128, -1)

    def body(out):
      names = ("x", "y", "c", "d", "wg")
      out[tuple(map(lax.axis_index, names))] = jnp.full(128, lax.axis_index(names))

    axes = {"grid": {"x": 2, "y": 3}, "cluster": {"c": 2, "d": 2}, "threads": {"wg": 2}}
    agrees(kernel(body, want, semantics=semantics, **axes), want)

  def test_vmap(self):
    def body(x, out):
      out[...] = x[...] * 2

    agrees(jax.vmap(kernel(body, ramp(128))), ramp(3, 128) * 2, ramp(3, 128))

  @releases.skip_if_jax_raises("does not have a corresponding jaxpr input")
  def test_updates_a_ref_in_place(self):
    any_gpu.require_closed_over_refs()

    def f(x):
      ref = jax.new_ref(x)

      def body():
        ref[lax.axis_index("x")] += 1

      kernel(body, (), grid={"x": 4})()
      return jax.freeze(ref)

    agrees(f, ramp(4, 128) + 1, ramp(4, 128))

  @parameterized.parameters(
    (releases.function("plgpu.sum"), np.sum),
    (releases.function("plgpu.max"), np.max),
    (releases.function("plgpu.min"), np.min),
  )
  def test_reductions(self, theirs, plain):
    x = small(0, 64, 32, dtype=np.float32)

    def body(x, out):
      rows = any_gpu.load(x, layout=plgpu.Layout.WGMMA, optimized=False)
      any_gpu.store(out, theirs(rows, axis=1), optimized=False)

    agrees(kernel(body, x[:, 0]), plain(x, 1), x)

  def test_portable_entry_point(self):
    def body(x, out):
      me = lax.axis_index(("x", "wg"))
      out[me] = x[me] * 3

    x, mesh = (
      ramp(4, 128),
      plgpu.Mesh(grid=(2,), grid_names=("x",), num_threads=2, thread_name="wg"),
    )
    agrees(pl.kernel(body, out_type=jax.typeof(x), mesh=mesh), x * 3, x)

  @harness.virtual_only
  def test_pallas_call_for_the_gpu_interpreter(self):
    def body(x, out, smem, barrier):
      fetch(x.at[pl.program_id(0)], smem, barrier)
      out[pl.program_id(0)] = smem[...] + 1

    x, in_gmem = ramp(3, 128), pl.BlockSpec(memory_space=plgpu.GMEM)
    options = {
      "in_specs": [in_gmem],
      "out_specs": in_gmem,
      "interpret": interpreters.gpu_parameters(),
    }
    scratch = plgpu.SMEM.like(x[0]), plgpu.Barrier()
    f = pl.pallas_call(body, jax.typeof(x), grid=3, scratch_shapes=scratch, **options)
    agrees(f, x + 1, x, portable=False)

  @harness.virtual_only
  def test_write_out_of_bounds(self):
    def body(out):
      out[lax.axis_index("x")] = jnp.zeros(128)

    with self.assertRaisesRegex(Exception, r"out of bounds write to `out`.*grid position \(2\)"):
      jax.block_until_ready(kernel(body, ramp(2, 128), grid={"x": 3})())


class CopyTest(harness.GpuTestCase):
  @parameterized.parameters((0, 0), (24, 0), (-8, 48), (8, -16), (40, 0), (-100, 0))
  def test_overhang_reads_as_zero(self, row, column):
    x = ramp(32, 64) + 1
    want = np.pad(x, 128)[128 + row :, 128 + column :][:16, :32]

    def body(x, at, out, smem, barrier):
      smem[...] = jnp.ones_like(smem)
      plgpu.commit_smem()
      fetch(x.at[pl.ds(at[0], 16), pl.ds(at[1], 32)], smem, barrier)
      put(smem, out)

    f = kernel(body, want, plgpu.SMEM.like(want), plgpu.Barrier())
    agrees(f, want, x, np.int32([row, column]))

  @parameterized.parameters(1, 2)
  def test_missing_plane_reads_as_zero(self, plane):
    x = ramp(2, 8, 32) + 1

    def body(x, at, out, smem, barrier):
      fetch(x.at[at[0]], smem, barrier)
      put(smem, out)

    f = kernel(body, x[0], plgpu.SMEM.like(x[0]), plgpu.Barrier())
    agrees(f, x[1] * (plane == 1), x, np.int32([plane]))

  @parameterized.parameters(None, "add")
  def test_overhang_is_not_written(self, reduction):
    def body(out, smem):
      out[...] = jnp.ones_like(out)
      smem[...] = jnp.full_like(smem, 2)
      at = lax.axis_index("x")
      put(smem, out.at[pl.ds(at + 24, 16), pl.ds(at + 48, 32)], reduction_op=reduction)

    want = np.ones((32, 64), np.float32)
    want[24:, 48:] = 3 if reduction else 2
    agrees(kernel(body, want, plgpu.SMEM((16, 32), np.float32), grid={"x": 1}), want)

  @parameterized.parameters(
    ("add", np.add),
    ("min", np.minimum),
    ("max", np.maximum),
    ("and", np.bitwise_and),
    ("or", np.bitwise_or),
    ("xor", np.bitwise_xor),
    ("inc", lambda old, x: np.where(old >= x, 0, old + 1)),
    ("dec", lambda old, x: np.where((old == 0) | (old > x), x, old - 1)),
  )
  def test_reduction(self, how, plain):
    old, x = np.random.default_rng(0).integers(0, 8, (2, 256), np.uint32)

    def body(old, x, out, smem):
      out[...], smem[...] = old[...], x[...]
      put(smem, out, reduction_op={"min": "umin", "max": "umax"}.get(how, how))

    agrees(kernel(body, x, plgpu.SMEM.like(x)), plain(old, x), old, x)

  @releases.skip_if_jax_raises("does not have a corresponding jaxpr input")
  def test_many_blocks_reduce_into_one_place(self):
    any_gpu.require_closed_over_refs()
    x = small(0, 64, 64, 128, dtype=np.float32)

    def f(x):
      total = jax.new_ref(jnp.zeros((64, 128)))

      def body(x, smem, barrier):
        fetch(x.at[lax.axis_index("x")], smem, barrier)
        put(smem, total, reduction_op="add")

      kernel(body, (), plgpu.SMEM.like(total), plgpu.Barrier(), grid={"x": 64})(x)
      return jax.freeze(total)

    agrees(f, x.sum(0), x)

  @parameterized.parameters(jnp.int4, jnp.float4_e2m1fn, jnp.float8_e5m2)
  def test_narrow_types(self, dtype):
    def body(x, out, smem, barrier):
      fetch(x.at[pl.ds(lax.axis_index("x") + 8, 16)], smem, barrier)
      put(smem, out)

    x = small(0, 16, 256, dtype=np.float32).astype(dtype)
    want = np.pad(x[8:].astype(np.float32), ((0, 8), (0, 0)))
    agrees(kernel(body, x, plgpu.SMEM.like(x), plgpu.Barrier(), grid={"x": 1}), want, x)

  @harness.virtual_only
  @releases.needs("plgpu.wait_gmem_to_smem")
  def test_copy_without_a_barrier_as_before_hopper(self):
    def body(x, out, smem):
      plgpu.copy_gmem_to_smem(x, smem, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
      plgpu.wait_gmem_to_smem(0)
      out[...] = smem[...]

    x = ramp(128)
    agrees(kernel(body, x, plgpu.SMEM.like(x)), x, x, portable=False)

  @releases.needs("plgpu.copy_gmem_to_smem(predicate)", "plgpu.barrier_arrive(predicate)")
  def test_predicates(self):
    def body(x, out, smem, barrier):
      out[...] = jnp.zeros_like(out)
      for i in range(2):
        plgpu.async_prefetch(x.at[i])
        plgpu.copy_gmem_to_smem(x.at[i], smem, barrier, predicate=lax.axis_index("x") == i)
      plgpu.barrier_wait(barrier)
      for i in range(2):
        put(smem, out.at[i], predicate=lax.axis_index("x") != i)

    x = ramp(2, 128)
    f = kernel(body, x, plgpu.SMEM.like(x[0]), plgpu.Barrier(), grid={"x": 1})
    agrees(f, np.stack([0 * x[0], x[0]]), x)

  @releases.needs("plgpu.im2col_ref")
  def test_im2col(self):
    x = ramp(2, 5, 6, 32)
    want = np.pad(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))[:, :5, 2:].reshape(60, 32), (0, 4))

    def body(x, out, smem, barrier):
      windows = plgpu.im2col_ref(x, window_shape=(3, 3), padding=((1, 1), (1, 1)))
      fetch(windows.at[pl.ds(lax.axis_index("x"), 64), 0, 2, :], smem, barrier)
      put(smem, out)

    want = want[:, :32]
    agrees(kernel(body, want, plgpu.SMEM.like(want), plgpu.Barrier(), grid={"x": 1}), want, x)

  def test_tiled_memory_reshapes_and_transposes_as_its_logical_shape(self):
    x = small(0, 2, 64, 64)

    def body(x, out, smem, barrier):
      fetch(x, smem, barrier)
      flipped = smem.at[1].transpose((1, 0))
      rows = any_gpu.load(flipped, layout=plgpu.Layout.WGMMA_TRANSPOSED)
      any_gpu.store(out, plgpu.layout_cast(rows, plgpu.Layout.WGMMA), optimized=False)

    agrees(kernel(body, x[0], swizzled(2, 64, 64), plgpu.Barrier()), x[1].T, x)

  @harness.virtual_only
  def test_false_promise_to_stay_in_bounds(self):
    def body(x, out, smem, barrier):
      promise = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
      fetch(x.at[pl.ds(lax.axis_index("x") + 64, 128)], smem, barrier, oob_mode=promise)

    x = ramp(128)
    with self.assertRaisesRegex(Exception, "out of bounds copy from"):
      np.asarray(kernel(body, x, plgpu.SMEM.like(x), plgpu.Barrier(), grid={"x": 1})(x))


class BlackwellCopyTest(harness.GpuTestCase):
  chip = "b200"

  @parameterized.parameters("gather", "scatter")
  def test_rows_by_index(self, direction):
    x, rows = ramp(64, 32), np.random.default_rng(0).permutation(64).astype(np.uint32)
    rows[rows == 5] = 70
    want = np.zeros_like(x)
    if direction == "gather":
      want[rows < 64] = x[rows[rows < 64]]
    else:
      want[rows[rows < 64]] = x[rows < 64]

    def body(x, rows, out, smem, barrier):
      out[...] = jnp.zeros_like(out)
      at = any_gpu.load(rows, layout=plgpu.Layout.TMA_INDICES, optimized=False)
      fetch(x.at[at] if direction == "gather" else x, smem, barrier)
      put(smem, out.at[at] if direction == "scatter" else out)

    agrees(kernel(body, x, plgpu.SMEM.like(x), plgpu.Barrier()), want, x, rows)


class UnionTest(harness.GpuTestCase):
  def test_members_share_bytes(self):
    x = ramp(2, 256)

    def body(x, halves, tail, union):
      whole, (first, second) = union
      whole[...] = x[...]
      halves[...], tail[...] = first[...], second[...]

    parts = [plgpu.SMEM((256,), np.uint16), plgpu.SMEM((128,), np.float32)]
    want = x[0, :128].view(np.uint16), x[1, :128]  # Each member starts at a multiple of 1024.
    agrees(kernel(body, want, plgpu.RefUnion(plgpu.SMEM.like(x), parts)), want, x)

  @releases.skip_if_jax_raises("memref<512xi4.* a multiple of 128")
  def test_narrow_elements_are_packed(self):
    x = ramp(256, dtype=np.uint8)

    def body(x, nibbles, octets, union):
      wide, narrow = union
      wide[...] = x[...]
      nibbles[...] = narrow[...]
      narrow[...] = ~narrow[...]
      octets[...] = wide[...]

    want = np.stack([x & 15, x >> 4], 1).ravel().astype(jnp.uint4), ~x
    union = plgpu.RefUnion(plgpu.SMEM.like(x), plgpu.SMEM.like(want[0]))
    # Older releases have no strided layout for 4-bit elements.
    agrees(kernel(body, want, union), want, x, portable=releases.has("plgpu.store"))


class AtomicTest(harness.GpuTestCase):
  @parameterized.parameters(
    (plgpu.atomic_add, np.add),
    (plgpu.atomic_max, np.maximum),
    (plgpu.atomic_min, np.minimum),
    (plgpu.atomic_and, np.bitwise_and),
    (plgpu.atomic_or, np.bitwise_or),
    (plgpu.atomic_xor, np.bitwise_xor),
  )
  @releases.needs("plgpu.atomic_add(optimized)")
  def test_blocks_and_warpgroups_lose_no_update(self, atomic, plain):
    x = np.random.default_rng(0).integers(-(1 << 20), 1 << 20, (7, 128), np.int32)

    def f(x):
      total = jax.new_ref(x[6])

      def body(x):
        atomic(total, x[lax.axis_index(("x", "wg"))], optimized=False)

      kernel(body, (), grid={"x": 3}, threads={"wg": 2})(x)
      return jax.freeze(total)

    agrees(f, plain.reduce(x), x)


if __name__ == "__main__":
  absltest.main()
