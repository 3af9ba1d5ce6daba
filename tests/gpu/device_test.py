"""What a GPU answers. On real hardware this checks the chip table."""

import jax
from absl.testing import absltest

from smalti.tests import harness


class HopperTest(harness.GpuTestCase):
  def test_answers(self):
    device = jax.devices("gpu")[0]
    self.assertStartsWith(device.device_kind, "NVIDIA H")
    self.assertEqual((device.platform, device.compute_capability), ("gpu", "9.0"))
    self.assertIn(device.core_count, (114, 132))  # PCIe and SXM.


class BlackwellTest(harness.GpuTestCase):
  chip = "b200"

  def test_answers(self):
    device = jax.devices("gpu")[0]
    self.assertRegex(device.device_kind, "NVIDIA G?B")
    self.assertStartsWith(device.compute_capability, "10.")


if __name__ == "__main__":
  absltest.main()
