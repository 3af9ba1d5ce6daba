"""Tests that a copy in flight becomes the copy, and then its signals."""

from absl.testing import absltest

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.dtypes import I64
from smalti.mosaic.ir_test_util import KernelBuilder


class IssueCopiesTest(absltest.TestCase):
  def test_the_signals_follow_the_copy_and_a_queue_gets_none(self):
    b = KernelBuilder()
    read, written, queue = (b.alloc((), I64, "cell", ir.Space.SEMAPHORE) for _ in range(3))
    x, o = b.operand("x", 8), b.operand("o", 8)
    with b.inside(ir.Region()) as accesses:
      b.copy(o, x, [8])
    b.op(ops.Async(b.index(32), accesses, read, [written], queue))
    b.op(ops.Drain(queue, b.index(0)))
    b.run_through("issue_copies")
    copy, *signals = (op for op in b.kernel.body.ops if memory.has_effect(op))
    self.assertEqual((copy.dst, copy.asynchronous), (o, True))
    self.assertEqual([(op.cell, op.amount.known) for op in signals], [(read, 32), (written, 32)])


if __name__ == "__main__":
  absltest.main()
