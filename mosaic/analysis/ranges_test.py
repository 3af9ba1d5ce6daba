"""Tests intervals under assumptions, against Python's arithmetic."""

from absl.testing import absltest

from smalti.mosaic.analysis import ranges
from smalti.mosaic.ir_test_util import KernelBuilder


class RangesTest(absltest.TestCase):
  def test_an_assumed_index_decides_what_follows_from_it(self):
    b = KernelBuilder()
    with b.loop(100) as i:
      value = b.apply("rem", b.add(b.mul(i, 7), 3), 10)
    for n in range(100):
      self.assertEqual(ranges.Ranges({i: (n, n)})(value), ((7 * n + 3) % 10,) * 2)

  def test_data(self):
    b = KernelBuilder()
    with b.loop(100) as i:
      loaded, computed = b.add(i, b.clamp(b.unknown(), 0, 5)), b.add(i, 5)
    known = ranges.Ranges({i: (10, 10)})
    self.assertEqual((known(loaded), known.depends_on_data(loaded)), ((10, 15), True))
    self.assertFalse(known.depends_on_data(computed))

  def test_a_long_chain(self):
    b = KernelBuilder()
    with b.loop(100) as i:
      total = i
      for _ in range(5000):
        total = b.add(total, 1)
    self.assertEqual(ranges.Ranges({i: (2, 2)})(total), (5002, 5002))


if __name__ == "__main__":
  absltest.main()
