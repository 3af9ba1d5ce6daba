"""Tests the intervals of carried counters against the values that they take."""

import itertools

from absl.testing import absltest

from smalti.mosaic.ir import dtypes, intervals
from smalti.mosaic.ir_test_util import KernelBuilder
from smalti.mosaic.passes import bound_carries, simplify


def _intervals(start, step, limit, restart):
  """Of the counter and of its next value."""
  b = KernelBuilder()
  o = b.operand("o", dtype=dtypes.I8)

  def body(trip, i):
    b.store(o, i)
    stepped = b.add(i, step)
    return [b.select(b.apply("eq", stepped, limit), b.const(restart, dtypes.I8), stepped)]

  b.for_(0, 1000, [b.const(start, dtypes.I8)], body)
  bound_carries.run(b.kernel)
  simplify.run(b.kernel)
  (loop,) = b.find("for")
  return intervals.of(loop.body.args[1]), intervals.of(loop.body.yields[0])


class BoundCarriesTest(absltest.TestCase):
  def test_a_counter_that_wraps(self):
    self.assertEqual(_intervals(0, 1, 4, 0), ((0, 3), (0, 3)))

  def test_no_value_lies_outside(self):
    starts = -128, -2, 0, 3, 4, 127
    for case in itertools.product(starts, (-1, 1, 2), (-128, 1, 4, 127), starts):
      (i, step, limit, restart), ((low, high), (least, most)) = case, _intervals(*case)
      for _ in range(300):
        self.assertTrue(low <= i <= high, case)
        i = (i + step + 128) % 256 - 128
        i = restart if i == limit else i
        self.assertTrue(least <= i <= most, case)


if __name__ == "__main__":
  absltest.main()
