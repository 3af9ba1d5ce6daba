"""Tests what a grid becomes, and that messages learn where they arose."""

from absl.testing import absltest

from smalti.mosaic.ir import ops
from smalti.mosaic.ir_test_util import KernelBuilder


def _lowered(steps, rows):
  """Each step along the first axis sums into a block of its own, along the second."""
  b = KernelBuilder()
  x, o = b.operand("x", 4 * rows, 256), b.operand("o", steps * rows, 256)
  with b.grid([steps, 4]) as (i, k):
    out = b.block(o, (rows, 256), i, 0, output=True)
    b.store(out, b.add(b.load(out), b.apply("exp", b.load(b.block(x, (rows, 256), k, 0)))))
    b.check(b.apply("ne", b.add(i, k), 3), "three", hint="Take {another}.")
  b.run_through("lower_grid")
  return b


class LowerGridTest(absltest.TestCase):
  def test_independent_axes_are_tasks_around_the_ordered_ones(self):
    b = _lowered(16, 256)
    (tasks,) = b.find("tasks")
    loops = [op.stop.known for op in tasks.walk() if isinstance(op, ops.For)]
    self.assertEqual((tasks.count.known, loops), (16, [4]))
    self.assertGreater(b.kernel.max_workers, 1)

  def test_a_small_grid_stays_on_one_thread(self):
    b = _lowered(2, 1)
    self.assertEqual((b.find("tasks"), b.kernel.max_workers), ([], 1))

  def test_a_message_gets_the_kernel_line_and_position(self):
    (check,) = _lowered(2, 1).find("check")
    want = "three, in kernel `example` at model.py:12, grid position ({}, {}). Take {{another}}."
    self.assertEqual((check.message, len(check.values)), (want, 2))


if __name__ == "__main__":
  absltest.main()
