"""A quick run of the differential fuzzer, and proof that it can tell a wrong compiler."""

from unittest import mock

from absl.testing import absltest, parameterized

from smalti.pallas.frontend import lowering
from smalti.tests.cpu import kernel_fuzzer

_KERNELS = 27  # For each target.


class KernelFuzzerTest(parameterized.TestCase):
  @parameterized.parameters(enumerate(kernel_fuzzer.TARGETS))
  def test_random_kernels_match_numpy(self, first, machine):
    for seed in range(_KERNELS):
      if report := kernel_fuzzer.report(first + seed * len(kernel_fuzzer.TARGETS), machine):
        self.fail(report)

  def test_reports_a_wrong_rule(self):
    with mock.patch.dict(lowering.RULES[lowering.COMMON], add=lambda ctx, x, y: ctx.b.sub(x, y)):
      reports = (kernel_fuzzer.report(seed, shrink=False) or "" for seed in range(10))
      report = next(report for report in reports if "Wrong result" in report)
    self.assertIn("def kernel(", report)


if __name__ == "__main__":
  absltest.main()
