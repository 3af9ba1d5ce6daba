"""Tests that buffers share the arena when, and only when, their lives do not overlap."""

import itertools
import random

from absl.testing import absltest

from smalti.mosaic import ir
from smalti.mosaic.cpu.passes import allocate
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir_test_util import KernelBuilder


def _bytes(ref):
  return range(ref.op.offset, ref.op.offset + ref.size * ref.dtype.itemsize)


def _overlap(a, b):
  return a.start < b.stop and b.start < a.stop


class AllocateTest(absltest.TestCase):
  def test_buffers_that_follow_each_other_share_memory(self):
    b = KernelBuilder()
    for _ in range(10):
      b.fill(b.scratch("t", 256))
    allocate.run(b.kernel)
    self.assertEqual(b.kernel.arena_bytes, 1024)

  def test_a_view_in_a_loop_keeps_its_buffer_through_the_whole_loop(self):
    b = KernelBuilder()
    outer = b.scratch("outer", 4, 64)
    row = b.at(outer, 1)
    with b.loop(3):
      b.fill(row)
      b.fill(inner := b.scratch("inner", 256))
    b.fill(later := b.scratch("later", 512))
    allocate.run(b.kernel)
    self.assertFalse(_overlap(_bytes(outer), _bytes(inner)))
    self.assertEqual((later.op.offset, b.kernel.arena_bytes), (0, 2048))

  def test_semaphores_come_first_and_are_never_reused(self):
    b = KernelBuilder()
    b.fill(before := b.scratch("before", 16))
    semaphores = b.alloc((3,), dtypes.I64, "ready", ir.Space.SEMAPHORE)
    b.fill(after := b.scratch("after", 16))
    allocate.run(b.kernel)
    self.assertEqual((semaphores.op.offset, b.kernel.zeroed), (0, [(0, 64)]))
    self.assertEqual((before.op.offset, after.op.offset), (64, 64))

  def test_only_the_semaphores_of_members_are_zeroed(self):
    b = KernelBuilder()
    with b.inside(ir.Region([ir.Value(ir.Tile((), dtypes.I64))])) as member:
      b.alloc((3,), dtypes.I64, "ready", ir.Space.SEMAPHORE)
      b.fill(b.scratch("large", 256))
    b.op(ops.Fork(b.index(2), member))
    allocate.run(b.kernel)
    self.assertEqual(b.kernel.zeroed, [(0, 64), (1088, 1152)])

  def test_random_lives(self):
    rng = random.Random(0)
    for _ in range(50):
      b, lives = KernelBuilder(), {}
      for time in range(40):
        if not lives or rng.random() < 0.4:
          lives[b.scratch("t", rng.randint(1, 200))] = range(time, time + 1)
        else:
          b.fill(ref := rng.choice(list(lives)[-5:]))
          lives[ref] = range(lives[ref].start, time + 1)
      allocate.run(b.kernel)
      for x, y in itertools.combinations(lives, 2):
        self.assertFalse(_overlap(lives[x], lives[y]) and _overlap(_bytes(x), _bytes(y)))
      for ref in lives:
        self.assertEqual(_bytes(ref).start % 64, 0)
        self.assertLessEqual(_bytes(ref).stop, b.kernel.arena_bytes)


if __name__ == "__main__":
  absltest.main()
