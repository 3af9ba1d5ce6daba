"""A chip with two cores splits the first parallel axis, and each core starts afresh."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.mosaic.ir import ops
from smalti.pallas import chips
from smalti.pallas.frontend import all_rules, grid_call  # noqa: F401
from smalti.pallas.frontend.semantics import Semantics
from smalti.tests import harness
from smalti.tests.kernels import assert_equal, ramp

ROW = pl.BlockSpec((None, 8, 128), lambda i, *_: (i, 0, 0))


def _declaring(*claims):
  return pltpu.CompilerParams(dimension_semantics=claims)


def _count_steps(steps, claim="parallel", grid=None, **options):
  """Each step gives the number of steps that its core has run before, kept in a prefetched ref."""

  def kernel(count_ref, o_ref):
    o_ref[...] = jnp.full(o_ref.shape, count_ref[0])
    count_ref[0] += 1

  spec = pltpu.PrefetchScalarGridSpec(1, (steps if grid is None else grid,), out_specs=ROW)
  out = jax.ShapeDtypeStruct((steps, 8, 128), np.int32)
  call = pl.pallas_call(kernel, out, grid_spec=spec, compiler_params=_declaring(claim), **options)
  return call(np.int32([0]))[:, 0, 0]


def _prefix_sums(x, **options):
  """Wrong on two cores, of which only the first zeroes its total."""

  def kernel(x_ref, o_ref, total_ref):
    @pl.when(pl.program_id(0) == 0)
    def _():
      total_ref[...] = jnp.zeros_like(total_ref)

    o_ref[...] = total_ref[...] = total_ref[...] + x_ref[...]

  return pl.pallas_call(
    kernel,
    x,
    grid=x.shape[:1],
    in_specs=[ROW],
    out_specs=ROW,
    scratch_shapes=[pltpu.VMEM((8, 128), x.dtype)],
    compiler_params=_declaring("parallel"),
    **options,
  )(x)


@harness.virtual_only
class MegacoreTest(harness.TpuTestCase):
  chip = "tpu-v5p"

  @parameterized.parameters(
    ("tpu-v5p", "parallel", [0, 1, 2, 0, 1]),
    ("tpu-v4", "parallel", [0, 1, 2, 0, 1]),
    ("tpu-v5p", "arbitrary", [0, 1, 2, 3, 4]),
    ("tpu-v5e", "parallel", [0, 1, 2, 3, 4]),
  )
  def test_each_core_has_its_own_scalars(self, chip, claim, want):
    with smalti.enabled(chip):
      assert_equal(_count_steps(5, claim), np.int32(want))

  @parameterized.parameters((5, [0, 1, 2, 0, 1]), (1, [0]))
  def test_a_size_that_is_known_at_run_time(self, steps, want):
    assert_equal(_count_steps(5, grid=jnp.int32(steps))[:steps], np.int32(want))

  def test_scratch_does_not_reach_the_second_core(self):
    x = ramp(4, 8, 128)
    assert_equal(_prefix_sums(x), np.concatenate([x.cumsum(0)[:2], np.nan * x[2:]]))

  def test_a_report_gives_the_position_in_the_whole_grid(self):
    with smalti.enabled(self.chip, sanitize=True):
      with self.assertRaisesRegex(RuntimeError, r"(?s)uninitialized .*?grid position \(2\)"):
        _prefix_sums(ramp(4, 8, 128)).block_until_ready()

  def test_an_output_block_does_not_reach_the_second_core(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...] + jnp.where(pl.program_id(0) == 0, 0, o_ref[...])

    x = ramp(4, 8, 128)
    for claim, want in ("arbitrary", x.sum(0)), ("parallel", np.nan * x[0]):
      call = pl.pallas_call(kernel, x[0], grid=4, in_specs=[ROW], compiler_params=_declaring(claim))
      assert_equal(call(x), want)

  @parameterized.parameters(1, 2)
  def test_the_tpu_interpreter_has_the_cores_that_it_is_given(self, cores):
    x = ramp(4, 8, 128)
    got = _prefix_sums(x, interpret=pltpu.InterpretParams(num_cores_or_threads=cores))
    self.assertEqual(list(np.isnan(got[:, 0, 0])), [False, False, cores > 1, cores > 1])

  def test_independent_steps_stay_one_grid(self):
    def kernel(x_ref, o_ref, scratch_ref):
      scratch_ref[...] = x_ref[...]
      o_ref[...] = scratch_ref[...]

    x = ramp(4, 8, 128)
    call = pl.pallas_call(
      kernel,
      x,
      grid=(4,),
      in_specs=[ROW],
      out_specs=ROW,
      scratch_shapes=[pltpu.VMEM((8, 128), x.dtype)],
      compiler_params=_declaring("parallel"),
    )
    (eqn,) = jax.make_jaxpr(call)(x).eqns
    semantics = Semantics.of_chip(eqn.params, chips.lookup(self.chip))
    lowered = grid_call.lower([jax.typeof(x)], [jax.typeof(x)], eqn.params, semantics).kernel
    self.assertIsInstance(lowered.body.ops[-1], ops.Grid)

  def test_explain_shows_the_whole_grid(self):
    html = smalti.check(_prefix_sums, ramp(4, 8, 128), chip=self.chip).to_html()
    self.assertIn("though declared parallel", html)


if __name__ == "__main__":
  absltest.main()
