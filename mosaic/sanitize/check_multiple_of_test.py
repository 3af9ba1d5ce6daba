"""Tests which claims of `multiple_of` are checked."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir import ops
from smalti.mosaic.ir_test_util import KernelBuilder
from smalti.mosaic.sanitize import check_multiple_of
from smalti.mosaic.sanitize.sanitize_test_util import instrumented


class CheckMultipleOfTest(parameterized.TestCase):
  def test_check_names_the_ref_that_is_indexed(self):
    b = KernelBuilder()
    x = b.unknown()
    b.at(b.operand("rows", 64), b.add(b.value(ops.Annotate(x, multiple_of=(8,)), x.type), 1))
    instrumented(b, check_multiple_of.run)
    (check,) = b.find("check")
    self.assertIn("an index of `rows`, is not a multiple of 8", check.message)

  def test_claim_about_an_array_is_not_checked(self):
    b = KernelBuilder()
    x = b.iota((16,), 0)
    b.value(ops.Annotate(x, multiple_of=(8,)), x.type)
    instrumented(b, check_multiple_of.run)
    self.assertEmpty(b.find("check"))


if __name__ == "__main__":
  absltest.main()
