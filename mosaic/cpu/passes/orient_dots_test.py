"""Tests which dots are turned, and which become reductions."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir.dtypes import F32
from smalti.mosaic.ir_test_util import KernelBuilder


class OrientDotsTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("square", 128, 128, [(128, 128)]),
    ("narrow", 512, 2, [(2, 512)]),
    ("with_a_vector", 128, 1, []),
  )
  def test_shapes_of_the_dots_that_are_left(self, m, n, want):
    b = KernelBuilder()
    lhs = b.transpose(b.load(b.operand("a", 256, m)), (1, 0))
    b.store(b.operand("o", m, n), b.dot(lhs, b.load(b.operand("b", 256, n)), F32))
    b.run_through("orient_dots")
    self.assertEqual([op.result.shape for op in b.find("dot")], want)
    self.assertLen(b.find("reduce"), int(not want))


if __name__ == "__main__":
  absltest.main()
