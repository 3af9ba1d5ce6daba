"""Tests which packed operands are kept for later steps, and in how many slots."""

from absl.testing import absltest, parameterized

from smalti.mosaic.analysis import memory
from smalti.mosaic.ir_test_util import KernelBuilder

_BLOCK = 128, 128


def _slots(where, steps=4, written=False):
  """Of a grid over (i, k), whose right-hand block is at `where(b, i, k)`."""
  b = KernelBuilder()
  x, w, o = b.operand("x", 1024, 128), b.operand("w", 128 * 256, 128), b.operand("o", 1024, 128)
  if written:
    b.fill(b.slice(w, [0, 0], (1, 1)))
  with b.grid([8, steps]) as (i, k):
    lhs, rhs = b.block(x, _BLOCK, i, 0), b.block(w, _BLOCK, where(b, i, k), 0)
    out = b.block(o, _BLOCK, i, 0, output=True)
    b.store(out, b.add(b.load(out), b.dot(b.load(lhs), b.load(rhs), x.dtype)))
  b.run_through("keep_panels")
  (matmul,) = b.find("matmul")
  panels, _ = memory.locate(matmul.rhs)
  return panels.shape[0] if panels.rank == 4 else 0


class KeepPanelsTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("with_the_task", lambda b, i, k: i, 1),
    ("with_the_step", lambda b, i, k: k, 4),
    ("with_the_step_unless_skipped", lambda b, i, k: b.select(b.apply("le", k, i), k, 0), 4),
    ("with_both", lambda b, i, k: b.add(b.mul(i, 4), k), 0),
  )
  def test_a_block_that_moves(self, where, slots):
    self.assertEqual(_slots(where), slots)

  def test_room_is_limited(self):
    self.assertEqual(_slots(lambda b, i, k: k, steps=256), 32)

  def test_an_operand_that_is_written_is_packed_each_time(self):
    self.assertEqual(_slots(lambda b, i, k: k, written=True), 0)


if __name__ == "__main__":
  absltest.main()
