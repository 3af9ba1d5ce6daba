"""Tests which ways of writing memory are proved to come before its reads, and to cover it."""

from absl.testing import absltest, parameterized

from smalti.mosaic.analysis import initialization
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.dtypes import BOOL
from smalti.mosaic.ir_test_util import KernelBuilder


def _loop(b, count, body):
  with b.loop(count) as i:
    body(i)


def _when(b, x, value, body):
  with b.when(b.apply("eq", x, value)):
    body()


def _rows(b, t, start, count=1, step=1):
  return b.slice(t, [start, 0], (count, t.shape[1]), ((0, step), (1, 1)))


def _either(b, one, other):
  b.if_(b.unknown(BOOL), lambda: b.fill(one) or [], lambda: b.fill(other) or [])


# How an (8, 4) buffer is written, and whether that is all of it.
_WRITES = {
  "whole": (lambda b, t: b.fill(t), True),
  "masked": (lambda b, t: b.fill(t, b.broadcast(b.unknown(BOOL), t.shape)), False),
  "copy": (lambda b, t: b.copy(t, b.operand("x", 8, 4), (8, 4)), True),
  "short_copy": (lambda b, t: b.copy(t, b.operand("x", 8, 4), (7, 4)), False),
  "unknown_copy": (lambda b, t: b.copy(t, b.operand("x", 8, 4), (b.unknown(), 4)), False),
  "loop": (lambda b, t: _loop(b, 4, lambda i: b.fill(_rows(b, t, b.mul(i, 2), 2))), True),
  "loop_with_gaps": (lambda b, t: _loop(b, 4, lambda i: b.fill(_rows(b, t, b.mul(i, 2)))), False),
  "short_loop": (lambda b, t: _loop(b, 7, lambda i: b.fill(b.at(t, i))), False),
  "backwards": (lambda b, t: _loop(b, 8, lambda i: b.fill(b.at(t, b.sub(7, i)))), True),
  "interleaved": (lambda b, t: _loop(b, 2, lambda i: b.fill(_rows(b, t, i, 4, 2))), True),
  "diagonal": (lambda b, t: _loop(b, 4, lambda i: b.fill(b.at(t, i, i))), False),
  "nested": (
    lambda b, t: _loop(b, 4, lambda j: _loop(b, 8, lambda i: b.fill(b.at(t, i, j)))),
    True,
  ),
  "loop_that_may_not_run": (lambda b, t: _loop(b, b.unknown(), lambda _: b.fill(t)), False),
  "flat_loop": (lambda b, t: _loop(b, 32, lambda i: b.fill(b.at(b.regroup(t, (32,)), i))), True),
  "both_branches": (lambda b, t: _either(b, t, t), True),
  "half_in_one_branch": (lambda b, t: _either(b, t, _rows(b, t, 0, 4)), False),
}

# What step (i, k) of a (2, 4) grid does to its block, and whether each visit overwrites it.
_VISITS = {
  "always": (lambda b, o, i, k: b.fill(o), True),
  "first": (lambda b, o, i, k: (_when(b, k, 0, lambda: b.fill(o)), b.load(o)), True),
  "last": (lambda b, o, i, k: _when(b, k, 3, lambda: b.fill(o)), True),
  "last_but_read": (lambda b, o, i, k: (_when(b, k, 3, lambda: b.fill(o)), b.load(o)), False),
  "never": (lambda b, o, i, k: _when(b, k, 4, lambda: b.fill(o)), False),
  "first_visit_only": (lambda b, o, i, k: _when(b, b.add(i, k), 0, lambda: b.fill(o)), False),
  "a_part_at_each_step": (lambda b, o, i, k: b.fill(_rows(b, o, b.mul(k, 2), 2)), True),
  "too_small_a_part": (lambda b, o, i, k: b.fill(_rows(b, o, k)), False),
}


