"""Tests which memory is filled, and that a fill leaves the schedule as it is."""

import math

from absl.testing import absltest, parameterized

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import builder, ops
from smalti.mosaic.ir_test_util import KernelBuilder


def _poisoned(b):
  b.kernel.fill = ir.Fill.POISON
  b.run_through("fill_memory")
  scalars = ((op, builder.splat_source(op.value)) for op in b.find("store"))
  constants = [(op, x.op.value) for op, x in scalars if x and x.made_by(ops.Constant)]
  return [memory.buffer(op.ref).name for op, value in constants if math.isnan(value)]


def _output_block(b, out, i, contents):
  block = b.block(out, (8,), i, output=True)
  block.op.contents, block.op.fill = contents, math.nan
  return block


class FillMemoryTest(parameterized.TestCase):
  def test_only_scratch_that_may_be_read_unwritten(self):
    b = KernelBuilder()
    out = b.operand("o", 8)
    written, unread, read = (b.scratch(name, 8) for name in ("written", "unread", "read"))
    b.fill(written)
    b.fill(b.at(unread, 0))
    b.store(out, b.add(b.load(written), b.load(read)))
    self.assertEqual(_poisoned(b), ["read"])

  @parameterized.parameters(
    (ops.Contents.FETCHED, False, [], True),
    (ops.Contents.UNDEFINED, True, [], True),
    (ops.Contents.UNDEFINED, False, ["o"], True),
    (ops.Contents.PREVIOUS, True, [], True),
    (ops.Contents.PREVIOUS, False, [""], False),
  )
  def test_output_block(self, contents, is_whole, poisoned, is_independent):
    b = KernelBuilder()
    out = b.operand("o", 32)
    with b.grid([4]) as (i,):
      block = _output_block(b, out, i, contents)
      b.fill(block if is_whole else b.at(block, 0))
    self.assertEqual(_poisoned(b), poisoned)
    self.assertEqual(b.find("grid")[0].independent, (is_independent,))

  def test_a_discarded_buffer_is_filled_again(self):
    b = KernelBuilder()
    out, t = b.operand("o", 8), b.scratch("t", 8)
    with b.loop(4):
      b.op(ops.Discard(t))
      b.store(out, b.load(t))
    self.assertEqual(_poisoned(b), ["t"])
    self.assertLen([op for op in b.find("for")[0].body.ops if isinstance(op, ops.Store)], 2)
    self.assertEmpty(b.find("discard"))


if __name__ == "__main__":
  absltest.main()
