"""Tests of the chip table, against what JAX knows of each chip."""

from absl.testing import absltest, parameterized
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas import chips


class ChipsTest(parameterized.TestCase):
  @parameterized.parameters(
    ("tpu-v5e", "tpu-v5e"),
    ("TPU-v5e", "tpu-v5e"),
    ("v5e", "tpu-v5e"),
    (" tpu_v6e ", "tpu-v6e"),
    ("TPU v4", "tpu-v4"),
    ("tpu7x", "tpu-7x"),
    ("v7x", "tpu-7x"),
    ("tpu8i", "tpu-8i"),
    ("H100", "h100"),
    ("nvidia-b200", "b200"),
  )
  def test_spelling(self, spelling, name):
    self.assertEqual(chips.lookup(spelling).name, name)

  @parameterized.parameters((None,), ("host",), ("HOST",))
  def test_host(self, name):
    self.assertIsNone(chips.lookup(name))

  @parameterized.parameters("tpu-v9", "tpu", "", "v5", "v100")
  def test_unknown_chip_lists_the_choices(self, name):
    with self.assertRaisesRegex(ValueError, f"Unknown chip {name!r}.*tpu-v4, tpu-v5e.*b200.*host"):
      chips.lookup(name)

  def test_suggests_a_near_name(self):
    with self.assertRaisesRegex(ValueError, "Did you mean 'h100'"):
      chips.lookup("h10")

  def test_wrong_type(self):
    with self.assertRaisesRegex(TypeError, "string, not True"):
      chips.lookup(True)

  @parameterized.parameters(*((version,) for version in pltpu.ChipVersion))
  def test_tpu_agrees_with_jax(self, version):
    chip = chips.CHIPS[f"tpu-{version}"]
    with smalti.enabled(chip.name):
      info = pltpu.get_tpu_info()
    self.assertEqual(info.chip_version, version)
    self.assertEqual((info.generation, info.num_sublanes), (chip.generation, chip.sublanes))
    self.assertEqual(chip.cores, 2 if version.supports_megacore else 1)
    self.assertEqual(chip.cores * chip.devices_per_chip, version.num_physical_tensor_cores_per_chip)
    self.assertEqual(info.vmem_capacity_bytes, chip.vmem_bytes)
    self.assertEqual(info.smem_capacity_bytes, chip.smem_bytes)
    self.assertEqual(info.hbm_capacity_bytes * chip.cores, chip.hbm_bytes)


if __name__ == "__main__":
  absltest.main()
