"""Tests which accesses of a loop are reported to the runtime."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir_test_util import KernelBuilder
from smalti.mosaic.sanitize import check_parallel_loops
from smalti.mosaic.sanitize.sanitize_test_util import instrumented


class CheckParallelLoopsTest(parameterized.TestCase):
  @parameterized.parameters((True, ["loop", "loop_access", "loop_access"]), (False, []))
  def test_only_what_is_written_and_outlasts_a_step(self, declared, expected):
    b = KernelBuilder()
    x, o = b.operand("x", 4, 8), b.operand("o", 4, 8)
    with b.loop(4) as i:
      own = b.scratch("own", 8)
      b.store(own, b.load(b.at(x, i)))
      b.store(b.at(o, i), b.add(b.load(own), b.load(b.at(o, 0))))
    b.find("for")[0].declared_parallel = declared
    self.assertEqual(instrumented(b, check_parallel_loops.run), expected)


if __name__ == "__main__":
  absltest.main()
