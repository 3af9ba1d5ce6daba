"""A kernel is split as far as the analysis that is handed in allows, and JAX interprets it."""

import jax
from absl.testing import absltest
from jax import P
from jax.experimental import pallas as pl

from smalti.jaxlib_ext.jaxprs.grids import Accumulation, GridFacts, GridSlice, Tiling
from smalti.xla_spmd.jaxprs import evaluate
from smalti.xla_spmd.partition_test_util import check, ramp


def row_sums(x):
  def kernel(x_ref, o_ref):
    i, k = pl.program_id(0), pl.program_id(1)

    @pl.when(k == 0)
    def _():
      o_ref[...] = 0 * x_ref[...] + i

    o_ref[...] += x_ref[...]

  return pl.pallas_call(
    kernel,
    jax.ShapeDtypeStruct((len(x), 2), x.dtype),
    grid=(len(x) // 2, x.shape[1] // 2),
    in_specs=[pl.BlockSpec((2, 2), lambda i, k: (i, k))],
    out_specs=pl.BlockSpec((2, 2), lambda i, k: (i, 0)),
    interpret=True,
  )(x)


def proving(*obstacles, accumulation=None):
  return lambda *_: GridFacts(None, None, obstacles, (), accumulation)


class PallasCallTest(absltest.TestCase):
  def test_independent_steps_are_split_and_the_call_says_how(self):
    x = ramp(10, 4)
    f = check(row_sums, (3,), [x], P("x"), analyze_kernel=proving(None, "sums"))
    equations = evaluate.equations(f.trace(x).jaxpr)
    (call,) = (eqn for eqn in equations if eqn.primitive.name == "pallas_call")
    part = GridSlice.of_call(call.params)
    self.assertEqual(call.params["grid_mapping"].grid, (2, 2))
    self.assertEqual((part.axes, part.offsets, part.shapes), ((0,), 0, ((1,), (10, 4), (10, 2))))
    self.assertEqual(part.tilings, ((None,), (Tiling(0, 2),), (Tiling(0, 2),)))

  def test_an_accumulation_is_split(self):
    analysis = proving(None, "sums", accumulation=Accumulation((1,), "add", (1,)))
    check(row_sums, (2, 2), [ramp(4, 6)], P("x", "y"), analyze_kernel=analysis)

  def test_the_reason_for_an_order_is_passed_on(self):
    with self.assertWarnsRegex(UserWarning, "grid axis 0 counts"):
      analysis = proving("counts", "sums")
      check(row_sums, (2,), [ramp(4, 4)], P("x"), gathers=True, analyze_kernel=analysis)

  def test_nothing_is_split_without_an_analysis(self):
    with self.assertWarnsRegex(UserWarning, "no compiler analyses its steps"):
      check(row_sums, (2,), [ramp(4, 4)], P("x"), gathers=True)


if __name__ == "__main__":
  absltest.main()
