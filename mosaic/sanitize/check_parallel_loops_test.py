"""Tests which accesses of a parallel loop are watched."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir_test_util import KernelBuilder
from smalti.mosaic.sanitize import check_parallel_loops
from smalti.mosaic.sanitize.sanitize_test_util import instrumented


class CheckParallelLoopsTest(parameterized.TestCase):
  @parameterized.parameters((True, ["loop", "loop_access"]), (False, []))
  def test_only_what_is_written_and_outlasts_a_step(self, declared, probes):
    b = KernelBuilder()
    x, o = b.operand("x", 8), b.operand("o", 8)
    with b.loop(4):
      own = b.scratch("own", 8)
      b.store(own, b.load(x))
      b.store(o, b.load(own))
    b.find("for")[0].declared_parallel = declared
    self.assertEqual(instrumented(b, check_parallel_loops.run), probes)


if __name__ == "__main__":
  absltest.main()
