"""Kernels in Triton's style: pointers with masks, and atomics."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl

import smalti
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.kernels import assert_same, in_kernel, sample

plt = releases.Module("pltriton")


def call(*args, **options):
  return pl.pallas_call(*args, compiler_params=plt.CompilerParams(), **options)


@releases.needs("pltriton")
class MaskTest(harness.GpuTestCase):
  @parameterized.parameters("slice", "indices")
  def test_masked_accesses_may_run_past_the_end(self, style):
    def kernel(x_ref, o_ref):
      start = pl.program_id(0) * 32
      at = start + jnp.arange(32)
      where = pl.ds(start, 32) if style == "slice" else plt.max_contiguous(at, 32)
      x = plt.load(x_ref.at[where], mask=at < 100, other=-1.0)
      plt.store(o_ref.at[where], x + x.min(), mask=at < 100)

    x = 1 + abs(sample((100,)))
    padded = np.pad(x, (0, 28), constant_values=-1).reshape(4, 32)
    want = (padded + padded.min(1, keepdims=True)).ravel()[:100]
    assert_same(call(kernel, out_shape=x, grid=(4,))(x), want)

  def test_softmax_of_rows_shorter_than_the_block(self):
    def kernel(x_ref, o_ref):
      mask = jnp.arange(64) < 50
      x = plt.load(x_ref.at[jnp.arange(64)], mask=mask, other=-jnp.inf)
      plt.store(o_ref.at[jnp.arange(64)], jax.nn.softmax(x), mask=mask)

    x = sample((3, 5, 50))
    got = jax.vmap(jax.vmap(call(kernel, out_shape=x[0, 0])))(x)
    assert_same(got, jax.nn.softmax(x), tolerance=1e-6)

  def test_matmul_with_ragged_edges(self):
    (m, k, n), size = (40, 50, 20), 16

    def kernel(x_ref, y_ref, o_ref):
      rows, columns = (pl.program_id(axis) * size + jnp.arange(size) for axis in range(2))

      def step(i, total):
        depth = i * size + jnp.arange(size)
        x = plt.load(
          x_ref.at[rows[:, None], depth], mask=(rows[:, None] < m) & (depth < k), other=0
        )
        inside = (depth[:, None] < k) & (columns < n)
        return total + plt.dot(x, plt.load(y_ref.at[depth[:, None], columns], mask=inside, other=0))

      total = lax.fori_loop(0, pl.cdiv(k, size), step, jnp.zeros((size, size)))
      plt.store(o_ref.at[rows[:, None], columns], total, mask=(rows[:, None] < m) & (columns < n))

    x, y = sample((m, k)), sample((k, n))
    assert_same(call(kernel, out_shape=x @ y, grid=(3, 2))(x, y), x @ y)

  @harness.virtual_only
  def test_a_mask_that_lets_a_stray_write_through_is_an_error(self):
    def kernel(o_ref):
      plt.store(o_ref.at[jnp.arange(16)], jnp.ones(16), mask=jnp.arange(16) <= 10)

    with self.assertRaisesRegex(Exception, "out of bounds write to `o_ref`: index 10"):
      jax.block_until_ready(call(kernel, out_shape=sample((10,)))())


@releases.needs("pltriton")
class AtomicTest(harness.GpuTestCase):
  @parameterized.parameters(
    (plt.atomic_add, np.add, np.float32),
    (plt.atomic_max, np.maximum, np.float32),
    (plt.atomic_min, np.minimum, np.uint32),
    (plt.atomic_and, np.bitwise_and, np.int32),
    (plt.atomic_or, np.bitwise_or, np.int32),
    (plt.atomic_xor, np.bitwise_xor, np.int32),
  )
  def test_every_step_updates_one_row(self, atomic, combine, dtype):
    def kernel(x_ref, _, o_ref):
      atomic(o_ref, ..., x_ref[pl.program_id(0)], mask=jnp.arange(32) != 7)

    x, first = sample((5, 32), dtype), sample((32,), dtype, 1)
    got = call(kernel, out_shape=first, grid=(5,), input_output_aliases={1: 0})(x, first)
    want = functools.reduce(combine, x, first)
    assert_same(got, np.where(np.arange(32) == 7, first, want))

  def test_colliding_indices_each_get_a_ticket(self):
    def kernel(bins_ref, _, counts_ref, tickets_ref):
      tickets_ref[...] = plt.atomic_add(counts_ref, bins_ref[...], jnp.ones(64, jnp.int32))

    bins, zeros = abs(sample((512,), np.int32)), np.zeros(8, np.int32)
    part = pl.BlockSpec((64,), lambda i: (i,))
    counts, tickets = call(
      kernel,
      out_shape=(zeros, bins),
      grid=(8,),
      in_specs=[part, pl.BlockSpec()],
      out_specs=[pl.BlockSpec(), part],
      input_output_aliases={1: 0},
    )(bins, zeros)
    np.testing.assert_array_equal(counts, np.bincount(bins, minlength=8))
    for bin, count in enumerate(counts):
      np.testing.assert_array_equal(np.sort(tickets[bins == bin]), np.arange(count))

  def test_a_lock_guards_a_counter(self):
    def kernel(_, __, lock_ref, count_ref):
      lax.while_loop(lambda held: held == 1, lambda _: plt.atomic_cas(lock_ref, 0, 1), 1)
      count_ref[...] += 1
      plt.debug_barrier()
      plt.atomic_xchg(lock_ref, (), 0)

    zero = jnp.int32(0)
    counted = call(kernel, out_shape=(zero, zero), grid=(50,), input_output_aliases={0: 0, 1: 1})
    assert_same(counted(zero, zero), (zero, zero + 50))


@releases.needs("pltriton")
class InlineAssemblyTest(harness.GpuTestCase):
  def test_approximate_tanh(self):
    x = sample((64,)) / 3
    got = in_kernel(plt.approx_tanh, compiler_params=plt.CompilerParams())(x)
    assert_same(got, np.tanh(x), tolerance=5e-3)

  @parameterized.parameters(
    ("mov.u32 $0, %laneid;", np.int32),
    ("add.f32 $0, $1, $1;", np.int32),
    ("add.f32 $0, $1;", np.float32),
    ("add.f32 $0, $1, $2;", np.float32),
  )
  @harness.virtual_only
  def test_other_code_is_refused(self, asm, dtype):
    def kernel(x_ref, o_ref):
      (o_ref[...],) = plt.elementwise_inline_asm(
        asm,
        args=[x_ref[...]],
        constraints="=r,r",
        pack=1,
        result_shape_dtypes=[shape],
      )

    shape = jax.ShapeDtypeStruct((32,), dtype)
    with self.assertRaisesRegex(smalti.UnsupportedError, "inline PTX must be"):
      call(kernel, out_shape=shape)(sample((32,), dtype))


if __name__ == "__main__":
  absltest.main()
