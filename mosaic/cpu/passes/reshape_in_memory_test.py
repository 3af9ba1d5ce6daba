"""Tests which merging reshapes need a buffer."""

from absl.testing import absltest

from smalti.mosaic.ir import ops
from smalti.mosaic.ir_test_util import KernelBuilder


class ReshapeInMemoryTest(absltest.TestCase):
  def setUp(self):
    self.b = b = KernelBuilder()
    self.o = b.operand("o", 4, 32, 128)
    self.x = b.apply("exp", b.load(b.operand("x", 4, 8, 128)))

  def test_an_expression_of_loads_is_computed_in_the_new_shape(self):
    b = self.b
    b.store(b.at(self.o, 0), b.reshape(self.x, (32, 128)))
    b.run_through("fuse")
    self.assertEmpty(b.find("alloc"))

  def test_work_does_not_move_into_a_loop(self):
    b = self.b
    with b.loop(4) as i:
      b.store(b.at(self.o, i), b.reshape(self.x, (32, 128)))
    b.run_through("fuse")
    (loop,) = b.find("for")
    self.assertNotIn("exp", [op.kind for op in loop.walk() if isinstance(op, ops.Elementwise)])


if __name__ == "__main__":
  absltest.main()
