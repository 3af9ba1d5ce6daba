"""SparseCore's copies: gathers, scatters, streams and pipelines."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from smalti.jaxlib_ext import call as runtime
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.tpu.subcores import DMA, SparseCoreTestCase, scalars, shaped, vectors, vmem

TABLE = np.arange(64 * 256, dtype=np.int32).reshape(64, 256)
IDS = np.random.default_rng(0).permutation(64).astype(np.int32)
_STREAMS = "plsc.SparseCorePushStreamWarning"


def _mine(count):
  return pl.ds(lax.axis_index(("core", "subcore")) * count, count)


def _gather(index, like, initial=None, add=False):
  """Each of four subcores copies `index(table_ref, ids)`, for its 16 ids, into its part."""

  def kernel(table_ref, ids_ref, o_ref, ids, rows):
    pltpu.sync_copy(ids_ref.at[_mine(16)], ids)
    if initial:
      pltpu.sync_copy(table_ref.at[_mine(16)], rows)
    pltpu.sync_copy(index(table_ref, ids), rows, add=add)
    pltpu.sync_copy(rows, o_ref.at[_mine(16)])

  scratch = [vmem(IDS[:16]), vmem(like[:16])]
  return pl.kernel(kernel, shaped(like), mesh=vectors(2, 2), scratch_types=scratch)


def _scatter(table, ids, subcores=2):
  count = len(ids) // (2 * subcores)

  def kernel(table_ref, ids_ref, o_ref, ids, rows):
    pltpu.sync_copy((ids_ref.at[_mine(count)], table_ref.at[_mine(count)]), (ids, rows))
    pltpu.sync_copy(rows, o_ref.at[ids])

  scratch = [vmem(ids[:count]), vmem(table[:count])]
  mesh = vectors(2, subcores)
  return pl.kernel(kernel, shaped(table), mesh=mesh, scratch_types=scratch)(table, ids)


class IndirectTest(SparseCoreTestCase):
  @parameterized.named_parameters(
    ("by_ref", TABLE, lambda t, i: t.at[i], TABLE[IDS]),
    ("by_vector", TABLE, lambda t, i: t.at[63 - i[...]], TABLE[63 - IDS]),
    ("by_view", TABLE, lambda t, i: t.at[i.at[pl.ds(0, 16)]], TABLE[IDS]),
    ("columns", TABLE, lambda t, i: t.at[i, pl.ds(128, 128)], TABLE[IDS, 128:]),
    ("of_view", np.stack([TABLE, -TABLE]), lambda t, i: t.at[1].at[i], -TABLE[IDS]),
    ("elements", TABLE[0], lambda t, i: t.at[i], IDS),
  )
  def test_gather(self, table, index, want):
    self.assert_gives(want, _gather(index, want), table, IDS)

  def test_gather_that_adds(self):
    call = _gather(lambda t, i: t.at[i], TABLE, initial=True, add=True)
    self.assert_gives(TABLE + TABLE[IDS], call, TABLE, IDS)

  def test_ignored_indices(self):
    ids = np.where(IDS % 3, IDS, -1)
    call = _gather(lambda t, i: t.at[plsc.Indices(i, ignored_value=-1)], TABLE, initial=True)
    self.assert_gives(np.where(ids[:, None] < 0, TABLE, TABLE[ids]), call, TABLE, ids)

  def test_list_of_dynamic_length(self):
    def kernel(table_ref, ids_ref, o_ref, ids, rows):
      pltpu.sync_copy((ids_ref, table_ref), (ids, rows))
      some = pl.ds(0, pl.multiple_of(8 + 16 * lax.axis_index("subcore") + 8, 8))
      pltpu.sync_copy(table_ref.at[ids.at[some]], rows.at[some])
      pltpu.sync_copy(rows, o_ref)

    call = pl.kernel(kernel, shaped(TABLE), mesh=vectors(), scratch_types=[vmem(IDS), vmem(TABLE)])
    self.assert_gives(np.concatenate([TABLE[IDS[:16]], TABLE[16:]]), call, TABLE, IDS)

  def test_scatter(self):
    self.assert_gives(TABLE[np.argsort(IDS)], _scatter, TABLE, IDS)

  def test_scatter_that_adds_to_shared_vmem(self):
    def kernel(table_ref, ids_ref, o_ref, ids, rows, sums):
      is_first = lax.axis_index("subcore") == 0
      pl.when(is_first)(lambda: pltpu.sync_copy(table_ref.at[:8], sums))
      pltpu.sync_copy((ids_ref.at[_mine(16)], table_ref.at[_mine(16)]), (ids, rows))
      plsc.subcore_barrier()
      pltpu.sync_copy(rows, sums.at[ids], add=True)
      plsc.subcore_barrier()
      pl.when(is_first)(lambda: pltpu.sync_copy(sums, o_ref.at[lax.axis_index("core")]))

    want = np.stack([TABLE[:8]] * 2)
    np.add.at(want, (np.arange(64) // 32, IDS % 8), TABLE)
    scratch = [vmem(IDS[:16]), vmem(TABLE[:16]), pltpu.VMEM_SHARED((8, 256), jnp.int32)]
    call = pl.kernel(kernel, shaped(want), mesh=vectors(2, 2), scratch_types=scratch)
    self.assert_gives(want, call, TABLE, IDS % 8)

  @releases.needs("pl.Indirect")
  def test_pipeline_with_indirect_blocks(self):
    def kernel(table_ref, ids_ref, o_ref, ids):
      def body(rows, out):
        @pl.loop(0, 16)
        def _(row):
          @plsc.parallel_loop(0, 256, 16)
          def _(column):
            out[row, pl.ds(column, 16)] = 2 * rows[row, pl.ds(column, 16)]

      pltpu.sync_copy(ids_ref, ids)
      pltpu.emit_pipeline(
        body,
        grid=(4,),
        in_specs=pl.BlockSpec((pl.Indirect(16), 256), lambda i: (ids[pl.ds(16 * i, 16)], 0)),
        out_specs=pl.BlockSpec((16, 256), lambda i: (i, 0)),
        core_axis_name="subcore",
        dimension_semantics=(pltpu.PARALLEL,),
      )(table_ref, o_ref)

    call = pl.kernel(kernel, shaped(TABLE), mesh=vectors(1, 2), scratch_types=[vmem(IDS)])
    self.assert_gives(2 * TABLE[IDS], call, TABLE, IDS)

  @harness.virtual_only
  def test_index_out_of_range(self):
    ids = np.where(np.arange(64) == 50, 64, IDS)
    call = _gather(lambda t, i: t.at[i], TABLE)
    self.assert_fails(r"out of bounds copy from.*64:65.*grid position \(1, 1\)", call, TABLE, ids)

  @harness.virtual_only
  def test_list_that_changes_in_flight(self):
    def kernel(table_ref, ids_ref, o_ref, ids, rows, done):
      pltpu.sync_copy(ids_ref.at[:16], ids)
      copy = pltpu.async_copy(table_ref.at[ids], rows, done)
      ids[...] = jnp.zeros(16, jnp.int32)
      copy.wait()
      pltpu.sync_copy(rows, o_ref)

    scratch = [vmem(IDS[:16]), vmem(TABLE[:16]), DMA]
    call = pl.kernel(kernel, shaped(TABLE[:16]), mesh=vectors(), scratch_types=scratch)
    self.assert_fails("race.*`ids`.*in flight", call, TABLE, IDS, sanitize=True)


class StreamsTest(SparseCoreTestCase):
  def push(self, wait):
    def kernel(table_ref, o_ref, rows, read):
      for part in pl.ds(0, 32), pl.ds(32, 32):
        pltpu.sync_copy(table_ref.at[part], rows)
        wait(rows, o_ref.at[part], read)
      pltpu.make_async_copy(rows, o_ref.at[part], None).wait_write()

    return pl.kernel(kernel, shaped(TABLE), mesh=vectors(), scratch_types=[vmem(TABLE[:32]), DMA])

  @parameterized.parameters(
    lambda src, dst, _: pltpu.async_copy(src, dst, None).wait(),
    lambda src, dst, _: pltpu.async_copy(src, dst, None).wait_read(),
    lambda src, dst, read: pltpu.async_copy(src, dst, None, src_sem=read).wait_read(),
  )
  @releases.needs(_STREAMS)
  def test_push_with_no_semaphore(self, wait):
    self.assert_gives(TABLE, self.push(wait), TABLE)

  @harness.virtual_only
  @releases.needs(_STREAMS)
  def test_source_reused_too_soon(self):
    call = self.push(lambda src, dst, _: pltpu.async_copy(src, dst, None))
    self.assert_fails("race.*`rows`.*in flight", call, TABLE, sanitize=True)

  @harness.virtual_only
  @releases.needs(_STREAMS)
  def test_push_that_nothing_waits_for(self):
    def kernel(table_ref, o_ref, rows):
      pltpu.sync_copy(table_ref, rows)
      pltpu.async_copy(rows, o_ref, None)

    call = pl.kernel(kernel, shaped(TABLE), mesh=vectors(), scratch_types=[vmem(TABLE)])
    self.assert_fails("in flight at the end.*copies_test.py", call, TABLE, sanitize=True)

  def test_scalar_subcores(self):
    def kernel(x_ref, o_ref, x):
      core = lax.axis_index("core")
      pltpu.sync_copy(x_ref.at[core], x)

      @pl.loop(1, 256)
      def _(i):
        x[i] += x[i - 1]

      pltpu.sync_copy(x, o_ref.at[core])

    scratch = [pltpu.SMEM((256,), jnp.int32)]
    call = pl.kernel(kernel, shaped(TABLE[:2]), mesh=scalars(2), scratch_types=scratch)
    self.assert_gives(TABLE[:2].cumsum(1), call, TABLE[:2])


@harness.virtual_only
class ThreadsTest(SparseCoreTestCase):
  @parameterized.parameters(True, False)
  def test_scatter_gives_what_one_thread_does(self, unique):
    rng, table = np.random.default_rng(0), np.arange(1 << 22, dtype=np.int32).reshape(-1, 512)
    ids = rng.permutation(len(table)).astype(np.int32)
    if not unique:
      ids[256::256] = ids[255:-1:256]  # Each subcore starts where the one before ends.
    want = np.full_like(table, np.iinfo(np.int32).max)
    for row, index in enumerate(ids):
      want[index] = table[row]
    call = jax.jit(functools.partial(_scatter, subcores=16))
    self.addCleanup(runtime.set_max_threads, None)
    for threads in 1, 4, 4, 4:
      runtime.set_max_threads(threads)
      np.testing.assert_array_equal(call(table, ids), want)

  def test_update_in_place_is_not_repeated(self):
    def kernel(counts_ref, o_ref, rows):
      pltpu.sync_copy(counts_ref.at[_mine(256)], rows)
      rows[...] += 1
      pltpu.sync_copy(rows, counts_ref.at[_mine(256)])
      pltpu.sync_copy(rows, o_ref)

    def call(counts):
      like, ref = counts[:256], jax.new_ref(counts)
      last = pl.kernel(kernel, shaped(like), mesh=vectors(2, 16), scratch_types=[vmem(like)])(ref)
      return ref[...], last

    self.addCleanup(runtime.set_max_threads, None)
    runtime.set_max_threads(4)
    counts = np.arange(1 << 21, dtype=np.int32).reshape(-1, 256)
    updated, last = jax.jit(call)(counts)
    np.testing.assert_array_equal(updated, counts + 1)
    np.testing.assert_array_equal(last, counts[-256:] + 1)

  def test_subcores_that_scatter_to_one_row(self):
    race = "race at.*`o_ref` by subcore 0 of core 1.*`o_ref` by subcore . of core 0"
    self.assert_fails(race, _scatter, TABLE, np.arange(64, dtype=np.int32) % 32, sanitize=True)


if __name__ == "__main__":
  absltest.main()
