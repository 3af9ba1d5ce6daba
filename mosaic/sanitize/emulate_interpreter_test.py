"""Tests what becomes of a read that may be out of bounds, under each of the interpreters' modes."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir import ops
from smalti.mosaic.ir.checks import Checks
from smalti.mosaic.ir_test_util import KernelBuilder
from smalti.mosaic.passes import bound_accesses
from smalti.mosaic.sanitize import emulate_interpreter
from smalti.mosaic.sanitize.sanitize_test_util import instrumented


def _may_fail(b, mode):
  passes = emulate_interpreter.run, bound_accesses.run
  instrumented(b, *passes, checks=Checks(out_of_bounds_reads=mode))
  return bool(b.find("check"))


class EmulateInterpreterTest(parameterized.TestCase):
  @parameterized.parameters(("raise", True), ("fill", False), (None, False))
  def test_load(self, mode, fails):
    b = KernelBuilder()
    b.load(b.slice_dim(b.operand("x", 32), 0, b.unknown(), 8))
    self.assertEqual(_may_fail(b, mode), fails)

  @parameterized.parameters(("raise", True), ("fill", False), (None, True))
  def test_load_that_stands_for_a_copy(self, mode, fails):
    b = KernelBuilder()
    x = b.load(b.slice_dim(b.operand("x", 32), 0, b.unknown(), 8))
    x.op.out_of_range = ops.OutOfRange.FAIL
    self.assertEqual(_may_fail(b, mode), fails)


if __name__ == "__main__":
  absltest.main()
