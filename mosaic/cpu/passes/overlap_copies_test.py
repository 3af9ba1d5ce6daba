"""Tests which copies are queued, and what is waited for around them."""

from absl.testing import absltest

from smalti.mosaic.cpu.ops import AwaitCopies, Matmul, Nest
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir_test_util import KernelBuilder


def _start(b, dst, src):
  b.op(ops.Copy(dst, src, [b.index(n) for n in dst.shape], asynchronous=True))


def _events(b):
  """Each copy, nest and matmul, and the number of bytes that each wait covers."""
  b.run_through("overlap_copies")
  events = []
  for op in b.kernel.body.walk():
    if isinstance(op, AwaitCopies):
      events.append(op.end - op.first)
    elif isinstance(op, (ops.Copy, Nest, Matmul)):
      events.append("queued" if isinstance(op, ops.Copy) and op.queued else op.mnemonic)
  return events


class OverlapCopiesTest(absltest.TestCase):
  def setUp(self):
    self.b = b = KernelBuilder()
    self.x, self.o = b.operand("x", 8, 128), b.operand("o", 8, 128)
    self.slots = b.scratch("slots", 2, 8, 128)

  def test_a_slot_is_awaited_for_its_use_and_the_buffer_for_its_end(self):
    b = self.b
    _start(b, b.at(self.slots, 1), self.x)
    b.store(self.o, b.add(b.load(b.at(self.slots, 1)), b.load(self.x)))
    self.assertEqual(_events(b), ["queued", 4096, "nest", 8192])

  def test_a_source_is_awaited_before_it_is_overwritten(self):
    b = self.b
    b.fill(b.at(self.slots, 0))
    _start(b, self.o, b.at(self.slots, 0))
    b.fill(b.at(self.slots, 0))
    self.assertEqual(_events(b), [4096, "nest", "queued", 4096, "nest", 8192])

  def test_other_copies_wait_first(self):
    b = self.b
    _start(b, b.at(self.slots, 0), self.x)
    b.copy(self.o, b.at(self.slots, 0), self.o.shape)
    self.assertEqual(_events(b), ["queued", 4096, "copy", 8192])

  def test_buffers_that_are_used_in_turn_share_their_memory(self):
    b = self.b
    for _ in range(3):
      buffer = b.scratch("buffer", 8, 128)
      _start(b, buffer, self.x)
      _start(b, self.o, buffer)
    b.run_through("allocate")
    self.assertEqual(b.kernel.arena_bytes, 4096)
    events = [op.mnemonic for op in b.kernel.body.ops if op.mnemonic in ("alloc", "copy", "call")]
    self.assertEqual(events, ["alloc", "copy", "copy", "call"] * 3)

  def test_a_remote_copy_is_queued_and_its_target_is_awaited_on_each_device(self):
    b = self.b
    there = b.value(ops.RemoteRef(self.slots, b.unknown(), message="a copy"), self.slots.type)
    _start(b, b.at(there, 0), self.x)
    b.store(self.o, b.load(b.at(self.slots, 0)))
    self.assertEqual(_events(b)[-4:], ["queued", 4096, "nest", 8192])

  def test_only_an_output_that_copies_alone_write_may_be_filled_late(self):
    b = self.b
    stored = b.operand("stored", 8, 128)
    for output in self.o, stored:
      output.op.role = "output"
      _start(b, output, self.x)
    b.fill(stored)
    b.run_through("overlap_copies")
    self.assertEqual(b.kernel.awaited, [self.o.op.index])

  def test_a_dot_on_one_slot_does_not_wait_for_the_other(self):
    b, size = self.b, 512 * 1024 * 4
    slots, w, o = (
      b.scratch("weights", 2, 512, 1024),
      b.operand("w", 512, 1024),
      b.operand("y", 64, 1024),
    )
    b.fill(w)
    for i in range(2):
      _start(b, b.at(slots, i), w)
    b.store(o, b.dot(b.load(b.operand("rows", 64, 512)), b.load(b.at(slots, 0)), o.dtype))
    b.store(b.operand("later", 512, 1024), b.load(b.at(slots, 1)))
    events = _events(b)
    self.assertEqual(
      events[events.index("queued") :],
      ["queued"] * 2 + [size, "nest", "matmul", size, "nest", 2 * size],
    )

  def test_a_buffer_of_scalars_is_copied_at_once(self):
    b = self.b
    _start(b, b.at(self.slots, 0), self.x)
    b.store(b.operand("s", dtype=dtypes.F32), b.load(b.at(self.slots, 0, 0, 0)))
    self.assertEqual(_events(b), ["copy"])


if __name__ == "__main__":
  absltest.main()
