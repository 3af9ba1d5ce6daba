from absl.testing import absltest

from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir_test_util import KernelBuilder


def _logarithm(*traced):
  b = KernelBuilder()
  b.kernel.traced_values = traced
  x, counts, out = b.operand("x", 32), b.operand("n", 8, dtype=dtypes.I32), b.operand("out", 32)
  out.op.role = "output"
  with b.grid([b.index(4)]) as (i,):
    b.store(counts, b.add(b.load(counts), 1))
    b.store(b.block(out, (8,), i, output=True), b.apply("log", b.load(b.block(x, (8,), i))))
  b.run_through("trace_invalid")
  return b


class TraceInvalidTest(absltest.TestCase):
  def test_nothing_is_added_unless_asked_for(self):
    b = _logarithm()
    self.assertEmpty(b.find("note_origin") + b.find("alloc"))

  def test_each_float_operation_may_be_an_origin(self):
    b = _logarithm("nan")
    first, second = (op.message for op in b.find("note_origin"))
    self.assertIn("a read of `x`", first)
    self.assertIn("`log`", second)
    self.assertLen(b.find("report_origin"), 1)

  def test_only_floats_that_are_written_have_a_shadow_in_memory(self):
    shadows = [(op.name, op.result.dtype) for op in _logarithm("inf").find("alloc")]
    self.assertEqual(shadows, [("out", dtypes.I64)])


if __name__ == "__main__":
  absltest.main()
