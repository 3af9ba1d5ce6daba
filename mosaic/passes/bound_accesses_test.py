"""Tests that an access is checked or guarded unless it is provably in range."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir import errors, ops
from smalti.mosaic.ir_test_util import KernelBuilder

# Where a window of 8 starts in a ref of 32, given a counter below 4; whether it is surely inside.
_STARTS = {
  "counted": (lambda b, i: b.mul(i, 8), True),
  "counted_down": (lambda b, i: b.sub(24, b.mul(i, 8)), True),
  "clamped": (lambda b, i: b.clamp(b.unknown(), 0, 24), True),
  "masked": (lambda b, i: b.apply("and", b.unknown(), 15), True),
  "one_too_far": (lambda b, i: b.add(b.mul(i, 8), 1), False),
  "one_too_early": (lambda b, i: b.sub(i, 1), False),
  "remainder_may_be_negative": (lambda b, i: b.apply("rem", b.unknown(), 8), False),
}


class BoundAccessesTest(parameterized.TestCase):
  @parameterized.named_parameters((name, *case) for name, case in _STARTS.items())
  def test_window(self, start, inside):
    b = KernelBuilder()
    x, o = b.operand("x", 32), b.operand("o", 32)
    with b.loop(4) as i:
      source, target = (b.slice_dim(ref, 0, start(b, i), 8) for ref in (x, o))
      b.store(target, b.load(source))
    b.run_through("bound_accesses")
    self.assertLen(b.find("choose"), int(not inside))
    self.assertLen(b.find("check"), int(not inside))

  def test_an_update_in_place_needs_no_guard(self):
    b = KernelBuilder()
    window = b.slice_dim(b.operand("o", 32), 0, b.unknown(), 8)
    old, b.loc = b.load(window), errors.Location("model.py", 13)
    b.store(window, b.add(old, 1.0))
    b.run_through("bound_accesses")
    self.assertEmpty(b.find("choose"))
    self.assertStartsWith(b.find("check")[0].message, "out of bounds write to `o`")
    self.assertEqual(b.find("check")[0].loc.line, 13)

  def test_the_check_of_a_store_does_not_move_past_an_effect(self):
    b = KernelBuilder()
    window = b.slice_dim(b.operand("o", 32), 0, b.unknown(), 8)
    old = b.load(window)
    b.op(ops.Print("reached", ()))
    b.store(window, old)
    b.run_through("bound_accesses")
    self.assertLen(b.find("choose"), 1)

  def test_a_read_that_must_be_in_range_is_checked(self):
    b = KernelBuilder()
    x = b.load(b.slice_dim(b.operand("x", 32), 0, b.unknown(), 8))
    x.op.out_of_range = ops.OutOfRange.FAIL
    b.store(b.operand("o", 8), x)
    b.run_through("bound_accesses")
    self.assertEmpty(b.find("choose"))
    self.assertStartsWith(b.find("check")[0].message, "out of bounds copy from `x`")


if __name__ == "__main__":
  absltest.main()
