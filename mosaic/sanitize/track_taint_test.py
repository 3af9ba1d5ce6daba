"""Tests what gets a shadow, of what width, and where taint is an error."""

from absl.testing import absltest, parameterized

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir_test_util import KernelBuilder
from smalti.mosaic.sanitize import track_taint
from smalti.mosaic.sanitize.sanitize_test_util import instrumented


def shadow_types(b):
  """Of the one scratch buffer of the kernel, whose shadow has its name."""
  return [op.result.dtype for op in b.find("alloc") if op.name == "scratch"][1:]


def scratch(b, *shape):
  return b.alloc(shape, dtypes.I32, "scratch", ir.Space.VMEM)


class TrackTaintTest(parameterized.TestCase):
  def test_scratch_that_is_written_first_has_no_shadow(self):
    b = KernelBuilder()
    ref = scratch(b, 8)
    b.fill(ref)
    b.store(ref, b.add(b.load(ref), 1))
    self.assertEmpty(instrumented(b, track_taint.run))
    self.assertEmpty(shadow_types(b))

  @parameterized.parameters(("add", dtypes.U8), ("shl", dtypes.U64))
  def test_shadow_is_wide_only_where_bits_may_be_dropped(self, kind, dtype):
    b = KernelBuilder()
    ref = scratch(b, 8)
    b.store(ref, b.apply(kind, b.load(ref), 1))
    instrumented(b, track_taint.run)
    self.assertEqual(shadow_types(b), [dtype])

  @parameterized.parameters(True, False)
  def test_tainted_branch_is_an_error_only_if_it_acts(self, acts):
    b = KernelBuilder()
    x, ref = b.operand("x", 8), scratch(b)

    def then():
      if acts:
        b.fill(x)
      return [b.index(1)]

    b.if_(b.apply("gt", b.load(ref), 0), then, lambda: [b.index(0)])
    self.assertEqual("sink" in instrumented(b, track_taint.run), acts)


if __name__ == "__main__":
  absltest.main()
