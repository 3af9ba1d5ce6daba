"""Each module of JAX that asks a device what it is has been given an answer."""

import pathlib
import re

import jax
from absl.testing import absltest

from smalti.pallas.compat import devices, patches

ANSWERS = "|".join({place.key for place in patches.DEVICE_ANSWERS.places()})
QUESTION = re.compile(
  rf"\.({ANSWERS})\b|attr\(.*['\"]({ANSWERS})['\"]"
  r"|\b(default_backend|is_[tg]pu_device|get_device_kind|get_[tg]pu_info)\("
)


def modules_that_ask():
  root = pathlib.Path(jax.__file__).parent
  for path in root.rglob("*.py"):
    if QUESTION.search(path.read_text(encoding="utf-8")):
      yield ".".join(("jax", *path.relative_to(root).with_suffix("").parts))


class ListsTest(absltest.TestCase):
  def test_each_module_that_asks_is_on_one_list(self):
    asking = list(modules_that_ask())
    self.assertContainsSubset(["jax._src.mesh", "jax._src.pallas.mosaic.core"], asking)
    lists = devices.SEE_THE_CHIP, devices.SEE_THE_CPU
    self.assertEmpty(
      [name for name in asking if sum(devices.is_within(name, each) for each in lists) != 1],
      "Decide whether these serve kernels, and add each to a list in devices.py.",
    )

  def test_who_sees_the_chip(self):
    for name in "__main__", "tokamax._src.ops", "jaxtyping", "jax._src.pallas.core":
      self.assertTrue(devices.sees_chip(name), name)
    for name in "jax._src.mesh", "jax._src.pallas_of_the_future", "jaxlib.xla_client", "jax":
      self.assertFalse(devices.sees_chip(name), name)


if __name__ == "__main__":
  absltest.main()
