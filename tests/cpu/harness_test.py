"""A hardware twin must fail without its hardware, never pass on the virtual chip."""

import unittest
from unittest import mock

from absl.testing import absltest, parameterized

from smalti.tests import harness


class HarnessTest(parameterized.TestCase):
  @parameterized.parameters((harness.TpuTestCase, "TPU"), (harness.GpuTestCase, "GPU"))
  def test_twin_without_hardware(self, base, device):
    with mock.patch.object(harness, "ON_HARDWARE", True):

      class Twin(base):
        def test_kernel(self):
          pass

        @harness.virtual_only
        def test_virtual(self):
          pass

      result = unittest.TestResult()
      unittest.defaultTestLoader.loadTestsFromTestCase(Twin).run(result)
    self.assertLen(result.skipped, 1)
    ((_, message),) = result.failures
    self.assertIn(f"requires a real {device}, but JAX's default backend is cpu", message)


if __name__ == "__main__":
  absltest.main()
