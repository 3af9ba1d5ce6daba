"""Tests which repeats become loops. `tests/cpu/unrolled_test.py` runs the results."""

from absl.testing import absltest

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir_test_util import KernelBuilder


class RollLoopsTest(absltest.TestCase):
  def setUp(self):
    self.b = b = KernelBuilder()
    self.x, self.o = b.operand("x", 1000, 8), b.operand("o", 1000, 8)

  def move(self, to, source):
    self.b.store(self.b.at(self.o, to), self.b.load(self.b.at(self.x, source)))

  def trips(self):
    self.b.run_through("roll_loops")
    return [op.stop.known for op in self.b.find("for")]

  def test_a_small_kernel_is_left(self):
    for i in range(50):
      self.move(i, i)
    self.assertEmpty(self.trips())

  def test_lines_need_no_table_and_keep_their_bounds(self):
    for i in range(500):
      self.move(2 * i, 999 - i)
    self.assertEqual(self.trips(), [500])
    self.assertEmpty(self.b.find("table"))
    self.assertEqual([op.starts[0].bounds for op in self.b.find("view")], [(0, 998), (500, 999)])

  def test_a_cycle_stays_in_the_body(self):
    for i in range(600):
      self.move(i, i % 3)
    self.assertEqual((self.trips(), self.b.find("table")), ([200], []))

  def test_other_constants_go_in_a_table(self):
    for i in range(500):
      self.move(i, i * i % 997)
    self.assertEqual(self.trips(), [500])
    self.assertLen(self.b.find("table"), 1)

  def test_nested_loops(self):
    for i in range(20):
      self.b.fill(self.b.at(self.o, i))
      for j in range(30):
        self.move(30 * i + j, j)
    self.assertEqual(self.trips(), [20, 30])

  def test_a_list_between_two_loops_becomes_a_buffer(self):
    b = self.b
    rows = [b.apply("exp", b.add(b.load(b.at(self.x, i)), 1.0)) for i in range(300)]
    for i, row in enumerate(rows):
      b.store(b.at(self.o, i), row)
    self.assertEqual(self.trips(), [300, 300])
    self.assertEqual([op.result.shape for op in b.find("alloc")], [(300, 8)])

  def test_a_carry_may_start_as_a_constant_inside_a_branch(self):
    b, previous = self.b, None
    wanted = b.unknown(dtypes.BOOL)
    for i in range(300):
      current = b.load(b.at(self.x, i, 0))
      with b.when(wanted):
        b.store(b.at(self.o, i, 0), previous or b.const(7, dtypes.F32))
      previous = current
    self.assertEqual(self.trips(), [299])  # The last load is dead.
    self.assertEqual([x.op.value for x in b.find("for")[0].inits], [7])

  def test_each_scope_keeps_its_own_semaphore(self):
    b = self.b
    for _ in range(600):
      b.op(ops.SemaphoreSignal(b.alloc((), dtypes.I64, "s", ir.Space.SEMAPHORE), b.index(1)))
    self.assertEmpty(self.trips())

  def test_steps_that_wait_for_all_of_their_copies_stay_independent(self):
    b = self.b
    cells = b.alloc((400,), dtypes.I64, "done", ir.Space.SEMAPHORE)
    with b.grid([2]):
      for i in range(400):
        b.op(ops.SemaphoreSignal(b.at(cells, i), b.index(1)))
      for i in reversed(range(400)):
        b.op(ops.SemaphoreWait(b.at(cells, i), b.index(1), b.index(1)))
    b.run_through("schedule_grid")
    self.assertEqual((len(b.find("for")), b.find("grid")[0].independent), (2, (True,)))


if __name__ == "__main__":
  absltest.main()
