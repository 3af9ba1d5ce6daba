"""Tests which grids get blocks of whole rows."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir_test_util import KernelBuilder

_BLOCK = 100, 100


class RetileGridTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("by_elements", lambda b, x, i: b.apply("exp", x), (64, 1024)),
    ("an_unknown_scalar", lambda b, x, i: b.mul(x, b.scale), (64, 1024)),
    ("its_position", lambda b, x, i: b.mul(x, b.convert(i, x.dtype)), _BLOCK),
    ("an_iota", lambda b, x, i: b.mul(x, b.convert(b.iota(_BLOCK, 1), x.dtype)), _BLOCK),
    ("a_transpose", lambda b, x, i: b.transpose(x, (1, 0)), _BLOCK),
    ("its_first_row", lambda b, x, i: b.sub(x, b.at(x, 0)), _BLOCK),
    ("a_sum", lambda b, x, i: b.sub(x, b.reduce("add", x, [0])), _BLOCK),
  )
  def test_what_a_step_computes(self, compute, shape):
    b = KernelBuilder()
    x, o = (b.operand(name, 1024, 1024) for name in "xo")
    b.scale = b.unknown(dtypes.F32)
    with b.grid([11, 11]) as (i, j):
      block, result = b.block(x, _BLOCK, i, j), b.block(o, _BLOCK, i, j, output=True)
      b.store(result, compute(b, b.load(block), i))
    b.run_through("retile_grid")
    self.assertEqual({op.result.shape for op in b.find("block")}, {shape})


if __name__ == "__main__":
  absltest.main()
