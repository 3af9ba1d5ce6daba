"""Tests what is found to be the same along a dimension."""

from absl.testing import absltest, parameterized

from smalti.mosaic.analysis import memory
from smalti.mosaic.ir_test_util import KernelBuilder


def _column(b):
  return b.broadcast(b.load(b.operand("column", 8)), (8, 128), [0])


class NarrowUniformTest(parameterized.TestCase):
  def test_a_function_of_a_repeated_column_is_computed_once_for_each_row(self):
    b = KernelBuilder()
    b.store(b.operand("o", 8, 128), b.apply("exp", _column(b)))
    b.run_through("narrow_uniform")
    self.assertEqual([op.result.shape for op in b.find("exp")], [(8, 1)])

  @parameterized.named_parameters(("whole_rows", 128, (1, 0)), ("half_rows", 64, (128, 1)))
  def test_scratch_that_gets_a_repeated_column_in(self, width, want):
    b = KernelBuilder()
    scratch = b.scratch("largest", 8, 128)
    b.fill(scratch)
    b.store(b.slice_dim(scratch, 1, 0, width), b.slice_dim(_column(b), 1, 0, width))
    b.store(b.operand("o", 8, 128), b.load(scratch))
    b.run_through("narrow_uniform")
    self.assertEqual(memory.strides(scratch), want)


if __name__ == "__main__":
  absltest.main()
