"""Tests that no one sum of floats has many terms."""

from absl.testing import absltest

from smalti.mosaic.ir.dtypes import F32, I32
from smalti.mosaic.ir_test_util import KernelBuilder


def _terms(shape, dtype, kind="add"):
  """Of each reduction that is left."""
  b = KernelBuilder()
  x = b.load(b.operand("x", *shape, dtype=dtype))
  b.store(b.operand("o", dtype=dtype), b.reduce(kind, x, range(len(shape))))
  b.run_through("stage_sums")
  return [op.source.size // op.result.size for op in b.find("reduce")]


class StageSumsTest(absltest.TestCase):
  def test_a_long_sum_and_its_remainder(self):
    self.assertEqual(_terms([100_003], F32), [512, 195, 163])

  def test_one_dimension_at_a_time(self):
    self.assertEqual(_terms([300, 200], F32), [300, 200])

  def test_the_columns_of_a_large_operand_go_a_few_rows_at_a_time(self):
    for rows, want in (300, [8, 37, 4]), (30, [30]):
      b = KernelBuilder()
      b.store(b.operand("o", 512), b.reduce("max", b.load(b.operand("x", rows, 512)), [0]))
      b.run_through("stage_sums")
      self.assertEqual([op.source.size // op.result.size for op in b.find("reduce")], want)

  def test_exact_reductions_stay_whole(self):
    self.assertEqual((_terms([100_003], I32), _terms([100_003], F32, "max")), ([100_003],) * 2)


if __name__ == "__main__":
  absltest.main()
