"""tokamax picks an implementation by asking the device, and must pick the virtual chip's."""

import jax
from absl.testing import absltest, parameterized
from tokamax._src import gpu_utils
from tokamax._src.ops.attention import pallas_mosaic_tpu

import smalti


class DispatchTest(parameterized.TestCase):
  @parameterized.parameters(
    (None, False, False),
    ("tpu-v4", False, False),
    ("tpu-v5e", True, False),
    ("h100", False, True),
    ("b200", False, True),
  )
  def test_supported_implementations(self, chip, tpu_attention, mosaic_gpu):
    attention = pallas_mosaic_tpu.PallasMosaicTpuFlashAttention()
    with smalti.enabled(chip):
      self.assertEqual(attention.supported_on(jax.devices()[0]), tpu_attention)
      self.assertEqual(gpu_utils.has_mosaic_gpu_support(), mosaic_gpu)


if __name__ == "__main__":
  absltest.main()
