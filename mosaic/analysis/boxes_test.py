"""Compares sets of boxes with arrays of booleans."""

import numpy as np
from absl.testing import absltest, parameterized

from smalti.mosaic.analysis import boxes


def _index(box):
  return tuple(slice(*ends) for ends in box)


class BoxesTest(parameterized.TestCase):
  @parameterized.parameters(0, 1, 2, 3)
  def test_against_a_bitmap(self, rank):
    rng = np.random.default_rng(rank)

    def some_box():
      return tuple(map(tuple, np.sort(rng.integers(0, 7, (rank, 2))).tolist()))

    for _ in range(30):
      points, bitmap = None, np.zeros((6,) * rank, bool)
      for _ in range(20):
        asked, added = some_box(), some_box()
        self.assertEqual(boxes.covers(points, asked), bitmap[_index(asked)].all())
        points, bitmap[_index(added)] = boxes.union(points, added), True
      counts = np.zeros(bitmap.shape, int)
      for box in boxes.parts(points):
        counts[_index(box)] += 1
      np.testing.assert_array_equal(counts, bitmap)

  def test_tiles_in_any_order_merge(self):
    points = None
    for flat in np.random.default_rng(0).permutation(40 * 50).tolist():
      points = boxes.union(points, tuple((i, i + 1) for i in divmod(flat, 50)))
    self.assertEqual(list(boxes.parts(points)), [((0, 40), (0, 50))])


if __name__ == "__main__":
  absltest.main()
