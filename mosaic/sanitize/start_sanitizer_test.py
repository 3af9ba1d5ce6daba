"""Tests that buffers get their numbers, and that the runtime starts before all but the operands."""

from absl.testing import absltest

from smalti.mosaic.ir_test_util import KernelBuilder
from smalti.mosaic.sanitize import start_sanitizer
from smalti.mosaic.sanitize.sanitize_test_util import instrumented, output


class StartSanitizerTest(absltest.TestCase):
  def test_numbers_and_arguments(self):
    b = KernelBuilder()
    x, t, o = b.operand("x", 8), b.scratch("t", 8), output(b, 8)
    instrumented(b)
    start_sanitizer.set_origins(b.kernel, b"origins")
    self.assertEqual([ref.op.number for ref in (x, t, o)], [0, 1, 2])
    (start,) = b.find("probe")
    self.assertEqual((start.arguments[0].op.data, start.arguments[-1]), (b"origins", o))
    order = [b.kernel.body.ops.index(op) for op in (x.op, o.op, start, t.op)]
    self.assertEqual(order, sorted(order))


if __name__ == "__main__":
  absltest.main()
