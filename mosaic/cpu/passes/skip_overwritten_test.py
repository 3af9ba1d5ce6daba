"""Tests which stores to an output block wait for the last step."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir import ops
from smalti.mosaic.ir_test_util import KernelBuilder


def _whole(b, o, k):
  b.fill(o)


def _fixed_row(b, o, k):
  b.fill(b.at(o, 2))


def _row_by_step(b, o, k):
  b.fill(b.at(o, k))


def _masked(b, o, k):
  b.fill(o, b.apply("eq", b.iota(o.shape, 0, k.dtype), k))


def _accumulated(b, o, k):
  b.store(o, b.add(b.load(o), 1))


def _always_stores(b):
  (grid,) = b.find("grid")
  return any(isinstance(op, ops.Store) for op in grid.regions[0].ops)


class SkipOverwrittenTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("whole", _whole, False),
    ("fixed_row", _fixed_row, False),
    ("row_by_step", _row_by_step, True),
    ("masked", _masked, True),
    ("accumulated", _accumulated, True),
  )
  def test_what_is_stored(self, body, always):
    b = KernelBuilder()
    o = b.operand("o", 32, 8)
    with b.grid([4, 3]) as (i, k):
      body(b, b.block(o, (8, 8), i, 0, output=True), k)
    b.run_through("skip_overwritten")
    self.assertEqual(_always_stores(b), always)

  @parameterized.named_parameters(
    ("by_the_axis", lambda b, k: b.apply("div", k, 2)),
    ("by_memory", lambda b, k: b.unknown()),
  )
  def test_a_block_that_may_move_is_always_stored(self, index):
    b = KernelBuilder()
    o = b.operand("o", 32, 8)
    with b.grid([4]) as (k,):
      b.fill(b.block(o, (8, 8), index(b, k), 0, output=True))
    b.run_through("skip_overwritten")
    self.assertTrue(_always_stores(b))

  def test_an_aliased_input_sees_every_store(self):
    b = KernelBuilder()
    o = b.operand("o", 32, 8)
    with b.grid([2, 4]) as (_, j):
      x = b.load(b.block(o, (8, 8), j, 0))
      b.store(b.block(o, (8, 8), j, 0, output=True), b.add(x, 1))
    b.run_through("skip_overwritten")
    self.assertTrue(_always_stores(b))


if __name__ == "__main__":
  absltest.main()
