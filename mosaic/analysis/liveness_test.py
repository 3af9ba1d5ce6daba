"""Tests when memory is first and last used."""

from absl.testing import absltest

from smalti.mosaic.analysis import liveness
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.dtypes import BOOL
from smalti.mosaic.ir_test_util import KernelBuilder


class LivenessTest(absltest.TestCase):
  def test_a_use_through_a_view_in_a_loop_is_the_loops(self):
    b = KernelBuilder()
    buffer, unused = b.scratch("buffer", 4, 8), b.scratch("unused", 8)
    row = b.at(buffer, 1)
    b.fill(row)
    with b.loop(3):
      b.fill(row)
    b.fill(b.operand("o", 8))
    lifetimes, (loop,) = liveness.of(b.kernel.body), b.find("for")
    self.assertIs(lifetimes.first_use[buffer.op], b.find("store")[0])
    self.assertIs(lifetimes.last_use[buffer.op], loop)
    self.assertIn(buffer.op, lifetimes.dying_at[loop])
    self.assertEqual(lifetimes.dying_at[unused.op], [unused.op])

  def test_a_choice_keeps_both_sides_alive(self):
    b = KernelBuilder()
    one, other = b.scratch("one", 8), b.scratch("other", 8)
    b.fill(b.value(ops.Choose(b.unknown(BOOL), one, other), one.type))
    last_use, (store,) = liveness.of(b.kernel.body).last_use, b.find("store")
    self.assertEqual([last_use[one.op], last_use[other.op]], [store, store])


if __name__ == "__main__":
  absltest.main()
