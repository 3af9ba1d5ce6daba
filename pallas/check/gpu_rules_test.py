"""Checks for GPUs: memory, units and layouts, beside JAX's own lowering for CUDA."""

import jax.numpy as jnp
from absl.testing import absltest, parameterized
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


if __name__ == "__main__":
  absltest.main()
