"""Tests interval arithmetic against every value in the intervals."""

import itertools
import operator
import random

from absl.testing import absltest, parameterized

from smalti.mosaic.ir import dtypes, intervals


def _divide(a, b):
  return -1 if b == 0 else int(a / b)


# On four-bit integers, as `jax.lax` defines them, before the result wraps around.
_ARITHMETIC = {
  "add": operator.add,
  "sub": operator.sub,
  "mul": operator.mul,
  "div": _divide,
  "rem": lambda a, b: a - b * _divide(a, b),
  "min": min,
  "max": max,
  "and": operator.and_,
  "or": operator.or_,
  "xor": operator.xor,
  "shl": lambda a, b: a << b if 0 <= b < 4 else 0,
  "shr_logical": lambda a, b: (a & 15) >> b if 0 <= b < 4 else 0,
  "shr_arith": lambda a, b: ((a + 8) % 16 - 8) >> (b if 0 <= b < 4 else 3),
}
_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_UNARY = {"neg": operator.neg, "sign": lambda a: (a > 0) - (a < 0), "convert": int}
_TYPES = dtypes.ALL["int4"], dtypes.ALL["uint4"]


def _intervals(dtype):
  low, high = dtype.limits
  return list(itertools.combinations_with_replacement(range(low, high + 1), 2))


def _results(function, operands, dtype):
  low, high = dtype.limits
  points = itertools.product(*(range(first, last + 1) for first, last in operands))
  return {(function(*point) - low) % (high - low + 1) + low for point in points}


class IntervalsTest(parameterized.TestCase):
  def assertSound(self, name, function, cases, dtype):
    bounded = 0
    for operands in cases:
      if bounds := intervals.infer(name, operands, dtype):
        results = _results(function, operands, dtype)
        self.assertTrue(bounds[0] <= min(results) and max(results) <= bounds[1], (operands, bounds))
        bounded += 1
    self.assertGreater(bounded, 0)

  @parameterized.product(name=[*_ARITHMETIC, *_COMPARISONS], dtype=_TYPES)
  def test_binary(self, name, dtype):
    every = _intervals(dtype)
    cases = random.Random(0).sample(list(itertools.product(every, every)), 1500)
    cases += itertools.product([(n, m) for n, m in every if n == m], repeat=2)
    function = (_ARITHMETIC | _COMPARISONS)[name]
    self.assertSound(name, function, cases, dtypes.BOOL if name in _COMPARISONS else dtype)

  @parameterized.product(name=list(_UNARY), dtype=_TYPES)
  def test_unary(self, name, dtype):
    source = dtypes.ALL["int4"] if name == "convert" else dtype
    self.assertSound(name, _UNARY[name], zip(_intervals(source)), dtype)

  @parameterized.parameters(
    ("add", [(0, 3), (8, 8)], (8, 11)),
    ("mul", [(-2, 3), (-5, 4)], (-15, 12)),
    ("div", [(0, 127), (8, 8)], (0, 15)),
    ("rem", [(0, 100), (8, 8)], (0, 7)),
    ("rem", [(9, 12), (8, 8)], (1, 4)),
    ("rem", [(-9, -9), (8, 8)], (-1, -1)),
    ("and", [(-128, 127), (7, 7)], (0, 7)),
    ("select", [(1, 1), (2, 3), (7, 9)], (2, 3)),
    ("select", [(0, 0), (2, 3), (7, 9)], (7, 9)),
    ("select", [(0, 1), (2, 3), (7, 9)], (2, 9)),
    ("add", [(0, 127), (0, 1)], None),
    ("convert", [(0, 128)], None),
  )
  def test_is_tight_enough_for_indices(self, name, operands, want):
    self.assertEqual(intervals.infer(name, operands, dtypes.I8), want)


if __name__ == "__main__":
  absltest.main()
