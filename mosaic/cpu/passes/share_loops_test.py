"""Tests which nests are cut into pieces for other threads."""

from absl.testing import absltest

from smalti.mosaic.ir_test_util import KernelBuilder


def _pieces(shape, function):
  b = KernelBuilder()
  result = function(b, b.apply("exp", b.load(b.operand("x", *shape))))
  b.store(b.operand("o", *result.shape), result)
  b.run_through("share_loops")
  return max(nest.pieces for nest in b.find("nest"))


class ShareLoopsTest(absltest.TestCase):
  def test_a_long_nest_is_cut_and_a_short_one_is_not(self):
    self.assertGreater(_pieces((1024, 1024), lambda b, x: x), 1)
    self.assertEqual(_pieces((64, 64), lambda b, x: x), 0)

  def test_pieces_never_share_a_total(self):
    self.assertGreater(_pieces((1024, 1024), lambda b, x: b.reduce("max", x, [1])), 1)
    self.assertEqual(_pieces((1024, 1024), lambda b, x: b.reduce("max", x, [0, 1])), 0)


if __name__ == "__main__":
  absltest.main()
