"""Checks for GPUs: memory, units and layouts, beside JAX's own lowering for CUDA."""

import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import smalti
from smalti.pallas.check import check_test_util as util
from smalti.pallas.check.check_test_util import S, f32
from smalti.pallas.compat import mosaic_gpu_test_util as any_gpu
from smalti.pallas.compat import releases_test_util as releases


def check(body, x, *scratch, chip="h100"):
  return smalti.check(
    lambda x: plgpu.kernel(body, out_type=x, scratch_types=scratch)(x), x, chip=chip
  )


def copy(x_ref, o_ref, *scratch):
  o_ref[...] = x_ref[...]


def product(x_ref, o_ref, a_smem, b_smem, acc_ref):
  plgpu.wgmma(acc_ref, a_smem, b_smem)
  o_ref[...] = acc_ref[...]


SWIZZLED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
FOR_PRODUCT = *[plgpu.SMEM((64, 64), jnp.float16, transforms=SWIZZLED)] * 2, plgpu.ACC((64, 64))


class GpuRulesTest(util.TestCase):
  @parameterized.parameters((224, None), (228, "smem-limit"))
  def test_smem(self, kib, code):
    scratch = plgpu.SMEM((kib, 256), jnp.float32), plgpu.SMEM((3,), jnp.float32), plgpu.Barrier()
    report = check(copy, f32(128), *scratch)
    self.assertEqual(report.kernels[0].memory_bytes, {"smem": (kib + 1) * 1024 + 8, "tmem": 0})
    if found := self.assertFinds(report, code):
      self.assertIn("(225, 256)", found.hint)

  @parameterized.parameters((256, None), (384, "tmem-limit"))
  def test_tmem(self, columns, code):
    report = check(copy, f32(128), *[plgpu.TMEM((128, columns), jnp.float32)] * 2, chip="b200")
    self.assertEqual(report.kernels[0].memory_bytes["tmem"], 2 * columns * 128 * 4)
    self.assertFinds(report, code)

  def test_memory_is_that_of_the_deepest_scope(self):
    def body(x_ref, o_ref, *scratch):
      for size in 4096, 256:
        pl.run_scoped(lambda ref: plgpu.copy_smem_to_gmem(ref.at[:128], o_ref), smem(size))

    def smem(size):
      return plgpu.SMEM((size,), jnp.float32)

    scratch = plgpu.RefUnion(smem(256), smem(64)), plgpu.Barrier(num_barriers=3)
    unpacked = plgpu.TMEM((128, 32), jnp.float16, packed=False)
    (kernel,) = check(body, f32(128), *scratch, unpacked, chip="b200").kernels
    self.assertEqual(kernel.memory_bytes, {"smem": 1024 + 3 * 8 + 4096 * 4, "tmem": 128 * 32 * 4})

  def test_hopper_has_no_tmem(self):
    report = check(copy, f32(128), plgpu.TMEM((128, 128), jnp.float32))
    self.assertIn("instruction", [d.code for d in report.diagnostics])

  @parameterized.parameters(("h100", None), ("b200", "instruction"))
  def test_wgmma(self, chip, code):
    self.assertFinds(check(product, f32(64, 64), *FOR_PRODUCT, chip=chip), code, at="wgmma")

  def test_layout_conflict_names_both_lines(self):
    def body(x_ref, o_ref):
      a = any_gpu.load(x_ref, layout=plgpu.Layout.WGMMA, optimized=False)
      b = any_gpu.load(x_ref, layout=plgpu.Layout.TCGEN05, optimized=False)
      o_ref[...] = a + b

    found = self.assertFinds(check(body, f32(128, 128), chip="b200"), "layout-conflict")
    sources = " ".join(place.source for place in (found.place, *found.related))
    self.assertRegex(sources, "WGMMA.*TCGEN05|TCGEN05.*WGMMA")

  def test_explains_registers_of_each_thread(self):
    (kernel,) = check(product, f32(64, 64), *FOR_PRODUCT).kernels
    (line,) = (line for line in kernel.explain().lines if "plgpu.wgmma" in line.place.source)
    found = [(str(value.type), value.registers) for value in line.values]
    self.assertEqual(found, [("f32[64,64]", 64 * 64 // 128)])  # The operands stay in SMEM.

  def test_kernel_of_another_platform(self):
    self.assertFinds(check(copy, f32(128), chip="tpu-v5e"), "platform", at="def copy")

  @parameterized.parameters((128, None), (100, "jax-lowering"))
  @releases.needs("pltriton")
  def test_triton(self, size, code):
    x = S((size,), jnp.float32)
    self.assertFinds(smalti.check(pl.pallas_call(util.copy_kernel, x), x, chip="h100"), code)

  @parameterized.parameters(
    ("h100", "h100"), ("h200", "h100"), ("b200", "b200"), ("b300", "b200"), ("a100", "a100")
  )
  def test_instructions_of_each_generation(self, chip, like):
    def body(x_ref, o_ref, result, barrier):
      plgpu.set_max_registers(40, action="decrease")
      plgpu.try_cluster_cancel(result, barrier)
      plgpu.barrier_wait(barrier)

    scratch = plgpu.TryClusterCancelResult(), plgpu.Barrier()
    report = check(body, f32(128), *scratch, chip=chip)
    lacks = {"a100": ["set_max_registers", "try_cluster_cancel"], "h100": ["try_cluster_cancel"]}
    found = [d.message for d in report.diagnostics if d.code == "instruction"]
    self.assertEqual(found, [f"{chip} has no `{name}`." for name in lacks.get(like, ())])

  @parameterized.parameters(*plgpu.LoweringSemantics)
  def test_error_of_jax_has_the_line_and_a_hint_that_fits(self, semantics):
    params = plgpu.CompilerParams(lowering_semantics=semantics)
    call = plgpu.kernel(copy, out_type=f32(8), compiler_params=params)
    found = self.assertFinds(smalti.check(call, f32(8), chip="h100"), "jax-lowering", at="x_ref[")
    self.assertIn("128 threads", found.hint)


class LaunchTest(util.TestCase):
  def check(self, body, *scratch, chip="h100", grid=(), cluster=(), threads=None, shape=(128,)):
    x = f32(*shape)
    call = plgpu.kernel(
      body,
      out_type=x,
      scratch_types=scratch,
      grid=grid,
      grid_names=tuple("ijkl"[: len(grid)]),
      cluster=cluster,
      cluster_names=tuple("uvw"[: len(cluster)]),
      num_threads=threads,
      thread_name=threads and "wg",
    )
    return smalti.check(call, x, chip=chip)

  @parameterized.parameters(
    ({"grid": (2, 70000)}, True),
    ({"grid": (65535, 65535, 2)}, True),
    ({"grid": (65536, 2)}, False),
    ({"grid": (300, 300, 2, 2)}, False),
    ({"grid": (40000, 2), "cluster": (2,)}, True),
    ({"grid": (40000, 2), "cluster": (2, 1)}, False),
    ({"cluster": (4, 4)}, True),
    ({"cluster": (4, 8)}, False),
    ({"cluster": (2,), "chip": "a100"}, False),
    ({"threads": 8}, True),
    ({"threads": 9}, False),
  )
  def test_limits(self, launch, is_ok):
    self.assertFinds(self.check(copy, **launch), None if is_ok else "launch-limit")

  @parameterized.parameters(
    (3, 232, 40, True),
    (4, 160, 24, True),
    (4, 232, 40, False),
    (3, 240, 40, False),
    (2, 264, 40, False),
  )
  def test_warpgroups_share_the_registers(self, threads, many, few, is_ok):
    def body(x_ref, o_ref):
      copies = lax.axis_index("wg") == threads - 1
      pl.when(~copies)(lambda: plgpu.set_max_registers(many, action="increase"))
      pl.when(copies)(lambda: plgpu.set_max_registers(few, action="decrease"))

    report = self.check(body, threads=threads)
    self.assertFinds(report, None if is_ok else "register-limit", at="increase")

  @parameterized.parameters((64, 2, None), (64, 4, "error"), (128, 1, "warning"))
  def test_accumulator_must_fit(self, rows, threads, severity):
    def body(x_ref, o_ref, a_smem, b_smem):
      def product(acc_ref):
        plgpu.wgmma(acc_ref, a_smem, b_smem)
        return acc_ref[...]

      o_ref[...] = pl.run_scoped(product, plgpu.ACC((rows, 256)))

    operands = (plgpu.SMEM(s, jnp.float16, transforms=SWIZZLED) for s in ((rows, 64), (64, 256)))
    report = self.check(body, *operands, threads=threads, shape=(rows, 256))
    self.assertFinds(report, severity and "register-limit", at="wgmma", severity=severity)


class TritonTest(util.TestCase):
  @parameterized.parameters(
    ("h100", 128, 1, None, None),
    ("h100", 256, 1, None, "error"),
    ("a100", 128, 1, None, None),
    ("h100", 128, 4, 1, None),
    ("h100", 128, 4, 2, "warning"),
  )
  @releases.needs("pltriton")
  def test_operands_of_a_product_fit_in_shared_memory(self, chip, depth, trips, stages, severity):
    from jax.experimental.pallas import triton

    def kernel(a_ref, b_ref, o_ref):
      def step(k, total):
        part = pl.ds(k * depth, depth)
        return total + jnp.dot(a_ref[:, part], b_ref[part, :])

      total = jnp.zeros((128, 128))
      o_ref[...] = lax.fori_loop(0, trips, step, total) if trips > 1 else step(0, total)

    params = triton.CompilerParams(num_stages=stages)
    call = pl.pallas_call(kernel, f32(128, 128), compiler_params=params)
    report = smalti.check(call, f32(128, depth * trips), f32(depth * trips, 128), chip=chip)
    self.assertFinds(report, severity and "smem-limit", at="jnp.dot", severity=severity)

  @parameterized.parameters((32, None), (64, "launch-limit"), (3, "launch-limit"))
  @releases.needs("pltriton")
  def test_warps(self, warps, code):
    from jax.experimental.pallas import triton

    params = triton.CompilerParams(num_warps=warps)
    call = pl.pallas_call(util.copy_kernel, f32(128), compiler_params=params)
    self.assertFinds(smalti.check(call, f32(128), chip="h100"), code)


if __name__ == "__main__":
  absltest.main()
