"""A grid axis is split and reduced where a kernel only accumulates along it, and nowhere else."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import matmul

import smalti
from smalti import partitioning
from smalti.xla_spmd import partition_test_util as devices
from smalti.xla_spmd.partition_test_util import assert_same, ramp

check = functools.partial(devices.check, analyze_kernel=partitioning.analyze_kernel)
COLUMNS = P(None, "x")


def reductions(plan):
  """Permutes only turn even shards into runs of whole blocks."""
  return [c.kind for c in plan.collectives if c.kind != "collective-permute"]


def folded(step, x, semantics=None):
  """Runs `step(x, o_ref, scratch, k, is_last)` on the blocks of each row of blocks in turn."""
  grid = pl.cdiv(x.shape[0], 8), pl.cdiv(x.shape[1], 128)

  def kernel(x_ref, o_ref, scratch):
    step(x_ref[...], o_ref, scratch, pl.program_id(1), pl.program_id(1) == grid[1] - 1)

  return pl.pallas_call(
    kernel,
    jax.ShapeDtypeStruct((len(x), 128), x.dtype),
    grid=grid,
    in_specs=[pl.BlockSpec((8, 128), lambda i, k: (i, k))],
    out_specs=pl.BlockSpec((8, 128), lambda i, k: (i, 0)),
    scratch_shapes=[pltpu.VMEM((8, 128), x.dtype)],
    compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
  )(x)


def store(when, ref, value):
  pl.when(when)(lambda: ref.__setitem__(..., value()))


def in_output(x, o, _, k, __, start=0.0, update=jnp.add):
  store(k == 0, o, lambda: jnp.full_like(x, start))
  o[...] = update(o[...], x)


def in_scratch(x, o, total, k, is_last, finish=lambda total: total):
  in_output(x, total, None, k, is_last)
  store(is_last, o, lambda: finish(total[...]))


def by_select(x, o, _, k, __):
  o[...] = jnp.where(k == 0, 0, o[...]) + x


def by_branches(x, o, _, k, __):
  store(k == 0, o, lambda: x)
  store(k > 0, o, lambda: o[...] - x * k)


def in_a_loop(x, o, _, k, __):
  store(k == 0, o, lambda: jnp.zeros_like(x))
  o[...] = lax.fori_loop(0, 3, lambda i, total: total + x * i, o[...])


def at_some_steps(x, o, _, k, __):
  store(k == 0, o, lambda: jnp.zeros_like(x))
  store(x[0, 0] > 9, o, lambda: o[...] + x)


def restarted(x, o, _, k, __):
  store(k % 2 == 0, o, lambda: jnp.zeros_like(x))
  o[...] += x


def copied_too_early(x, o, total, k, is_last):
  store(k == 0, total, lambda: jnp.zeros_like(x))
  store(is_last, o, lambda: total[...])
  total[...] += x


def finished_in_place(x, o, _, k, is_last):
  in_output(x, o, _, k, is_last)
  store(is_last, o, lambda: jnp.maximum(o[...], 60))


def started_once(x, o, total, k, is_last):
  store((k == 0) & (pl.program_id(0) == 0), total, lambda: jnp.zeros_like(x))
  total[...] += x
  store(is_last, o, lambda: total[...])


def branches_on_the_total(x, o, _, k, __):
  store(k == 0, o, lambda: jnp.zeros_like(x))
  store(o[0, 0] < 20, o, lambda: o[...] + x)


def masked_by_position(x, o, _, k, is_last):
  columns = k * 128 + lax.broadcasted_iota(np.int32, x.shape, 1)
  in_output(jnp.where(columns < 600, x, 0), o, _, k, is_last)


class ContractionTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(smalti.enabled("tpu-v5e"))
    self.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("error", ".* is replicated")

  @parameterized.named_parameters(
    *[(f.__name__, f) for f in (in_scratch, by_select, by_branches, in_a_loop, at_some_steps)],
    ("from_a_bias", functools.partial(in_output, start=5.0)),
    (
      "maximum",
      functools.partial(in_output, start=-np.inf, update=lambda a, b: jnp.maximum(a, -b)),
    ),
  )
  def test_is_split(self, step):
    x = ramp(16, 640)  # Five steps over four devices: 2, 2, 1 and none.
    f = check(functools.partial(folded, step), (4,), [x], COLUMNS, P())
    self.assertEqual(reductions(f.plan(x)), ["all-reduce"])

  @parameterized.named_parameters(
    *[(f.__name__, f) for f in (restarted, copied_too_early, finished_in_place, started_once)],
    ("branches_on_the_total", branches_on_the_total),
    ("relu", functools.partial(in_scratch, finish=lambda total: jnp.maximum(total - 60, 0))),
    ("decays", functools.partial(in_output, update=lambda total, x: total / 2 + x)),
    ("negates", functools.partial(in_output, update=lambda total, x: x - total)),
    ("two_kinds", functools.partial(in_output, update=lambda a, x: jnp.maximum(a + x, 30))),
  )
  def test_is_not_split(self, step):
    with self.assertWarnsRegex(UserWarning, "grid axis 1 .* not proved only to accumulate"):
      check(functools.partial(folded, step), (4,), [ramp(16, 640)], COLUMNS, gathers=True)

  def test_an_axis_that_cores_may_share_is_not_split(self):
    fn = functools.partial(folded, in_scratch, semantics=("arbitrary", "parallel"))
    f = smalti.partition(fn, mesh=devices.mesh(2), in_specs=COLUMNS)
    with self.assertWarnsRegex(UserWarning, "is replicated"):
      f.plan(ramp(8, 256))

  def test_edge_blocks_and_another_split_axis(self):
    with smalti.enabled("tpu-v5e", sanitize=True):
      check(functools.partial(folded, masked_by_position), (2, 4), [ramp(24, 600)], P("x", "y"))

  def test_an_output_that_is_never_started_stays_undefined(self):
    fn = functools.partial(folded, lambda x, o, *_: o.__setitem__(..., o[...] + x))
    f = smalti.partition(fn, mesh=devices.mesh(2), in_specs=COLUMNS)
    self.assertTrue(np.isnan(f(ramp(8, 256))).all())

  def test_a_narrow_product_is_rounded_once(self):
    fn = functools.partial(matmul.matmul, block_shape=(128, 128), block_k=128)
    a, b = ramp(128, 640, dtype=jnp.bfloat16), ramp(640, 256, dtype=jnp.bfloat16)
    f = smalti.partition(fn, mesh=devices.mesh(4), in_specs=(COLUMNS, P("x")), out_specs=P("x"))
    exact = a.astype(np.float32) @ b.astype(np.float32)
    assert_same(f(a, b), exact.astype(jnp.bfloat16), tolerance=0)
    self.assertEqual(reductions(f.plan(a, b)), ["reduce-scatter"])
    self.assertIn("tpu_custom_call", f.trace(a, b).lower(lowering_platforms=("tpu",)).as_text())


if __name__ == "__main__":
  absltest.main()
