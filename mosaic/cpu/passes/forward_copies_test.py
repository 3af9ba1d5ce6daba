"""Tests which buffers give way to the arrays that are copied into them."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir_test_util import KernelBuilder

_BLOCK = 64, 128


def _fetch(b, x, slots, slot, row):
  b.copy(b.at(slots, slot), b.slice(x, [row, 0], _BLOCK), _BLOCK)


def _nothing(b, x, slots):
  pass


def _write_the_array(b, x, slots):
  b.fill(b.at(x, 0))


def _write_a_block_of_the_array(b, x, slots):
  with b.grid([2]) as (i,):
    b.fill(b.block(x, (128, 256), i, 0, output=True))


def _write_a_slot(b, x, slots):
  b.fill(b.at(slots, 0, 0))


def _fetch_from_another_array(b, x, slots):
  _fetch(b, b.operand("y", 256, 256), slots, 0, 0)


def _fetch_a_part(b, x, slots):
  b.copy(b.at(slots, 0), b.slice(x, [0, 0], _BLOCK), (32, 128))


def _fetch_every_other_row(b, x, slots):
  b.copy(b.at(slots, 0), b.slice(x, [0, 0], _BLOCK, ((0, 2), (1, 1))), _BLOCK)


def _read_both_slots(b, x, slots):
  b.store(b.operand("both", *slots.shape), b.load(slots))


class ForwardCopiesTest(parameterized.TestCase):
  @parameterized.parameters(
    (_nothing, False),
    (_write_the_array, True),
    (_write_a_block_of_the_array, True),
    (_write_a_slot, True),
    (_fetch_from_another_array, True),
    (_fetch_a_part, True),
    (_fetch_every_other_row, True),
    (_read_both_slots, True),
  )
  def test_what_keeps_the_copies(self, other, is_kept):
    b = KernelBuilder()
    x, o, slots = b.operand("x", 256, 256), b.operand("o", *_BLOCK), b.scratch("slots", 2, *_BLOCK)
    _fetch(b, x, slots, b.unknown(), b.unknown())
    other(b, x, slots)
    b.store(o, b.load(b.at(slots, b.clamp(b.unknown(), 0, 1))))
    b.run_through("forward_copies")
    self.assertEqual(bool(b.find("copy")), is_kept)


if __name__ == "__main__":
  absltest.main()
