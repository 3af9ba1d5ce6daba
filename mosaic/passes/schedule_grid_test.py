"""Tests which grid axes are found independent, and the reasons given for the others."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir import ops
from smalti.mosaic.ir.dtypes import BOOL
from smalti.mosaic.ir_test_util import KernelBuilder

_SAME_PART = "two of its steps may touch the same part of `o`"
_CARRIES = "`t` may carry data from one step to the next"


def _when_zero(b, *ids, then):
  with b.when(b.all([b.apply("eq", i, 0) for i in ids])):
    then()


def _fill_rows(b, t, count):
  with b.loop(count) as row:
    b.fill(b.at(t, row))


def _fill_halves(b, t, gap):
  b.fill(b.slice_dim(t, 1, 4 + gap, 4 - gap))
  b.fill(b.slice_dim(t, 1, 0, 4))


def _fill_in_both_branches(b, t):
  b.if_(b.unknown(BOOL), lambda: b.fill(t) or [], lambda: b.fill(t) or [])


# In a grid (i, j): the index of the output's block, and which axes are then independent.
_BLOCK_INDICES = {
  "own_block": (lambda b, i, j: (i, j), (True, True)),
  "transposed_and_reversed": (lambda b, i, j: (b.sub(3, j), i), (True, True)),
  "flattened": (lambda b, i, j: (b.add(b.mul(i, 4), j), 0), (True, True)),
  "revisited": (lambda b, i, j: (i, 0), (True, False)),
  "revisited_by_the_outer_axis": (lambda b, i, j: (0, j), (False, True)),
  "diagonals": (lambda b, i, j: (b.add(i, j), 0), (False, False)),
  "rows_overlap": (lambda b, i, j: (b.add(b.mul(i, 3), j), 0), (False, False)),
  "halved": (lambda b, i, j: (b.apply("div", i, 2), j), (False, True)),
  "looked_up": (lambda b, i, j: (i, b.unknown()), (True, False)),
}
# What a step does to the scratch `t` before it reads all of it.
_INITIALIZATIONS = {
  "always": (lambda b, t, i, j: b.fill(t), (True, True)),
  "at_each_row": (lambda b, t, i, j: _when_zero(b, j, then=lambda: b.fill(t)), (True, False)),
  "once": (lambda b, t, i, j: _when_zero(b, i, j, then=lambda: b.fill(t)), (False, False)),
  "on_the_wrong_axis": (
    lambda b, t, i, j: _when_zero(b, i, then=lambda: b.fill(t)),
    (False, False),
  ),
  "by_a_loop": (lambda b, t, i, j: _fill_rows(b, t, 8), (True, True)),
  "by_a_short_loop": (lambda b, t, i, j: _fill_rows(b, t, 7), (False, False)),
  "by_a_dynamic_loop": (lambda b, t, i, j: _fill_rows(b, t, b.unknown()), (False, False)),
  "in_halves": (lambda b, t, i, j: _fill_halves(b, t, 0), (True, True)),
  "with_a_gap": (lambda b, t, i, j: _fill_halves(b, t, 1), (False, False)),
  "reshaped": (lambda b, t, i, j: b.fill(b.regroup(t, (64,))), (True, True)),
  "in_both_branches": (lambda b, t, i, j: _fill_in_both_branches(b, t), (True, True)),
  "masked": (lambda b, t, i, j: b.fill(t, b.broadcast(b.unknown(BOOL), t.shape)), (False, False)),
  "from_itself": (lambda b, t, i, j: b.store(t, b.add(b.load(t), 1.0)), (False, False)),
}


class ScheduleGridTest(parameterized.TestCase):
  def assertSchedule(self, b, independent, reason):
    b.run_through("schedule_grid")
    (grid,) = b.find("grid")
    self.assertEqual(grid.independent, independent)
    self.assertEqual(grid.ordered_because, tuple(None if i else reason for i in independent))

  @parameterized.named_parameters((name, *case) for name, case in _BLOCK_INDICES.items())
  def test_output_blocks(self, index, independent):
    b = KernelBuilder()
    x, o = b.operand("x", 8, 8), b.operand("o", 128, 32)
    with b.grid([4, 4], declared=("parallel", "parallel")) as ids:
      loaded = b.load(b.block(x, (8, 8), 0, 0))
      b.store(b.block(o, (8, 8), *index(b, *ids), output=True), loaded)
    self.assertSchedule(b, independent, _SAME_PART)

  @parameterized.named_parameters((name, *case) for name, case in _INITIALIZATIONS.items())
  def test_scratch(self, initialize, independent):
    b = KernelBuilder()
    o, t = b.operand("o", 32, 32), b.scratch("t", 8, 8)
    with b.grid([4, 4]) as ids:
      initialize(b, t, *ids)
      b.store(b.block(o, (8, 8), *ids, output=True), b.load(t))
    self.assertSchedule(b, independent, _CARRIES)

  def test_scratch_filled_by_thousands_of_stores(self):
    b = KernelBuilder()
    o, t = b.operand("o", 4000), b.scratch("t", 2000)
    with b.grid([2]) as (i,):
      for element in range(2000):
        b.fill(b.at(t, element))
      b.store(b.block(o, t.shape, i, output=True), b.load(t))
    self.assertSchedule(b, (True,), _CARRIES)

  @parameterized.parameters((0, True), (1, False))
  def test_direct_accesses_count_reads_too(self, shift, independent):
    b = KernelBuilder()
    o = b.operand("o", 40)
    with b.grid([4]) as (i,):
      read = b.load(b.slice_dim(o, 0, b.add(b.mul(i, 8), shift), 8))
      b.store(b.slice_dim(o, 0, b.mul(i, 8), 8), read)
    self.assertSchedule(b, (independent,), _SAME_PART)

  def test_an_ordered_operation_orders_every_axis_that_moves(self):
    b = KernelBuilder()
    with b.grid([4, 1, b.unknown()]):
      b.op(ops.Print("step", []))
    self.assertSchedule(b, (False, True, False), "it prints at model.py:12")

  @parameterized.parameters((8, False), (512, True))
  def test_threads_are_used_only_for_enough_work(self, n, threaded):
    b = KernelBuilder()
    o = b.operand("o", 16 * n, n)
    with b.grid([16]) as (i,):
      b.fill(b.block(o, (n, n), i, 0, output=True))
    b.run_through("lower_grid")
    self.assertEqual(b.kernel.max_workers > 1, threaded)
    self.assertLen(b.find("tasks"), int(threaded))


if __name__ == "__main__":
  absltest.main()
