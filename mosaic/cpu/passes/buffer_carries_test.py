"""Tests that arrays leave the results of loops and branches, and scalars stay."""

from absl.testing import absltest, parameterized

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir.dtypes import BOOL, I64
from smalti.mosaic.ir_test_util import KernelBuilder


def _carry_in_for(b, inits):
  return b.for_(0, 3, inits, lambda i, x, n: [b.add(x, x), b.add(n, i)])


def _carry_in_while(b, inits):
  return b.while_(
    inits, lambda x, n: [b.apply("lt", n, 3)], lambda x, n: [b.add(x, x), b.add(n, 1)]
  )


def _yield_from_if(b, inits):
  return b.if_(b.unknown(BOOL), lambda: inits, lambda: [b.add(inits[0], inits[0]), b.index(1)])


class BufferCarriesTest(parameterized.TestCase):
  @parameterized.parameters(
    ("for", _carry_in_for), ("while", _carry_in_while), ("if", _yield_from_if)
  )
  def test_only_the_scalar_is_still_a_result(self, name, build):
    b = KernelBuilder()
    ref = b.operand("x", 4, 8)
    x, n = build(b, [b.load(ref), b.unknown()])
    b.store(ref, x)
    b.store(b.operand("n", dtype=I64), n)
    b.run_through("buffer_carries")
    (op,), (buffer,) = b.find(name), b.find("alloc")
    self.assertEqual([v.type for v in op.results], [ir.Tile((), I64)])
    self.assertIn(buffer.result, memory.written_roots(op.walk()))
    (last,) = (store for store in b.find("store") if store.ref is ref)
    self.assertIs(last.value.op.ref, buffer.result)


if __name__ == "__main__":
  absltest.main()
