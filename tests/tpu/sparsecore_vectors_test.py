"""A vector subcore's loads, stores, scans and loops, against NumPy."""

import collections
import contextlib
import io

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.tpu.subcores import SparseCoreTestCase, in_vmem

_POISON = np.iinfo(np.int32).max


def _integers(seed, shape, high=50, dtype=np.int32):
  low = 0 if dtype is np.uint32 else -high
  return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def _indices(seed, count, size):
  return np.random.default_rng(seed).integers(0, size, count, np.int32)


class SixteenLanesTest(SparseCoreTestCase):
  def setUp(self):
    super().setUp()
    self.mask = _indices(7, self.lanes, 2)
    self.mask[:2] = 0
    self.chosen = self.mask == 1

  def assert_computes(self, want, function, *args):
    """`function` takes the vectors `args` and then the mask, and gives a sequence of vectors."""

    def body(*refs):
      *xs, mask = (ref[...] for ref in refs[: len(args) + 1])
      for ref, x in zip(refs[len(args) + 1 :], function(*xs, mask == 1), strict=True):
        ref[...] = x.astype(ref.dtype)

    self.assert_gives(want, in_vmem(body, want), *args, self.mask)

  def test_gathers(self):
    x = _integers(0, (8, 128), dtype=np.float32)
    rows, columns = _indices(1, self.lanes, 8), _indices(2, self.lanes, 64)

    def body(x_ref, rows_ref, columns_ref, mask_ref, whole, of_view, masked):
      i, j, mask = rows_ref[...], columns_ref[...], mask_ref[...] == 1
      whole[...] = plsc.load_gather(x_ref, [i, j])
      of_view[...] = plsc.load_gather(x_ref.at[3, pl.ds(64, 64)], [j])
      far = jnp.where(mask, i, 1000)  # A lane that is not set may have any index.
      masked[...] = jnp.where(mask, plsc.load_gather(x_ref, [far, j], mask=mask), -1)

    want = [x[rows, columns], x[3, 64 + columns], np.where(self.chosen, x[rows, columns], -1)]
    self.assert_gives(want, in_vmem(body, want), x, rows, columns, self.mask)

  def test_scatters(self):
    x, order = _integers(0, self.lanes), np.random.default_rng(1).permutation(self.lanes)
    order, bins = order.astype(np.int32), _indices(2, self.lanes, 3)

    def body(x_ref, order_ref, bins_ref, mask_ref, moved, some, sums):
      x, mask = x_ref[...], mask_ref[...] == 1
      plsc.store_scatter(moved, [order_ref[...]], x)
      some[...] = sums[...] = jnp.ones_like(x)
      plsc.store_scatter(some, [jnp.where(mask, order_ref[...], -9)], x, mask=mask)
      plsc.addupdate_scatter(sums, [bins_ref[...]], x)
      plsc.addupdate_scatter(sums, [bins_ref[...] + 1], x, mask=mask)

    moved, some, sums = want = [np.ones_like(x) for _ in range(3)]
    moved[order], some[order[self.chosen]] = x, x[self.chosen]
    np.add.at(sums, bins, x)
    np.add.at(sums, bins[self.chosen] + 1, x[self.chosen])
    self.assert_gives(want, in_vmem(body, want), x, order, bins, self.mask)

  def test_compressed_and_expanded(self):
    x, count = _integers(0, self.lanes, dtype=np.float32), self.chosen.sum()

    def body(x_ref, mask_ref, stored, added, expanded):
      x, mask = x_ref[...], mask_ref[...] == 1
      stored[...] = added[...] = jnp.ones_like(x)
      plsc.store_compressed(stored.at[...], x, mask=mask)
      plsc.addupdate_compressed(added.at[...], x, mask=mask)
      plsc.addupdate(added.at[...], x)
      expanded[...] = jnp.where(mask, plsc.load_expanded(x_ref.at[...], mask=mask), 1)

    stored, added, expanded = want = [np.ones_like(x), 1 + x, np.ones_like(x)]
    stored[:count], expanded[self.chosen] = x[self.chosen], x[:count]
    added[:count] += x[self.chosen]
    self.assert_gives(want, in_vmem(body, want), x, self.mask)

  @parameterized.parameters(np.int32, np.uint32, np.float32)
  def test_scans(self, dtype):
    x = _integers(0, self.lanes, dtype=dtype)

    def scans(x, mask):
      reductions = jnp.full(x.shape, x.sum() + x.max() + x.min())
      masked = plsc.cumsum(x, mask=mask), plsc.cummax(x, mask=mask)
      return jnp.cumsum(x), plsc.cumsum(x), plsc.cummax(x), *masked, reductions

    seen = [x[: i + 1][self.chosen[: i + 1]] for i in range(self.lanes)]
    want = [
      *(np.cumsum(x), np.cumsum(x), np.maximum.accumulate(x)),
      [s.sum() for s in seen],
      [s.max() if s.size else own for s, own in zip(seen, x)],
      np.full(x.shape, x.sum() + x.max() + x.min()),
    ]
    self.assert_computes([np.asarray(y, dtype) for y in want], scans, x)

  def test_counts(self):
    x = _integers(0, self.lanes, high=2)

    def counts(x, mask):
      none = mask & (x > 9)
      totals = [plsc.all_reduce_population_count(mask), *map(plsc.all_reduce_ffs, (mask, none))]
      return *plsc.scan_count(x, mask), *totals

    seen, running, last = collections.Counter(), [], {}
    for lane, (value, is_set) in enumerate(zip(x, self.chosen)):
      if is_set:
        seen[value] += 1
        last[value] = lane
      running.append(seen[value] if is_set else 1)
    totals = self.chosen.sum(), self.chosen.argmax(), self.lanes
    want = [running, np.isin(range(self.lanes), list(last.values()))]
    want += [np.full(self.lanes, n) for n in totals]
    self.assert_computes([np.asarray(y, np.int32) for y in want], counts, x)

  @parameterized.parameters((np.int32, True), (np.uint32, True), (np.float32, False))
  def test_sorts(self, dtype, descending):
    keys, lane = _integers(0, self.lanes, 4, dtype), np.arange(self.lanes, dtype=np.int32)

    def sorts(keys, lane, mask):
      plain = plsc.sort_key_val(keys, lane, descending=descending)
      masked = plsc.sort_key_val(keys, lane, mask=mask, descending=descending)
      return *plain, *masked, jnp.flip(lax.sort(keys))

    rank = keys.astype(np.int64) * (-1 if descending else 1)
    plain, masked = (np.argsort(r, kind="stable") for r in (rank, np.where(self.chosen, rank, 99)))
    want = [keys[plain], lane[plain], keys[masked], lane[masked], self.mask[masked]]
    self.assert_computes([*want, np.sort(keys)[::-1]], sorts, keys, lane)

  def test_packing(self):
    a, b = np.random.default_rng(0).standard_normal((2, self.lanes), np.float32)
    i = _integers(1, self.lanes, 30_000)

    def packing(a, b, i, _):
      interleaved = {"format": plsc.PackFormat.INTERLEAVED}
      compressed = {"format": plsc.PackFormat.COMPRESSED}
      packed = plsc.pack(a, b, **interleaved)
      by_dim = releases.has("pltpu.bitcast(dim)")
      words = (
        pltpu.bitcast(packed, jnp.int32, dim=-1) if by_dim else plsc.bitcast(packed, jnp.int32)
      )
      integers = plsc.unpack(plsc.pack(i, -i, **compressed), **compressed)
      return words, *plsc.unpack(packed, **interleaved), *integers

    halves = np.stack([a, b], 1).astype(jnp.bfloat16)
    want = [halves.view(np.int32)[:, 0], *halves.astype(np.float32).T, i, -i]
    self.assert_computes(want, packing, a, b, i)

  def test_parallel_loop(self):
    n, x = self.lanes, _integers(0, 8 * self.lanes)

    def body(x_ref, stop_ref, o_ref, total_ref):
      o_ref[pl.ds(0, n)] = total = jnp.zeros(n, jnp.int32)

      @plsc.parallel_loop(n, stop_ref[...][0], n, unroll=2, carry=(total, jnp.int32(1)))
      def last(i, carry):
        total, count = carry
        o_ref[pl.ds(i, n)] = x_ref[pl.ds(i, n)] * count
        return total + x_ref[pl.ds(i, n)], count + 1

      total_ref[...] = last[0] + last[1]

    rows = x.reshape(8, n)
    want = [(rows * np.arange(8, dtype=np.int32)[:, None]).ravel(), rows[1:].sum(0, np.int32) + 8]
    self.assert_gives(want, in_vmem(body, want), x, np.full(n, 7 * n + 1, np.int32))


