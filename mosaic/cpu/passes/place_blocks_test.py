"""Tests which blocks are used in place, and which are staged in a buffer."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir_test_util import KernelBuilder


def _negate(b, x, o):
  b.store(o, b.apply("neg", b.load(x)))


def _write_then_read(b, x, o):
  b.fill(o)
  _negate(b, x, o)


def _scribble(b, x, o):
  _negate(b, x, o)
  b.fill(x)


def _flatten(b, x, o):
  b.store(o, b.reshape(b.load(b.regroup(x, (64,))), o.shape))


class PlaceBlocksTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("interior", _negate, (32, 16), False, []),
    ("edge", _negate, (30, 16), False, ["x", "o"]),
    ("written_input", _scribble, (32, 16), False, ["x"]),
    ("update_in_place", _negate, (32, 16), True, []),
    ("read_after_its_alias_is_written", _write_then_read, (32, 16), True, ["x"]),
    ("reshaped_and_contiguous", _flatten, (32, 8), False, []),
    ("reshaped_across_a_gap", _flatten, (32, 16), False, ["x"]),
  )
  def test_staged_blocks(self, body, shape, aliased, staged):
    b = KernelBuilder()
    x = b.operand("x", *shape)
    o = x if aliased else b.operand("o", *shape)
    with b.grid([4]) as (i,):
      body(b, b.block(x, (8, 8), i, 0), b.block(o, (8, 8), i, 0, output=True))
    b.run_through("place_blocks")
    self.assertEqual([op.name for op in b.find("alloc") if op.result.rank], staged)


if __name__ == "__main__":
  absltest.main()
