"""Tests that reductions, concatenations and single elements of tiles go through memory."""

from absl.testing import absltest

from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops
from smalti.mosaic.ir_test_util import KernelBuilder


class ExposeBuffersTest(absltest.TestCase):
  def setUp(self):
    self.b = b = KernelBuilder()
    self.x = b.apply("exp", b.load(b.operand("x", 4, 8)))

  def expose(self, result):
    self.b.store(self.b.operand("o", *result.shape), result)
    self.b.run_through("expose_buffers")
    return self.b.find("store")[-1].value.made_by(ops.Load).ref

  def test_reduction(self):
    loaded = self.expose(self.b.reduce("max", self.x, [1]))
    (op,) = self.b.find("store_reduced")
    self.assertEqual((op.ref, op.kind, op.dims), (loaded, "max", (1,)))

  def test_pieces_are_stored_side_by_side(self):
    loaded = self.expose(self.b.concatenate([self.x, self.b.slice_dim(self.x, 1, 0, 3)], 1))
    places = [memory.locate(op.ref) for op in self.b.find("store")[:-1]]
    found = [(base, where.starts[1].constant, where.shape) for base, where in places]
    self.assertEqual(found, [(loaded, 0, (4, 8)), (loaded, 8, (4, 3))])

  def test_only_the_wanted_element_is_stored(self):
    loaded = self.expose(self.b.at(self.x, 2, 5))
    self.assertEqual(memory.buffer(loaded).result.shape, (1,))


if __name__ == "__main__":
  absltest.main()
