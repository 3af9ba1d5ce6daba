"""What a TPU answers. On real hardware this checks the chip table."""

import jax
from absl.testing import absltest
from jax.experimental.pallas import tpu as pltpu

from smalti.pallas import chips
from smalti.tests import harness


class DeviceTest(harness.TpuTestCase):
  def test_answers(self):
    device, info = jax.devices("tpu")[0], pltpu.get_tpu_info()
    chip = chips.lookup(str(info.chip_version))
    self.assertEqual(
      (device.platform, device.device_kind, device.num_cores, info.vmem_capacity_bytes),
      ("tpu", chip.device_kind, chip.cores, chip.vmem_bytes),
    )


if __name__ == "__main__":
  absltest.main()
