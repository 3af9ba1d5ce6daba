"""Tests which nests run in strips, and which temporaries shrink."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir_test_util import KernelBuilder


def _exp_over_sum(dim):
  def body(b, x, o):
    e = b.apply("exp", b.load(x))
    total = b.broadcast(b.reduce("add", e, [dim]), e.shape, [1 - dim])
    b.store(o, b.apply("div", e, total))

  return body


def _with_rows_reversed(b, x, o):
  e = b.apply("exp", b.load(x))
  b.store(o, b.add(e, b.slice(e, [e.shape[0] - 1, 0], e.shape, ((0, -1), (1, 1)))))


def _less_the_first_row(b, x, o):
  e = b.apply("exp", b.load(x))
  b.store(o, b.sub(e, b.broadcast(b.at(e, 0), e.shape)))


class StripRowsTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("along_rows", _exp_over_sum(1), 128, 8, 2),
    ("along_columns", _exp_over_sum(0), 128, 8, 128),
    ("rows_reversed", _with_rows_reversed, 128, 8, 128),
    ("one_row_for_all", _less_the_first_row, 128, 8, 128),
    ("small", _exp_over_sum(1), 4, 256, 4),
    ("on_one_thread", _exp_over_sum(1), 128, 1, 128),
  )
  def test_rows_of_the_temporary(self, body, rows, steps, kept):
    b = KernelBuilder()
    x, o = (b.operand(name, rows * steps, 1024) for name in "xo")
    with b.grid([steps]) as (i,):
      body(b, b.block(x, (rows, 1024), i, 0), b.block(o, (rows, 1024), i, 0, output=True))
    b.run_through("allocate")
    shapes = [op.result.shape for op in b.find("alloc") if op.result.rank == 2]
    self.assertEqual(max(shapes), (kept, 1024))  # A sum in stages has a smaller one too.


if __name__ == "__main__":
  absltest.main()
