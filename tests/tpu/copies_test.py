"""Copies and semaphores on one core."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness

ANY, SMEM, SEMAPHORE = (
  pl.BlockSpec(memory_space=space) for space in (pl.ANY, pltpu.SMEM, pltpu.SEMAPHORE)
)
DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR
X = np.arange(32 * 128, dtype=np.float32).reshape(32, 128)


def _like(x):
  return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _in_hbm(kernel, x, *scalars, scratch=(), out=None, **options):
  """Calls `kernel(*scalar refs, x_ref, o_ref, *scratch)`. The output starts as zeros."""
  out = np.zeros_like(x if out is None else out)
  return pl.pallas_call(
    lambda _, *refs: kernel(*refs),
    _like(out),
    in_specs=[ANY, *[SMEM] * len(scalars), ANY],
    out_specs=ANY,
    scratch_shapes=scratch,
    input_output_aliases={0: 0},
    **options,
  )(out, *(np.int32([s]) for s in scalars), x)


class CopyTest(harness.TpuTestCase):
  @parameterized.parameters(jnp.float32, jnp.bfloat16, jnp.int8, jnp.int4, jnp.bool_)
  def test_through_vmem(self, dtype):
    x = (X % 7).astype(dtype)

    def kernel(x_ref, o_ref, buffer, sem):
      pltpu.async_copy(x_ref, buffer, sem, priority=1).wait()
      pltpu.sync_copy(buffer, o_ref)

    np.testing.assert_array_equal(_in_hbm(kernel, x, scratch=[pltpu.VMEM.like(x), DMA]), x)

  def test_one_wait_covers_several_copies(self):
    def kernel(x_ref, o_ref, sem):
      @pl.loop(0, 4)
      def _(i):
        pltpu.async_copy(x_ref.at[pl.ds(8 * i, 8)], o_ref.at[pl.ds(24 - 8 * i, 8)], sem)

      pltpu.make_async_copy(o_ref, o_ref, sem).wait()

    want = X.reshape(4, 8, 128)[::-1].reshape(X.shape)
    np.testing.assert_array_equal(_in_hbm(kernel, X, scratch=[DMA]), want)

  @parameterized.product(size=[0, 8, 16], dtype=[jnp.float32, jnp.bfloat16])
  def test_dynamic_size(self, size, dtype):
    x, rows = X.astype(dtype), size * 4 // jnp.dtype(dtype).itemsize

    def kernel(size_ref, x_ref, o_ref, sem):
      src, dst = (ref.bitcast(jnp.uint32).at[pl.ds(0, size_ref[0])] for ref in (x_ref, o_ref))
      pltpu.async_copy(src, dst, sem).wait()

    want = np.where(np.arange(32)[:, None] < rows, x, 0)
    np.testing.assert_array_equal(_in_hbm(kernel, x, size, scratch=[DMA]), want)

  @harness.virtual_only
  def test_a_copy_of_nothing_may_name_any_semaphore(self):
    def kernel(size_ref, x_ref, o_ref, sems):
      rows = pl.ds(0, size_ref[0])
      pltpu.async_copy(x_ref.at[rows], o_ref.at[rows], sems.at[size_ref[0] - 1]).wait()

    np.testing.assert_array_equal(_in_hbm(kernel, X, 0, scratch=[DMA((2,))]), 0 * X)

  def test_packs_int4_into_words_with_a_dynamic_size(self):
    x = (np.arange(128 * 128).reshape(128, 128) // 37 % 16).astype(jnp.uint4)
    words = (x.astype(np.uint32).reshape(16, 8, 128) << 4 * np.uint32(range(8))[:, None]).sum(1)

    def kernel(size_ref, x_ref, o_ref):
      rows = pl.ds(8, size_ref[0])
      pltpu.sync_copy(x_ref.bitcast(jnp.uint32).at[rows], o_ref.at[rows])

    words[:8] = 0
    np.testing.assert_array_equal(_in_hbm(kernel, x, 8, out=np.uint32(words)), words)

  @parameterized.parameters(0, 1, 2)
  def test_selected_ref(self, choice):
    def kernel(choice_ref, x_ref, o_ref, sems):
      src = pl.select_ref(choice_ref[0], *(x_ref.at[8 * i :].at[:16] for i in range(3)))
      sem = pl.select_ref(choice_ref[0] % 2, sems.at[0], sems.at[1])
      pltpu.async_copy(src.at[8:], o_ref, sem).wait()

    got = _in_hbm(kernel, X, choice, out=X[:8], scratch=[DMA((2,))])
    np.testing.assert_array_equal(got, X[8 * choice + 8 :][:8])

  @harness.virtual_only
  def test_add(self):
    def kernel(x_ref, o_ref):
      for _ in range(2):
        pltpu.sync_copy(x_ref, o_ref, add=True)

    np.testing.assert_array_equal(_in_hbm(kernel, X), 2 * X)

  def test_prefetch_across_grid_steps(self):
    def kernel(x_ref, o_ref, buffers, sems):
      def fetch(i):
        return pltpu.make_async_copy(x_ref.at[pl.ds(8 * i, 8)], buffers.at[i % 2], sems.at[i % 2])

      i = pl.program_id(0)
      pl.when(i == 0)(lambda: fetch(0).start())
      pl.when(i < 3)(lambda: fetch(i + 1).start())
      fetch(i).wait()
      pltpu.sync_copy(buffers.at[i % 2], o_ref.at[pl.ds(8 * i, 8)])

    scratch = [pltpu.VMEM((2, 8, 128), X.dtype), DMA((2,))]
    np.testing.assert_array_equal(_in_hbm(kernel, X, scratch=scratch, grid=4), X)

  def test_steps_that_wait_for_their_own_copies(self):
    x = np.arange(2048 * 1024, dtype=np.float32).reshape(2048, 1024)  # Enough for several threads.

    def kernel(x_ref, o_ref, buffer, sem):
      rows = pl.ds(32 * pl.program_id(0), 32)
      pltpu.async_copy(x_ref.at[rows], buffer, sem).wait()
      buffer[...] *= 2
      pltpu.async_copy(buffer, o_ref.at[rows], sem).wait()

    got = _in_hbm(kernel, x, scratch=[pltpu.VMEM.like(x[:32]), DMA], grid=64)
    np.testing.assert_array_equal(got, 2 * x)

  def test_vmap(self):
    call = pl.pallas_call(pltpu.sync_copy, _like(X[:8]), in_specs=[ANY], out_specs=ANY)
    np.testing.assert_array_equal(jax.vmap(call)(X.reshape(4, 8, 128)), X.reshape(4, 8, 128))


class SemaphoreTest(harness.TpuTestCase):
  def test_array_of_counts(self):
    def kernel(o_ref, sems):
      for i, j in np.ndindex(2, 3):
        pl.semaphore_signal(sems.at[i, j], 3 * i + j + 1)
        pl.semaphore_wait(sems.at[i].at[j])
        o_ref[i, j] = left = pl.semaphore_read(sems.at[i, j])
        pl.semaphore_wait(sems.at[i, j], left)

    want = np.int32(range(6)).reshape(2, 3)
    got = pl.pallas_call(kernel, _like(want), out_specs=SMEM, scratch_shapes=[REGULAR((2, 3))])()
    np.testing.assert_array_equal(got, want)

  @harness.virtual_only
  def test_wait_without_decrement(self):
    def kernel(o_ref, sem):
      pl.semaphore_signal(sem, 2)
      pl.semaphore_wait(sem, 2, decrement=False)
      o_ref[0] = pl.semaphore_read(sem)

    call = pl.pallas_call(kernel, _like(np.int32([0])), scratch_shapes=[REGULAR])
    np.testing.assert_array_equal(call(), [2])

  @parameterized.parameters(1, 3)
  def test_one_kernel_starts_and_another_waits(self, rounds):
    def start(x_ref, _, o_ref, sem):
      pltpu.make_async_copy(x_ref, o_ref, sem).start()

    def finish(x_ref, o_ref, sem, _):
      pltpu.make_async_copy(x_ref, o_ref, sem).wait()

    def increment(_, x):
      x, y, sem = pl.pallas_call(
        start,
        (_like(x), _like(x), DMA(())),
        in_specs=[ANY],
        out_specs=(ANY, ANY, SEMAPHORE),
        input_output_aliases={0: 0},
      )(x)
      return 1 + pl.pallas_call(
        finish, _like(x), in_specs=[ANY, ANY, SEMAPHORE], out_specs=ANY, input_output_aliases={1: 0}
      )(x, y, sem)

    got = jax.jit(lambda x: jax.lax.fori_loop(0, rounds, increment, x))(X)
    np.testing.assert_array_equal(got, X + rounds)

  def test_semaphore_in_a_ref_passes_between_kernels(self):
    kernel = functools.partial(pl.kernel, mesh=releases.tensor_core_mesh("c", num_cores=1))

    @jax.jit
    def f(x):
      x_ref, o_ref = jax.new_ref(x), jax.empty_ref(_like(x))
      sem = jax.empty_ref(jax.ShapeDtypeStruct((2,), DMA(()).inner_aval.dtype), pltpu.SEMAPHORE)
      kernel(lambda: pltpu.make_async_copy(x_ref, o_ref, sem.at[1]).start())()
      kernel(lambda: pltpu.make_async_copy(x_ref, o_ref, sem.at[1]).wait())()
      return o_ref[...]

    np.testing.assert_array_equal(f(X), X)

  @releases.needs("pltpu.make_async_copy(_unsafe_no_write_effect)")
  def test_changes_that_jax_does_not_track_reach_the_next_kernel(self):
    kernel = functools.partial(pl.kernel, mesh=releases.tensor_core_mesh("c", num_cores=1))

    @jax.jit
    def f(x):
      x_ref, o_ref = jax.new_ref(x), jax.new_ref(jnp.zeros_like(x))
      sem = jax.empty_ref(REGULAR(()).inner_aval, pltpu.SEMAPHORE)
      kernel(lambda: pl.semaphore_signal(sem, 2))()

      # JAX may drop a kernel none of whose declared writes is read.
      @kernel(scratch_types=[DMA], compiler_params=pltpu.CompilerParams(has_side_effects=True))
      def copy(done):
        pl.semaphore_wait(sem, 2)
        unseen = pltpu.make_async_copy(x_ref, o_ref, done, _unsafe_no_write_effect=True)
        unseen.start()
        unseen.wait()

      copy()
      return o_ref[...]

    np.testing.assert_array_equal(f(X), X)


@harness.virtual_only
class ErrorTest(harness.TpuTestCase):
  def fails(self, pattern, kernel, *args, **options):
    with self.assertRaisesRegex(jax.errors.JaxRuntimeError, pattern):
      jax.block_until_ready(_in_hbm(kernel, X, *args, **options))

  def test_wait_for_more_than_was_copied(self):
    def kernel(x_ref, o_ref, sems):
      pltpu.async_copy(x_ref.at[:8], o_ref.at[:8], sems.at[1])
      pltpu.make_async_copy(x_ref, o_ref, sems.at[1]).wait()

    line = inspect.getsourcelines(kernel)[1] + 2
    pattern = rf"(?s)deadlock.*semaphore .*\[1\].*copies_test.py:{line}.*holds 4096, needs 16384"
    self.fails(pattern, kernel, scratch=[DMA((2,))])

  @parameterized.product(
    window=[(-1, 8), (25, 8), (0, 33), (0, -1)], side=["from", "to"], packed=[False, True]
  )
  def test_copy_out_of_bounds(self, window, side, packed):
    def kernel(start, size, x_ref, o_ref):
      if packed:
        x_ref = x_ref.bitcast(jnp.uint16).at[::2]
        o_ref = o_ref.bitcast(jnp.uint16).at[1::2]
      inside, outside = pl.ds(0, size[0]), pl.ds(start[0], size[0])
      src, dst = (outside, inside) if side == "from" else (inside, outside)
      pltpu.sync_copy(x_ref.at[src], o_ref.at[dst])

    self.fails("out of bounds", kernel, *window)

  def test_sizes_differ_at_run_time(self):
    def kernel(size, x_ref, o_ref):
      pltpu.sync_copy(x_ref.at[pl.ds(0, size[0])], o_ref.at[:16])

    self.fails("source has size 8, and its destination 16", kernel, 8)

  def test_shapes_differ(self):
    with self.assertRaisesRegex(ValueError, r"copies_test.py.*\(8, 128\).*\(32, 128\)"):
      _in_hbm(lambda x_ref, o_ref: pltpu.sync_copy(x_ref.at[:8], o_ref), X)

  def test_semaphore_index_out_of_bounds(self):
    def kernel(i, x_ref, o_ref, sems):
      pl.semaphore_signal(sems.at[i[0]])

    self.fails("out of bounds", kernel, 2, scratch=[REGULAR((2,))])


if __name__ == "__main__":
  absltest.main()