class EightLanesTest(SixteenLanesTest):
  chip = "tpu-v6e"


@harness.virtual_only
class MistakesTest(SparseCoreTestCase):
  X = np.arange(16, dtype=np.int32)

  @parameterized.parameters(
    lambda ref, mask: plsc.load_expanded(ref.at[...], mask=mask),
    lambda ref, mask: plsc.load_gather(ref, [ref[...]], mask=mask),
  )
  def test_lanes_that_are_not_loaded_are_poison(self, load):
    def body(x_ref, o_ref):
      o_ref[...] = load(x_ref, x_ref[...] < 5)

    call = in_vmem(body, self.X)
    np.testing.assert_array_equal(call(self.X), np.where(self.X < 5, self.X, _POISON))
    self.assert_fails("mask leaves out", call, self.X, sanitize=True)

  def test_indices_out_of_range(self):
    def gather(x_ref, o_ref):
      o_ref[...] = plsc.load_gather(x_ref, [x_ref[...] + 1])

    def scatter(x_ref, o_ref):
      plsc.store_scatter(o_ref, [x_ref[...] + 1], x_ref[...])

    np.testing.assert_array_equal(in_vmem(gather, self.X)(self.X), [*range(1, 16), _POISON])
    self.assert_fails("out of bounds", in_vmem(gather, self.X), self.X, sanitize=True)
    where = r"out of bounds write.*vectors_test.py.*grid position \(0, 0\)"
    self.assert_fails(where, in_vmem(scatter, self.X), self.X)

  def test_steps_of_a_parallel_loop_that_overlap(self):
    def overlapping(x_ref, o_ref):
      @plsc.parallel_loop(0, 24, 8)
      def _(i):
        o_ref[pl.ds(i, 16)] = x_ref[...]

    def accumulating(x_ref, o_ref):
      o_ref[...] = x_ref[...]

      @plsc.parallel_loop(0, 3)
      def _(i):
        o_ref[...] += i

    def atomic(x_ref, o_ref):
      o_ref[...] = x_ref[...]

      @plsc.parallel_loop(0, 3)
      def _(i):
        plsc.addupdate(o_ref.at[...], x_ref[...])

    steps = "race at element.*step 1 of a `parallel_loop`.*step 0 of"
    self.assert_fails(steps, in_vmem(overlapping, np.tile(self.X, 2)), self.X, sanitize=True)
    self.assert_fails(steps, in_vmem(accumulating, self.X), self.X, sanitize=True)
    self.assert_gives(4 * self.X, in_vmem(atomic, self.X), self.X)

  def test_step_that_is_not_positive(self):
    def body(x_ref, o_ref):
      plsc.parallel_loop(0, 4, x_ref[...][0])(lambda i: plsc.addupdate(o_ref.at[...], x_ref[...]))

    self.assert_fails("step 0 of a `parallel_loop`", in_vmem(body, self.X), self.X)

  def test_printing_a_ref(self):
    def body(x_ref, o_ref):
      pl.debug_print("x:", x_ref)
      o_ref[...] = x_ref[...]

    with contextlib.redirect_stdout(io.StringIO()) as printed:
      jax.block_until_ready(in_vmem(body, self.X)(self.X))
    self.assertEqual(printed.getvalue(), f"x: [{' '.join(map(str, self.X))}]\n")


if __name__ == "__main__":
  absltest.main()
