"""Tests what is folded, merged and dropped, and what must not be."""

from absl.testing import absltest

from smalti.mosaic.ir import verifier
from smalti.mosaic.ir.dtypes import BOOL, F32
from smalti.mosaic.ir_test_util import KernelBuilder
from smalti.mosaic.passes import simplify


class SimplifyTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    self.b = KernelBuilder()
    self.o = self.b.operand("o", 8)

  def counts(self, *names):
    simplify.run(self.b.kernel)
    verifier.verify(self.b.kernel)
    return [len(self.b.find(name)) for name in names]

  def test_merges_equal_arithmetic_but_not_loads_across_a_store(self):
    b, o = self.b, self.o
    for _ in range(2):
      x = b.load(o)
      b.store(o, b.add(b.apply("exp", x), b.apply("exp", x)))
    self.assertEqual(self.counts("load", "exp"), [2, 2])

  def test_does_not_merge_across_branches(self):
    b, x = self.b, self.b.load(self.o)
    b.store(self.o, *b.if_(b.unknown(BOOL), *[lambda: [b.apply("exp", x)]] * 2))
    self.assertEqual(self.counts("exp"), [2])

  def test_keeps_the_signs_of_zero_apart(self):
    b, x = self.b, self.b.load(self.o)
    b.store(self.o, b.mul(b.add(x, b.const(0.0, F32)), b.add(x, b.const(-0.0, F32))))
    self.assertEqual(self.counts("constant", "add"), [2, 2])

  def test_drops_what_is_unused_but_not_a_check_or_a_loop_that_may_not_end(self):
    b = self.b
    b.for_(0, 4, [b.load(self.o)], lambda i, x: [b.apply("exp", x)])
    b.check(b.unknown(BOOL), "fails")
    b.while_([b.unknown(BOOL)], lambda again: [again], lambda again: [again])
    self.assertEqual(self.counts("for", "exp", "check", "while"), [0, 0, 1, 1])

  def test_drops_a_check_only_where_its_condition_is_sure_to_have_been_checked(self):
    b = self.b
    condition = b.unknown(BOOL)
    with b.when(b.unknown(BOOL)):
      b.check(condition, "in a branch")
    b.check(condition, "after it")
    b.check(condition, "again")
    with b.loop(4):
      b.check(condition, "in a loop")
    self.assertEqual(self.counts("check"), [2])
    self.assertEqual([op.message for op in b.find("check")], ["in a branch", "after it"])

  def test_decides_branches_from_the_range_of_a_counter(self):
    b = self.b
    with b.loop(4) as i:
      for limit in 0, 2, 4:
        with b.when(b.apply("lt", i, limit)):
          b.fill(self.o)
    self.assertEqual(self.counts("if", "store"), [1, 2])


if __name__ == "__main__":
  absltest.main()
