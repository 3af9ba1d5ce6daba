"""Tests how a dot is cut into matmuls, and where they write."""

from absl.testing import absltest

from smalti.mosaic.analysis import memory
from smalti.mosaic.ir.dtypes import F32
from smalti.mosaic.ir_test_util import KernelBuilder


def _product(b, m, k, n):
  return b.dot(b.load(b.operand("a", m, k)), b.load(b.operand("b", k, n)), F32)


class LowerDotsTest(absltest.TestCase):
  def test_a_stored_dot_is_computed_in_place(self):
    b = KernelBuilder()
    out = b.operand("o", 64, 64)
    b.store(out, _product(b, 64, 64, 64))
    b.run_through("lower_dots")
    (matmul,) = b.find("matmul")
    self.assertEqual((matmul.out, matmul.accumulate.known), (out, False))

  def test_any_other_gets_a_buffer(self):
    b = KernelBuilder()
    b.store(b.operand("o", 64, 64), b.apply("exp", _product(b, 64, 64, 64)))
    b.run_through("lower_dots")
    (matmul,) = b.find("matmul")
    self.assertTrue(memory.is_temporary(matmul.out))

  def test_the_pieces_of_a_large_dot_fit_in_the_cache(self):
    b = KernelBuilder()
    b.store(b.operand("o", 64, 1000), _product(b, 64, 1100, 1000))
    b.run_through("lower_dots")
    matmuls = b.find("matmul")
    self.assertEqual({op.lhs.shape[1] for op in matmuls}, {512, 1100 % 512})
    self.assertLessEqual(max(op.rhs.size * 4 for op in matmuls), 128 << 10)


if __name__ == "__main__":
  absltest.main()
