"""Tests which exponentials are known to have no positive operand."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir_test_util import KernelBuilder

_SHAPE = 32, 32


def _by_rows(b, x, kind="max"):
  return b.broadcast(b.reduce(kind, x, [1]), _SHAPE, [0])


def _is_bounded(bound, scale=None, contracts=False):
  b = KernelBuilder()
  b.kernel.contracts = contracts
  x, b.y = (b.load(b.operand(name, *_SHAPE)) for name in "xy")
  x = b.mul(x, scale) if scale else x
  b.store(b.operand("o", *_SHAPE), b.apply("exp", b.sub(x, bound(b, x))))
  b.run_through("bound_exponents")
  return not b.find("exp")


class BoundExponentsTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("its_rows_maximum", _by_rows, True),
    ("its_columns_maximum", lambda b, x: b.broadcast(b.reduce("max", x, [0]), _SHAPE, [1]), True),
    ("a_running_maximum", lambda b, x: b.apply("max", b.y, _by_rows(b, x)), True),
    ("a_capped_maximum", lambda b, x: b.apply("min", b.y, _by_rows(b, x)), False),
    ("its_rows_minimum", lambda b, x: _by_rows(b, x, "min"), False),
    ("another_arrays_maximum", lambda b, x: _by_rows(b, b.y), False),
    ("another_rows_maximum", lambda b, x: b.transpose(_by_rows(b, x), (1, 0)), False),
    ("the_first_rows_maximum", lambda b, x: b.broadcast(b.at(_by_rows(b, x), 0, 0), _SHAPE), False),
  )
  def test_an_array_less(self, bound, bounded):
    self.assertEqual(_is_bounded(bound), bounded)

  def test_a_product_that_may_fuse_with_the_subtraction(self):
    self.assertTrue(_is_bounded(_by_rows, scale=3))
    self.assertFalse(_is_bounded(_by_rows, scale=3, contracts=True))


if __name__ == "__main__":
  absltest.main()
