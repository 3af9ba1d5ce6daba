"""Tests which grids run on threads by the evidence of a log, and what is logged."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir_test_util import KernelBuilder


def scattering(width=16, replayable=True, reads=False):
  """Each step copies four rows to a place that only the run decides."""
  b = KernelBuilder()
  x, out = b.operand("x", 4, width), b.operand("out", 64, 32)
  row = b.unknown()
  with b.grid([8]):
    window = b.slice(out, [row, 0], x.shape)
    b.copy(window, x, x.shape)
    if reads:
      b.copy(b.scratch("own", *x.shape), window, x.shape)
  (grid,) = b.find("grid")
  grid.replayable = replayable
  b.run_through("log_writes")
  return b, grid


class LogWritesTest(parameterized.TestCase):
  def test_a_window_is_logged_as_its_rows(self):
    b, grid = scattering()
    (log,) = b.find("log_write")
    self.assertEqual(grid.independent, (True,))
    self.assertEqual((log.length.known, log.count.known, log.stride), (64, 4, 128))

  @parameterized.parameters({"replayable": False}, {"reads": True}, {"width": 2})
  def test_any_other_grid_runs_in_order(self, **options):
    b, grid = scattering(**options)
    self.assertEqual(grid.independent, (False,))
    self.assertEmpty(b.find("log_write"))


if __name__ == "__main__":
  absltest.main()
