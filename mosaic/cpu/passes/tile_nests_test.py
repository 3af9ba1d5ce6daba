"""Tests the register tiles of nests, and where a transpose is paid."""

from absl.testing import absltest

from smalti.mosaic.ir_test_util import KernelBuilder


def _tiles(function, turned):
  b = KernelBuilder()
  x = b.load(b.operand("x", 256, 256))
  b.store(b.operand("o", 256, 256), function(b, b.transpose(x, (1, 0)) if turned else x))
  b.run_through("tile_nests")
  return [tuple(sorted(nest.layout.tile_shape)) for nest in b.find("nest")]


class TileNestsTest(absltest.TestCase):
  def test_several_registers_of_a_row_at_once(self):
    self.assertEqual(_tiles(lambda b, x: b.add(x, x), turned=False), [(1, 32)])

  def test_a_square_to_transpose(self):
    self.assertEqual(_tiles(lambda b, x: b.add(x, x), turned=True), [(8, 8)])

  def test_a_long_expression_leaves_the_transpose_to_a_copy(self):
    self.assertEqual(_tiles(lambda b, x: b.apply("tanh", x), turned=True), [(8, 8), (1, 32)])


if __name__ == "__main__":
  absltest.main()
