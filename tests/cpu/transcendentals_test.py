"""Holds the f32 transcendental functions to the errors that docs/numerics.md states.

With `--ulp_stride=N` it tries every Nth f32, and logs the errors that it finds.
"""

import numpy as np
import scipy.special
from absl import flags, logging
from absl.testing import absltest, parameterized

from smalti.mosaic.cpu.llvm import target as targets
from smalti.mosaic.ir import elementwise
from smalti.mosaic.ir.dtypes import F32
from smalti.tests.cpu import op_runner

_STRIDE = flags.DEFINE_integer("ulp_stride", 20011, "The distance between the bit patterns tried.")

# The reference in f64, and the bound in ulp, which holds with and without fused multiply-add.
_FUNCTIONS = {
  "exp": (np.exp, 4),
  "exp2": (np.exp2, 4),
  "expm1": (np.expm1, 2),
  "log": (np.log, 1),
  "log2": (np.log2, 2),
  "log1p": (np.log1p, 1),
  "pow": (np.power, 0.51),
  "cbrt": (np.cbrt, 0.51),
  "rsqrt": (lambda x: 1 / np.sqrt(x), 1.5),
  "tanh": (np.tanh, 3),
  "logistic": (scipy.special.expit, 3),
  "erf": (scipy.special.erf, 2),
  "erfc": (scipy.special.erfc, 7.5),
  "sin": (np.sin, 2),
  "cos": (np.cos, 2),
  "tan": (np.tan, 4),
  "atan2": (np.arctan2, 2.5),
}
_TINY = np.finfo(np.float32).tiny


def _around(points):
  """Each of `points` and its neighbours."""
  codes = np.float32(points).view(np.int32)[:, None] + np.arange(-64, 65, dtype=np.int32)
  return codes.ravel().view(np.float32)


def _batches(name):
  rng = np.random.default_rng(0)
  stride = _STRIDE.value if flags.FLAGS.is_parsed() else _STRIDE.default
  edges = [1, -1, 0.5, 88.72284, 88.376, -87.33655, 128, -126, 2**20, 9.2, np.sqrt(2)]
  batches = [lambda: _around([*edges, *np.arange(1, 400) * np.pi / 2])]
  for start in range(0, 2**32, stride << 20):
    stop = min(2**32, start + (stride << 20))
    batches.append(lambda a=start, b=stop: np.arange(a, b, stride).astype("u4").view("f4"))
  for batch in batches:
    x = batch()
    x = x[~(np.abs(x) < _TINY)]
    if name == "pow":  # Exponents that spread the results over the whole range.
      y = np.float32(rng.uniform(-130, 130, len(x)) / np.log2(np.abs(x)))
      yield x, np.where(x < 0, np.round(y), y)
    elif name == "atan2":
      y = np.float32(x * rng.standard_cauchy(len(x)))
      yield x, np.where(np.abs(y) < _TINY, np.float32(0), y)
    else:
      yield (x,)


def _ulps(actual, exact):
  rounded = exact.astype(np.float32)
  ulp = np.ldexp(1.0, np.frexp(exact)[1] - 24)
  error = np.abs(actual - exact) / ulp
  # Next to the least normal number, a result may be flushed or not.
  flushed = (np.abs(exact) < _TINY * (1 + 1e-6)) & (np.abs(actual) < _TINY * (1 + 1e-6))
  same = ~np.isfinite(rounded) & (actual == rounded) | np.isnan(actual) & np.isnan(exact)
  return np.where(same | flushed, 0, np.where(np.isnan(error), np.inf, error))


def _runner(name, target):
  op = op_runner.Op(name, (F32,) * elementwise.OPS[name].arity, F32)
  run = op_runner.Runner([op], target, 8)
  return lambda *operands: run(op, *operands)


class TranscendentalsTest(parameterized.TestCase):
  @parameterized.named_parameters((name, name, *row) for name, row in _FUNCTIONS.items())
  def test_error(self, name, reference, bound):
    self.enter_context(np.errstate(all="ignore"))
    variants = [targets.host(), targets.host().without("fma")]
    runs = [_runner(name, target) for target in variants]
    worst = [(0.0, []), (0.0, [])]
    for operands in _batches(name):
      exact = reference(*(x.astype(np.float64) for x in operands))
      for i, run in enumerate(runs):
        error = _ulps(run(*operands), exact)
        worst[i] = max(worst[i], (error.max(), [x[error.argmax()].item() for x in operands]))
    logging.info("%s: %.2f ulp at %s; unfused, %.2f at %s", name, *worst[0], *worst[1])
    for error, operands in worst:
      self.assertLessEqual(error, bound, operands)

  def test_exp_without_its_guard_is_the_same_where_it_is_defined(self):
    x = -np.arange(0, 2**31, 4099, dtype=np.uint32).view(np.float32)
    x = np.append(x, np.float32([0, -np.inf]))
    guarded, bare = (_runner(name, targets.host())(x) for name in ("exp", "exp_nonpositive"))
    np.testing.assert_array_equal(bare, guarded)

  def test_exact_cases(self):
    n = np.arange(-126, 128, dtype=np.float32)
    powers = np.exp2(n.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_equal(_runner("exp2", targets.host())(n), powers)
    np.testing.assert_array_equal(_runner("log2", targets.host())(powers), n)
    k = np.arange(-200, 200, dtype=np.float32)
    np.testing.assert_array_equal(_runner("cbrt", targets.host())(k * k * k), k)
    np.testing.assert_array_equal(_runner("pow", targets.host())(k, np.full_like(k, 3)), k * k * k)
    np.testing.assert_array_equal(_runner("exp", targets.host())(np.float32([0, -np.inf])), [1, 0])


if __name__ == "__main__":
  absltest.main()
