"""A partitioned kernel's errors are those of one device: names, lines, positions and elements."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.xla_spmd.partition_test_util import mesh, ramp

ROWS = pl.BlockSpec((8, 128), lambda i, *_: (i, 0))


def by_rows(kernel, x, out_spec=ROWS, inner=(), **options):
  grid = (pl.cdiv(len(x), 8), *inner)
  return pl.pallas_call(kernel, x, grid=grid, in_specs=[ROWS], out_specs=out_spec, **options)(x)


def sums_the_padding(x):
  def kernel(rows_ref, sums_ref):
    sums_ref[...] = rows_ref[...] + rows_ref[...].sum(0)

  return by_rows(kernel, x[:37] + 1)


def skips_a_block(x):
  def kernel(rows_ref, copy_ref):
    @pl.when(pl.program_id(0) != 3)
    def _():
      copy_ref[...] = rows_ref[...]

  return by_rows(kernel, x)


def writes_out_of_range(x):
  def kernel(*refs):
    refs[1][...] = refs[0][...]
    refs[1][pl.ds(pl.program_id(0) * 2, 1)] = refs[0][:1]

  return by_rows(kernel, x)


def reads_a_new_scope(x):
  def kernel(rows_ref, out_ref):
    def scoped(spare_ref):
      out_ref[...] = jnp.where(pl.program_id(0) == 2, spare_ref[...], rows_ref[...])

    pl.run_scoped(scoped, pltpu.VMEM((8, 128), np.float32))

  return by_rows(kernel, x)


def copy(rows_ref, out_ref):
  out_ref[...] = rows_ref[...]


def indexes_past_the_array(x):
  return by_rows(copy, x, pl.BlockSpec((8, 128), lambda i: (i, i // 4)))


def revisits_a_block(x):
  halves = pl.BlockSpec((8, 64), lambda i, k: (i, jnp.where(i == 3, k % 2, k // 2)))

  def kernel(rows_ref, out_ref):
    out_ref[...] = rows_ref[:, :64]

  return by_rows(kernel, x, halves, inner=(4,))


def races_on_a_gpu(x):
  def body(x_ref, o_ref):
    i = lax.axis_index("i")

    @pl.when((lax.axis_index("thread") == 0) | (i == 3))
    def _():
      o_ref[pl.ds(i * 8, 8)] = x_ref[pl.ds(i * 8, 8)]

  blocks = {"grid": (len(x) // 8,), "grid_names": ("i",), "num_threads": 2, "thread_name": "thread"}
  return plgpu.kernel(body, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype), **blocks)(x)


class ReportsTest(parameterized.TestCase):
  def report(self, f, x):
    with self.assertRaises(jax.errors.JaxRuntimeError) as caught:
      np.asarray(f(x))
    return re.sub(r"^\w+: (device \d+: )?", "", str(caught.exception).splitlines()[0])

  @parameterized.named_parameters(
    (fn.__name__, fn, chip, words)
    for fn, chip, words in [
      (sums_the_padding, None, r"padding of a block of `rows_ref`.* element \[32, 0\]"),
      (skips_a_block, "tpu-v5e", r"element \[24, 0\].*`copy_ref`.*position \(3\)"),
      (writes_out_of_range, "tpu-v5e", r"`output 0`.*position \(4\)"),
      (reads_a_new_scope, "tpu-v5e", r"`spare_ref`.*position \(2\)"),
      (indexes_past_the_array, "tpu-v5e", r"\[32, 128\] in an array of shape \(40, 128\)"),
      (revisits_a_block, "tpu-v5e", r"Revisited block at \[24, 0\]"),
      (races_on_a_gpu, "h100", r"race at element \[24, 0\].*`o_ref`"),
    ]
  )
  def test_is_that_of_one_device(self, fn, chip, words):
    x, split = ramp(40, 128), functools.partial(smalti.partition, mesh=mesh(4), in_specs=P("x"))
    with smalti.enabled(chip, sanitize=True):
      self.assertEmpty(split(fn).plan(x).replicated)
      report = self.report(split(fn), x)
      self.assertRegex(report, words)
      self.assertEqual(report, self.report(jax.jit(fn), x))


if __name__ == "__main__":
  absltest.main()
