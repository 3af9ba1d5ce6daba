"""Kernels nest as deep as the limit, and are refused by name past it."""

import sys

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.frontend.nesting import MAX_DEPTH
from smalti.tests.kernels import assert_equal, ramp

X = ramp(8, 128)

# By primitive: what runs `body` one level down.
_LEVELS = {
  "cond": lambda one, body: pl.when(one > 0)(body),
  # No `fori_loop`, whose body some releases of JAX lower twice at each level.
  "while": lambda one, body: lax.while_loop(lambda i: i != one, lambda i: body() or i + 1, 0),
  "jit": lambda one, body: jax.jit(body)(),
  "run_scoped": lambda one, body: pl.run_scoped(lambda _: body(), pltpu.SMEM((1,), np.int32)),
}


def _nested(primitives, depth):
  """A function that doubles `X` at that depth. JAX's tracing gets all the stack that it needs."""

  def kernel(x_ref, o_ref):
    one = x_ref[0, 1].astype(np.int32)

    def descend(left):
      if left:
        _LEVELS[primitives[left % len(primitives)]](one, lambda: descend(left - 1))
      else:
        o_ref[...] = 2 * x_ref[...]

    descend(depth)

  limit = sys.getrecursionlimit()
  sys.setrecursionlimit(10_000)
  jaxpr = jax.make_jaxpr(pl.pallas_call(kernel, X))(X)
  sys.setrecursionlimit(limit)
  return lambda x: jax.core.eval_jaxpr(jaxpr, jaxpr.consts, x)[0]


class NestingTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.addCleanup(sys.setrecursionlimit, sys.getrecursionlimit())
    self.enter_context(smalti.enabled("tpu-v5e"))

  def test_at_the_limit(self):
    double = _nested(list(_LEVELS), MAX_DEPTH)
    report = smalti.check(double, X)
    self.assertEmpty(report.diagnostics)
    self.assertNotIn("recursion", report.to_html())
    assert_equal(double(X), 2 * X)

  @parameterized.parameters(*_LEVELS)
  def test_past_the_limit(self, primitive):
    double = _nested([primitive], MAX_DEPTH + 1)
    with self.assertRaisesRegex(smalti.UnsupportedError, rf"{__file__}:\d+: `{primitive}` lies"):
      double(X)
    (found,) = smalti.check(double, X).diagnostics
    self.assertEqual((found.code, found.file), ("nesting", __file__))

  def test_a_shallow_kernel_leaves_the_recursion_limit_alone(self):
    sys.setrecursionlimit(1000)
    assert_equal(_nested(["cond"], 10)(X), 2 * X)
    self.assertEqual(sys.getrecursionlimit(), 1000)

  @parameterized.parameters(False, True)
  def test_views_of_views(self, interpret):
    def copy(depth):
      def kernel(x_ref, o_ref):
        for i in range(depth - 1):
          view = x_ref.at[pl.ds(pl.program_id(0), x_ref.shape[0])]
          x_ref = view if i % 2 == 0 else x_ref.bitcast(np.int16 if i % 4 == 1 else X.dtype)
        o_ref[...] = pltpu.bitcast(x_ref[:, :], X.dtype)

      return pl.pallas_call(kernel, X, grid=(1,), interpret=interpret)(X)

    assert_equal(copy(MAX_DEPTH), X)
    with self.assertRaisesRegex(smalti.UnsupportedError, rf"{__file__}:\d+: .* view of a view"):
      copy(MAX_DEPTH + 2)

  def test_a_chain_of_values_has_no_limit(self):
    def kernel(x_ref, o_ref):
      x = x_ref[...]
      for _ in range(1100):
        x = abs(x)
      o_ref[...] = x

    assert_equal(pl.pallas_call(kernel, X)(-X), X)


if __name__ == "__main__":
  absltest.main()
