"""Tests which nests and loops of products are cut into pieces for other threads."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir_test_util import KernelBuilder


def _pieces(shape, function):
  b = KernelBuilder()
  result = function(b, b.apply("exp", b.load(b.operand("x", *shape))))
  b.store(b.operand("o", *result.shape), result)
  b.run_through("share_loops")
  return max(nest.pieces for nest in b.find("nest"))


def _loop_of_dots(step):
  """Eight dots whose results go to `o`, which is 1,024 square."""
  b = KernelBuilder()
  b.x, b.w, b.o = b.operand("x", 128, 128), b.operand("w", 128, 1024), b.operand("o", 1024, 1024)
  with b.loop(8) as i:
    step(b, i)
  b.run_through("share_loops")
  return b.find("shared_products")


def _multiply(b, row, column, rhs):
  product = b.dot(b.load(b.x), b.load(b.slice(rhs, [0, 0], (128, 128))), b.o.dtype)
  b.store(b.slice(b.o, [row, column], (128, 128)), product)


class SharedProductsTest(parameterized.TestCase):
  def test_the_pieces_of_a_wide_dot_are_shared_with_their_packing(self):
    b = KernelBuilder()
    x, w = (b.load(b.operand(name, 512, 512)) for name in "xw")
    b.store(b.operand("o", 512, 512), b.dot(x, w, x.dtype))
    b.run_through("share_loops")
    (shared,) = b.find("shared_products")
    self.assertEqual([nest.pieces for nest in b.find("nest")], [0])
    self.assertContainsSubset(b.find("nest"), shared.body.ops)

  @parameterized.named_parameters(
    ("apart", lambda b, i: _multiply(b, b.mul(i, 128), 0, b.w), True),
    ("overlapping", lambda b, i: _multiply(b, b.mul(i, 127), 0, b.w), False),
    ("in_one_place", lambda b, i: _multiply(b, 0, 0, b.w), False),
    ("at_places_unknown", lambda b, i: _multiply(b, b.mul(i, i), 0, b.w), False),
    ("of_earlier_results", lambda b, i: _multiply(b, b.mul(i, 128), 0, b.o), False),
  )
  def test_a_loop_of_products(self, step, shared):
    self.assertLen(_loop_of_dots(step), shared)


class ShareLoopsTest(absltest.TestCase):
  def test_a_long_nest_is_cut_and_a_short_one_is_not(self):
    self.assertGreater(_pieces((1024, 1024), lambda b, x: x), 1)
    self.assertEqual(_pieces((64, 64), lambda b, x: x), 0)

  def test_pieces_never_share_a_total(self):
    self.assertGreater(_pieces((1024, 1024), lambda b, x: b.reduce("max", x, [1])), 1)
    self.assertEqual(_pieces((1024, 1024), lambda b, x: b.reduce("max", x, [0, 1])), 0)


if __name__ == "__main__":
  absltest.main()
