"""A quick run of the differential fuzzer, and proof that it can tell a wrong compiler."""

import itertools
from unittest import mock

from absl.testing import absltest, parameterized

from smalti.mosaic.analysis import blocks, initialization
from smalti.pallas.frontend import lowering
from smalti.pallas.frontend.refs import clipped
from smalti.tests.cpu import kernel_fuzzer

_KERNELS = 21  # For each target.


class KernelFuzzerTest(parameterized.TestCase):
  @parameterized.parameters(enumerate(kernel_fuzzer.TARGETS))
  def test_random_kernels_match_their_reference(self, first, machine):
    for i, semantics in zip(range(_KERNELS), itertools.cycle(kernel_fuzzer.SEMANTICS)):
      if report := kernel_fuzzer.report(first + i * len(kernel_fuzzer.TARGETS), machine, semantics):
        self.fail(report)

  def test_reports_a_wrong_rule(self):
    with mock.patch.dict(lowering.RULES[lowering.COMMON], add=lambda ctx, x, y: ctx.b.sub(x, y)):
      reports = (kernel_fuzzer.report(seed, shrink=False) or "" for seed in range(10))
      report = next(report for report in reports if "Wrong result" in report)
    self.assertIn("def kernel(", report)

  @parameterized.parameters(
    ("tpu", initialization, "overwritten_blocks", lambda grid, *_: set(blocks.of(grid))),
    ("interpret", clipped, "from_end", lambda b, index, size: index),
  )
  def test_reports_wrong_memory(self, semantics, module, name, wrong):
    with mock.patch.object(module, name, wrong):
      reports = (kernel_fuzzer.report(seed, "host", semantics, shrink=False) for seed in range(20))
      self.assertIn("Wrong result", next(filter(None, reports)))


if __name__ == "__main__":
  absltest.main()
