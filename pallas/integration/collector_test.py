"""Tests that the collector is left as the program had it."""

import gc

from absl.testing import absltest

from smalti.pallas.integration import collector


class CollectorTest(absltest.TestCase):
  def test_it_is_on_again_after_an_error(self):
    with self.assertRaises(KeyError), collector.paused():
      self.assertFalse(gc.isenabled())
      raise KeyError
    self.assertTrue(gc.isenabled())

  def test_it_stays_off(self):
    self.addCleanup(gc.enable)
    gc.disable()
    with collector.paused():
      pass
    self.assertFalse(gc.isenabled())


if __name__ == "__main__":
  absltest.main()
