"""Tests at which trips a write to scratch is skipped."""

import numpy as np
from absl.testing import absltest, parameterized

from smalti.mosaic.cpu.passes import skip_unread
from smalti.mosaic.ir import ops
from smalti.mosaic.ir_test_util import KernelBuilder

_TILE = (128, 128)


class _Example(KernelBuilder):
  def __init__(self):
    super().__init__()
    self.x, self.o = self.operand("x", *_TILE), self.operand("o", *_TILE)
    self.slots = self.scratch("slots", 2, *_TILE)

  def slot(self, i):
    return self.at(self.slots, self.apply("rem", self.index(i), 2))

  def produce(self, ref, mask=None):
    x = self.load(self.x)
    self.store(ref, self.dot(x, x, x.dtype), mask)

  def consume(self, ref):
    self.store(self.o, self.add(self.load(self.o), self.load(ref)))

  def consume_previous(self, j):
    with self.when(self.apply("gt", j, 0)):
      self.consume(self.slot(self.sub(j, 1)))

  def dots(self):
    """For each dot that is left, the trips at which it runs, or None for all."""
    skip_unread.run(self.kernel)
    guards = {inner: op.condition for op in self.find("if") for inner in op.then.ops}
    loads = [guards[op].made_by(ops.Load) if op in guards else None for op in self.find("dot")]
    tables = [load and load.ref.op.source.op for load in loads]
    return [table and np.frombuffer(table.data, np.uint8).tolist() for table in tables]


class SkipUnreadTest(parameterized.TestCase):
  def test_a_tile_ahead_is_not_computed_at_the_end_of_a_row(self):
    b = _Example()
    with b.loop(2), b.loop(3) as j:
      b.produce(b.slot(j))
      b.consume_previous(j)
    self.assertEqual(b.dots(), [[1, 1, 0, 1, 1, 0]])

  def test_a_load_for_an_unread_store_is_no_read(self):
    b = _Example()
    with b.loop(3) as j:
      b.produce(b.slot(j))
      b.store(b.slot(j), b.apply("exp", b.load(b.slot(j))))
      b.consume_previous(j)
    self.assertEqual(b.dots(), [[1, 1, 0]])

  def test_a_load_that_has_another_use_is_a_read(self):
    b = _Example()
    with b.loop(3) as j:
      b.produce(b.slot(j))
      b.store(b.slot(j), doubled := b.mul(b.load(b.slot(j)), 2))
      b.store(b.o, doubled)
    self.assertEqual(b.dots(), [None])

  def test_counters_that_the_loop_carries(self):
    b = _Example()

    def body(_, j):
      b.produce(b.slot(j))
      b.consume_previous(j)
      return [b.select(b.apply("eq", j, 2), 0, b.add(j, 1))]

    b.for_(4, 10, [b.index(0)], body)
    self.assertEqual(b.dots(), [[1, 1, 0, 1, 1, 0]])

  def test_a_slot_that_is_read_after_the_loop(self):
    b = _Example()
    with b.loop(4) as j:
      b.produce(b.slot(j))
    b.consume(b.slot(0))
    self.assertEqual(b.dots(), [[0, 0, 1, 0]])

  @parameterized.parameters((0, [[1, 0, 1]]), (1, [[1, 0, 0]]))
  def test_a_loop_of_unknown_length_around_it(self, start, want):
    b = _Example()
    with b.loop(b.unknown()), b.loop(3) as j:
      with b.when(b.apply("eq", j, start)):
        b.consume(b.slot(0))
      b.produce(b.slot(j))
      with b.when(b.apply("eq", j, 0)):
        b.consume(b.slot(0))
    self.assertEqual(b.dots(), want)

  @parameterized.named_parameters(
    ("whole", lambda b: b.fill(b.slot(0)), []),
    ("both_slots", lambda b: b.fill(b.slots), []),
    ("copied", lambda b: b.copy(b.slot(0), b.x, _TILE), []),
    ("copied_in_part", lambda b: b.copy(b.slot(0), b.x, (128, 127)), [None]),
    ("copied_as_far_as_data_says", lambda b: b.copy(b.slot(0), b.x, (b.unknown(), 128)), [None]),
    ("another_slot", lambda b: b.fill(b.slot(1)), [None]),
    ("a_slot_that_data_chooses", lambda b: b.fill(b.slot(b.unknown())), [None]),
    ("some_columns", lambda b: b.fill(b.slice_dim(b.slot(0), 1, 0, 64)), [None]),
    ("masked", lambda b: b.fill(b.slot(0), b.apply("gt", b.load(b.x), 0)), [None]),
  )
  def test_what_overwrites(self, overwrite, want):
    b = _Example()
    b.produce(b.slot(0))
    overwrite(b)
    b.consume(b.slot(0))
    self.assertEqual(b.dots(), want)

  @parameterized.named_parameters(
    ("branch", lambda b: b.when(b.apply("gt", b.unknown(), 0))),
    ("loop", lambda b: b.loop(b.unknown())),
  )
  def test_what_may_not_run_overwrites_nothing(self, control):
    b = _Example()
    b.produce(b.slot(0))
    with control(b):
      b.fill(b.slot(0))
    b.consume(b.slot(0))
    self.assertEqual(b.dots(), [None])

  def test_a_read_through_a_reshape_may_be_of_any_slot(self):
    b = _Example()
    b.produce(b.slot(1))
    b.consume(b.slice_dim(b.regroup(b.slots, (256, 128)), 0, 128, 128))
    self.assertEqual(b.dots(), [None])

  @parameterized.parameters("fill", "consume")
  def test_a_ref_that_data_chooses_may_be_either(self, access):
    b = _Example()
    b.produce(b.slot(0))
    b.produce(b.slot(1))
    choice = ops.Choose(b.apply("gt", b.unknown(), 0), b.slot(0), b.slot(1))
    getattr(b, access)(b.value(choice, b.x.type))
    if access == "fill":
      b.consume(b.slot(0))
      b.consume(b.slot(1))
    self.assertEqual(b.dots(), [None, None])

  def test_another_member_may_read_between_two_writes(self):
    b = _Example()
    with b.fork(2):
      b.consume(b.slot(0))
      b.produce(b.slot(0))
      b.op(ops.Yield())
      b.fill(b.slot(0))
    self.assertEqual(b.dots(), [None])

  def test_a_long_loop_is_not_followed(self):
    b = _Example()
    with b.loop(10**9) as j:
      b.produce(b.slot(j))
      b.consume_previous(j)
    self.assertEqual(b.dots(), [None])


if __name__ == "__main__":
  absltest.main()
