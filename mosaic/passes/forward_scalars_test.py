"""Tests which loads of a scalar are replaced."""

from absl.testing import absltest, parameterized

from smalti.mosaic.ir import dtypes, verifier
from smalti.mosaic.ir_test_util import KernelBuilder
from smalti.mosaic.passes import forward_scalars


def _once(b, cell):
  b.store(cell, b.index(3))


def _twice(b, cell):
  _once(b, cell)
  b.store(cell, b.index(4))


def _in_a_branch(b, cell):
  with b.when(b.unknown(dtypes.BOOL)):
    _once(b, cell)


def _after_a_load(b, cell):
  b.store(cell, b.load(cell))


class ForwardScalarsTest(parameterized.TestCase):
  @parameterized.parameters(
    (_once, True), (_twice, False), (_in_a_branch, False), (_after_a_load, False)
  )
  def test_a_load_in_a_loop(self, store, is_forwarded):
    b = KernelBuilder()
    out, cell = b.operand("o", dtype=dtypes.I64), b.alloc((), dtypes.I64)
    store(b, cell)
    with b.loop(8):
      b.store(out, b.load(cell))
    forward_scalars.run(b.kernel)
    verifier.verify(b.kernel)
    self.assertEqual(b.find("store")[-1].value.known, 3 if is_forwarded else None)


if __name__ == "__main__":
  absltest.main()
