"""Tests which nests have their rows joined."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir.dtypes import F32
from smalti.mosaic.ir_test_util import KernelBuilder


class JoinShortRowsTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("short_rows", 3, 3, False, (300,)),
    ("rows_that_fill_the_lanes", 16, 16, False, (100, 16)),
    ("rows_with_gaps", 3, 5, False, (100, 3)),
    ("rows_whose_index_counts", 3, 3, True, (100, 3)),
  )
  def test_shape(self, width, pitch, counts, want):
    b = KernelBuilder()
    x = b.load(b.slice_dim(b.operand("x", 100, pitch), 1, 0, width))
    term = b.convert(b.iota(x.shape, 0), F32) if counts else x
    b.store(b.operand("o", 100, width), b.add(x, term))
    b.run_through("join_short_rows")
    self.assertEqual([nest.shape for nest in b.find("nest")], [want])


if __name__ == "__main__":
  absltest.main()
