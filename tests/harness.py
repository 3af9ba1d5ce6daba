"""Base classes of the kernel suites: one source runs on a virtual chip and on real hardware.

The hardware twin of a test target sets SMALTI_TEST_HARDWARE=1. Smalti then stays off, and the
kernels go through JAX's own compiler, which shows that what the test expects is what the chip does.
"""

import functools
import os
import unittest
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import jax
from absl.testing import parameterized

import smalti
from smalti.pallas import chips
from smalti.pallas.integration import environment

os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("SMALTI_VERIFY", "1")

ON_HARDWARE = environment.flag("SMALTI_TEST_HARDWARE")
_T = TypeVar("_T", bound=Callable[..., Any])


def virtual_only(test: _T) -> _T:
  """Skips a test or class in the hardware twin: it is about Smalti, not about the kernel.

  Put it below a `parameterized` decorator.
  """
  return unittest.skipIf(ON_HARDWARE, "runs on the virtual chip only")(test)


@functools.cache
def _default_platform() -> str:
  try:
    return jax.default_backend()
  except RuntimeError as error:
    return f"none ({error})"


class _ChipTestCase(parameterized.TestCase):
  chip: ClassVar[str]

  def setUp(self) -> None:
    super().setUp()
    if not ON_HARDWARE:
      self.enter_context(smalti.enabled(self.chip))
      return
    chip = chips.CHIPS[self.chip]
    if _default_platform() != chip.platform:
      self.fail(
        f"This test requires a real {chip.platform.upper()}, but JAX's default backend is"
        f" {_default_platform()}. Run it with --config={chip.platform} on a machine that has one."
      )
    # A newer TPU runs an older one's kernels; GPU generations have different instructions.
    if chip.platform == "gpu":
      device = jax.devices()[0]
      if int(device.compute_capability.split(".")[0]) != chip.generation:
        self.skipTest(f"written for {chip}, and this is {device.device_kind}")


class TpuTestCase(_ChipTestCase):
  """Runs each test under the virtual TPU named by `chip`, or on a real TPU."""

  chip = "tpu-v5e"


class GpuTestCase(_ChipTestCase):
  """Runs each test under the virtual GPU named by `chip`, or on a real GPU."""

  chip = "h100"
