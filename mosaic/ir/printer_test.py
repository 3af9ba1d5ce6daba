"""Tests that printed IR is readable, and that kernels which differ print differently."""

import textwrap

import numpy as np
from absl.testing import absltest

from smalti.mosaic.ir import printer
from smalti.mosaic.ir.dtypes import BF16, F32, F64
from smalti.mosaic.ir_test_util import KernelBuilder


def _summing():
  b = KernelBuilder()
  x = b.operand("x", 4, 8)
  (total,) = b.for_(1, 4, [b.const(0.5, F32, (8,))], lambda i, t: [b.add(t, b.load(b.at(x, i)))])
  b.store(b.at(x, 0), total)
  return b.kernel


def _storing(make):
  b = KernelBuilder()
  value = make(b)
  b.store(b.operand("o", *value.shape, dtype=value.dtype), value)
  return printer.to_text(b.kernel)


class PrinterTest(absltest.TestCase):
  def test_text(self):
    want = """\
      kernel example:
        %0: ref<f32[4,8]> = operand() {index=0, name='x', space=vmem}
        %1: f32[8] = broadcast(0.5:f32) {dims=()}
        %2: f32[8] = for(1:i64, 4:i64, %1)
        ^(%3: i64, %4: f32[8]):
          %5: ref<f32[8]> = view(%0, %3, 0:i64) {axes=((1, 1),)}
          %6: f32[8] = load(%5)
          %7: f32[8] = add(%4, %6)
          yield %7
        %8: ref<f32[8]> = view(%0, 0:i64, 0:i64) {axes=((1, 1),)}
        store(%8, %2)
    """
    self.assertEqual(printer.to_text(_summing()), textwrap.dedent(want))

  def test_locations(self):
    self.assertIn("store(%8, %2)  # model.py:12", printer.to_text(_summing(), locations=True))

  def test_constants_that_differ_in_one_bit(self):
    nans = np.uint32([0x7FC00000, 0x7FC00001, 0xFFC00000]).view(np.float32)
    constants = [(n, F32) for n in (0.0, -0.0, 1, 1 + 2**-23, *nans)]
    constants += [(1, F64), (1 + 2**-52, F64), (1, BF16), (1 + 2**-7, BF16)]
    texts = [_storing(lambda b, c=c: b.const(*c)) for c in constants]
    self.assertLen(set(texts), len(constants))

  def test_loads_of_which_different_things_are_known(self):
    def bounded(b, bounds):
      value = b.unknown()
      value.bounds = bounds
      return value

    texts = [_storing(lambda b, x=x: bounded(b, x)) for x in (None, (0, 1), (0, 2))]
    self.assertLen(set(texts), 3)

  def test_tables_that_differ_in_one_element(self):
    tables = np.zeros((3, 10_000), np.float32)
    tables[2, 5000] = 1
    first, same, other = (_storing(lambda b, t=t: b.load(b.table(t, F32))) for t in tables)
    self.assertEqual(first, same)
    self.assertNotEqual(first, other)
    self.assertLess(len(first), 500)


if __name__ == "__main__":
  absltest.main()