class InitializationTest(parameterized.TestCase):
  @parameterized.named_parameters((name, *case) for name, case in _WRITES.items())
  def test_scratch(self, write, is_whole):
    b = KernelBuilder()
    write(b, t := b.scratch("t", 8, 4))
    b.load(t)
    self.assertEqual(not initialization.read_before_written(b.kernel.body, [t]), is_whole)

  @parameterized.parameters(True, False)
  def test_a_slot_that_is_chosen_at_run_time(self, is_the_same):
    b = KernelBuilder()
    t, slot = b.scratch("t", 2, 8, 4), b.apply("and", b.unknown(), 1)
    b.fill(b.at(t, slot))
    _loop(b, 8, lambda i: b.load(b.at(t, slot if is_the_same else b.sub(1, slot), i)))
    self.assertEqual(not initialization.read_before_written(b.kernel.body, [t]), is_the_same)

  def test_what_is_made_or_discarded_in_a_step_is_new_in_the_next(self):
    b = KernelBuilder()
    kept, discarded = b.scratch("kept", 8), b.scratch("discarded", 8)
    with b.grid([4]) as (i,):
      refs, discard = [kept, discarded, b.scratch("made", 8)], b.op(ops.Discard(discarded))
      for ref in refs:
        _when(b, i, 0, lambda ref=ref: b.fill(ref))
        b.load(ref)
    self.assertEqual(initialization.read_before_written(b.kernel.body, refs), {discard, refs[2]})

  def test_a_reshape_does_not_keep_what_is_discarded(self):
    b = KernelBuilder()
    t = b.scratch("t", 8, 4)
    flat = b.regroup(t, (32,))
    b.op(ops.Discard(t))
    b.fill(flat)
    second = b.op(ops.Discard(t))
    b.load(flat)
    self.assertEqual(initialization.read_before_written(b.kernel.body, [t]), {second})

  def test_a_read_sees_the_discard_of_the_trip_before(self):
    b = KernelBuilder()
    b.fill(t := b.scratch("t", 8))
    with b.loop(4):
      b.load(t)
      discard = b.op(ops.Discard(t))
    self.assertEqual(initialization.read_before_written(b.kernel.body, [t]), {discard})

  @parameterized.named_parameters((name, *case) for name, case in _VISITS.items())
  def test_block(self, step, is_overwritten):
    b = KernelBuilder()
    out = b.operand("o", 16, 4)
    with b.grid([2, 4]) as (i, k):
      step(b, b.block(out, (8, 4), i, 0, output=True), i, k)
    self.assertEqual(bool(initialization.overwritten_blocks(*b.find("grid"))), is_overwritten)

  @parameterized.named_parameters(
    ("covered", 16, 2, lambda b, i: i, True),
    ("edge", 13, 2, lambda b, i: i, True),
    ("backwards", 16, 2, lambda b, i: b.sub(1, i), True),
    ("short_grid", 17, 2, lambda b, i: i, False),
    ("unknown_grid", 8, None, lambda b, i: 0, False),
    ("unknown_index", 16, 2, lambda b, i: b.unknown(), False),
  )
  def test_output(self, rows, steps, index, is_covered):
    b = KernelBuilder()
    out = b.operand("o", rows, 4)
    out.op.role = "output"
    with b.grid([steps or b.unknown()]) as (i,):
      b.fill(b.block(out, (8, 4), index(b, i), 0, output=True))
    self.assertEqual(initialization.unwritten_outputs(b.kernel), [] if is_covered else [out.op])

  def test_an_output_that_is_copied_to_at_the_end_of_each_row_of_the_grid(self):
    b = KernelBuilder()
    out, t = b.operand("o", 16, 4), b.scratch("t", 8, 4)
    out.op.role = "output"
    with b.grid([2, 4]) as (i, k):
      _when(b, k, 3, lambda: b.copy(_rows(b, out, b.mul(i, 8), 8), t, t.shape))
    self.assertEmpty(initialization.unwritten_outputs(b.kernel))


if __name__ == "__main__":
  absltest.main()
