"""The chip table against the devices that libtpu describes, which needs no TPU."""

import os

from absl.testing import absltest, parameterized
from jax.experimental import topologies

import smalti
from smalti.pallas import chips

os.environ["TPU_SKIP_MDS_QUERY"] = "1"


class ChipsTest(parameterized.TestCase):
  @parameterized.parameters(
    ("tpu-v4", "v4:2x2x1", "megacore"),
    ("tpu-v5e", "v5e:2x2"),
    ("tpu-v5p", "v5p:2x2x1"),
    ("tpu-v6e", "v6e:2x2"),
    ("tpu-7x", "tpu7x:2x2x1"),
  )
  def test_device(self, name, topology, config="default"):
    chip = chips.CHIPS[name]
    with smalti.enabled("h100"):  # A virtual chip disguises CPU devices only.
      device = topologies.get_topology_desc(topology, "tpu", chip_config_name=config).devices[0]
      self.assertEqual(
        (device.platform, device.device_kind, device.num_cores),
        (chip.platform, chip.device_kind, chip.cores),
      )


if __name__ == "__main__":
  absltest.main()
