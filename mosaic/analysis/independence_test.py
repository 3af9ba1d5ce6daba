"""Tests what devices ask of the proof beyond `schedule_grid`: harmless dependences, and tilings."""

from absl.testing import absltest, parameterized

from smalti.mosaic.analysis import independence
from smalti.mosaic.analysis.independence import Cause
from smalti.mosaic.ir import ops
from smalti.mosaic.ir_test_util import KernelBuilder


class IndependenceTest(parameterized.TestCase):
  def test_a_harmless_dependence_does_not_hide_the_next(self):
    b = KernelBuilder()
    o = b.operand("o", 32, 8)
    with b.grid([4, 4]) as (i, _):
      b.op(ops.Print("step", []))
      b.fill(b.block(o, (8, 8), i, 0, output=True))
    (grid,) = b.find("grid")
    self.assertEqual([d.cause for d in independence.dependences(grid)], [Cause.PRINT] * 2)
    found = independence.dependences(grid, lambda d: d.cause is Cause.PRINT)
    self.assertEqual([d and d.cause for d in found], [None, Cause.ARRAY])

  @parameterized.named_parameters(
    ("whole_blocks", 32, [(0, 8)], (1, 8)),
    ("in_two_halves", 32, [(0, 4), (4, 4)], (1, 8)),
    ("an_edge_block", 25, [(0, 8)], (1, 8)),
    ("with_a_halo", 32, [(0, 8), (1, 8)], None),
    ("starting_before", 32, [(-1, 4)], None),
    ("of_a_longer_array", 33, [(0, 8)], None),
    ("with_a_step_to_spare", 24, [(0, 8)], None),
  )
  def test_tilings(self, size, windows, tiling):
    b = KernelBuilder()
    x = b.operand("x", 2, size)
    with b.grid([3, 4]) as (_, j):
      for start, length in windows:
        b.load(b.slice_dim(x, 1, b.add(b.mul(j, 8), start), length))
    self.assertEqual(independence.tilings(*b.find("grid"), x), [None, tiling])


if __name__ == "__main__":
  absltest.main()
