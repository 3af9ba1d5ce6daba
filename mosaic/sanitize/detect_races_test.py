"""Tests what the race detector is told."""

from absl.testing import absltest, parameterized

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.checks import Checks
from smalti.mosaic.ir_test_util import KernelBuilder
from smalti.mosaic.sanitize import detect_races
from smalti.mosaic.sanitize.sanitize_test_util import ALL_CHECKS, instrumented, output


def start_copy(b, dst, src):
  done = b.alloc((), dtypes.I64, "done", ir.Space.SEMAPHORE)
  with b.inside(ir.Region()) as accesses:
    b.copy(dst, src, dst.shape)
  b.op(ops.Async(b.index(1), accesses, written=[done]))


def actions(b):
  return [op.message for op in b.find("probe") if op.function.endswith("access")]


class DetectRacesTest(parameterized.TestCase):
  def test_private_memory_is_left_alone(self):
    b = KernelBuilder()
    with b.fork(2):
      b.fill(b.scratch("own", 8))
    self.assertEmpty(instrumented(b, detect_races.run))

  def test_copy_from_memory_that_nothing_writes(self):
    b = KernelBuilder()
    start_copy(b, output(b, 8), b.operand("x", 8))
    self.assertEqual(instrumented(b, detect_races.run), ["issue", "access", "signal", "issued"])
    self.assertEqual(actions(b), ["a copy to `out`"])

  @parameterized.named_parameters(
    ("moves", True, ALL_CHECKS, True),
    ("stays", False, ALL_CHECKS, False),
    ("as_an_interpreter", True, Checks(races="raise"), False),
  )
  def test_fetch_of_a_block_that_a_copy_reads(self, moves, checks, fetched):
    b = KernelBuilder()
    x, out = b.operand("x", 32), output(b, 8)
    with b.grid([4]) as (i,):
      start_copy(b, out, b.block(x, (8,), i if moves else 0))
    instrumented(b, detect_races.run, checks=checks)
    self.assertEqual("the pipeline's fetch into `x`" in actions(b), fetched)


if __name__ == "__main__":
  absltest.main()
