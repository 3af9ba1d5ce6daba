"""Tests of which dots the masked parts are skipped."""

import math

from absl.testing import absltest, parameterized

from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir_test_util import KernelBuilder

_SHAPE = 1024, 1024


def _bias(b, masked):
  return b.select(b.mask, b.const(0, dtypes.F32, _SHAPE), masked)


def _weighted(b, x):
  return b.mul(b.sub(x, b.y), b.select(b.mask, b.y, 0))


class SkipMaskedTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("selected", lambda b, x: b.select(b.mask, b.apply("tanh", x), 0), True),
    ("selected_and_used_again", lambda b, x: b.add(b.select(b.mask, x, 0), x), False),
    ("swallowed", lambda b, x: b.add(b.mul(x, 0.25), _bias(b, -1e38)), True),
    ("swallowed_by_infinity", lambda b, x: b.add(_bias(b, -math.inf), x), True),
    ("not_quite_swallowed", lambda b, x: b.add(x, _bias(b, -1e9)), False),
    ("scaled_too_far", lambda b, x: b.add(b.mul(x, 1e20), _bias(b, -1e38)), False),
    ("scaled_by_an_unknown", lambda b, x: b.add(b.mul(x, b.y), _bias(b, -1e38)), False),
    ("offset_first", lambda b, x: b.add(b.add(x, b.y), _bias(b, -1e38)), False),
    ("zeroed_for_a_dot", lambda b, x: b.dot(_weighted(b, x), b.y, x.dtype), True),
    ("zeroed_for_all_to_see", _weighted, False),
  )
  def test_a_dot_that_is(self, use, skipped):
    b = KernelBuilder()
    x, b.y = (b.load(b.operand(name, *_SHAPE)) for name in "xy")
    product = b.dot(x, b.y, x.dtype)
    b.mask = b.apply("le", b.iota(_SHAPE, 1), b.iota(_SHAPE, 0))
    b.store(b.operand("o", *_SHAPE), use(b, product))
    b.run_through("skip_masked")
    self.assertLen(b.find("partial_dot"), skipped)


if __name__ == "__main__":
  absltest.main()
