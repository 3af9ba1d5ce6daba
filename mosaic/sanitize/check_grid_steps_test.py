"""Tests which accesses of a grid's steps are recorded."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir_test_util import KernelBuilder
from smalti.mosaic.passes import schedule_grid
from smalti.mosaic.sanitize import check_grid_steps, track_taint
from smalti.mosaic.sanitize.sanitize_test_util import instrumented, output


class CheckGridStepsTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("proved_parallel", "parallel", False, ["visit"]),
    ("ordered", "arbitrary", True, ["visit"]),
    ("only_claimed", "parallel", True, ["visit", "step_access"]),
  )
  def test_only_an_unproved_claim_is_checked(self, claim, same_block, want):
    b = KernelBuilder()
    out = output(b, 32)
    with b.grid([4], [claim]) as (i,):
      b.fill(b.block(out, (8,), 0 if same_block else i, output=True))
    found = instrumented(b, schedule_grid.run, track_taint.run, check_grid_steps.run)
    self.assertEqual([name for name in found if name != "shadow"], want)


if __name__ == "__main__":
  absltest.main()
