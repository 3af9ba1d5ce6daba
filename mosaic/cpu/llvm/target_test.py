import os
from unittest import mock

from absl.testing import absltest, parameterized

from smalti.mosaic.cpu.llvm import target


def _host_with(masks):
  with mock.patch.dict(os.environ, SMALTI_CPU_FEATURES=masks):
    return target.host.__wrapped__()


class TargetTest(parameterized.TestCase):
  @parameterized.parameters(
    (target.X86_64, 16, 16), (target.AVX2, 32, 16), (target.AVX512, 64, 32), (target.NEON, 16, 32)
  )
  def test_registers(self, machine, size, count):
    self.assertEqual((machine.vector_bytes, machine.vector_registers), (size, count))

  @parameterized.parameters(
    ("avx512vnni", ["avx512vnni"], ["avx512f", "avx512bf16"]),
    ("avx512bw", ["avx512bw", "avx512bf16"], ["avx512f", "avx512vnni"]),
    ("avx512f", ["avx512f", "avx512vl", "avx512bf16"], ["avx2", "fma"]),
    ("fma", ["fma", "avx512f"], ["avx2", "f16c"]),
    ("avx2", ["avx2", "avx512f"], ["avx", "fma"]),
    ("sse4.1", ["sse4.2", "avx", "f16c", "fma", "avx512f"], ["ssse3"]),
  )
  def test_a_mask_takes_what_needs_it(self, mask, gone, kept):
    masked = target.AVX512.without(mask)
    self.assertEqual([f for f in gone + kept if masked.has(f)], kept)

  def test_environment_masks_the_host(self):
    if not target.host().is_x86:
      self.skipTest("names x86 features")
    self.assertEqual(_host_with("-avx2, -fma"), _host_with("").without("avx2", "fma"))
    self.assertEqual(_host_with("-avx2").vector_bytes, 16)

  @parameterized.parameters("+avx512f", "avx2", "-avx513", "-sse2")
  def test_bad_mask(self, masks):
    with self.assertRaisesRegex(ValueError, "SMALTI_CPU_FEATURES"):
      _host_with(masks)


if __name__ == "__main__":
  absltest.main()
