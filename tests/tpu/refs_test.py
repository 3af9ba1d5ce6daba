"""Ref transforms, nested in any order, and refs that a kernel makes for itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness

_WIDTHS = {jnp.uint4: 4, jnp.int4: 4, jnp.int8: 8, jnp.uint16: 16, jnp.int32: 32, jnp.uint32: 32}


def _random(rng, shape, dtype):
  limits = jnp.iinfo(dtype)
  return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def _to_bits(x):
  """Each element as a trailing dimension of bits, the lowest first."""
  width = jax.dtypes.itemsize_bits(x.dtype)
  whole = x.view(f"uint{width}") if jnp.issubdtype(x.dtype, jnp.floating) else x
  return whole.astype(np.int64)[..., None] >> np.arange(width) & 1


def _from_bits(bits, dtype):
  return (bits << np.arange(bits.shape[-1])).sum(-1).astype(dtype)


def _repack(bits, width):
  """A TPU's bitcast: the bits of a column run on from each row to the next."""
  columns = np.swapaxes(bits, -2, -3)
  return np.swapaxes(columns.reshape(*columns.shape[:-2], -1, width), -2, -3)


def _random_transform(rng, shape, width):
  """A transform of a ref, given a zero known only at run time, and the same of an array of bits."""
  kind = rng.choice(
    ["index", "bitcast", "reshape", "transpose", "gather"], p=[0.3, 0.4] + [0.1] * 3
  )
  if kind == "bitcast" and len(shape) > 1:
    types = [t for t, bits in _WIDTHS.items() if shape[-2] * width % bits == 0]
    dtype = types[rng.integers(len(types))]
    return lambda ref, _: ref.bitcast(dtype), lambda x: _repack(x, _WIDTHS[dtype])
  if kind == "reshape":
    size = int(np.prod(shape))
    rows = int(rng.choice([n for n in range(1, 17) if size % n == 0]))
    return lambda ref, _: ref.reshape(rows, size // rows), lambda x: x.reshape(rows, -1, width)
  if kind == "transpose":
    order = [int(d) for d in rng.permutation(len(shape))]
    return lambda ref, _: ref.transpose(order), lambda x: x.transpose(*order, len(shape))
  if kind == "gather":
    count = shape[0]
    return lambda ref, _: ref.at[count - 1 - jnp.arange(count)], lambda x: x[::-1]
  dim, dynamic = int(rng.integers(len(shape))), int(rng.integers(2))
  whole, step = (slice(None),) * dim, int(rng.choice([1, 1, 2, 3, 4]))
  start = int(rng.integers(shape[dim]) * rng.integers(2))
  if len(shape) > 2 and rng.random() < 0.3:
    return lambda ref, zero: ref.at[*whole, start + zero * dynamic], lambda x: x[*whole, start]
  size = len(range(start, shape[dim], step))
  return (
    lambda ref, zero: ref.at[*whole, pl.ds(start + zero if dynamic else start, size, step)],
    lambda x: x[*whole, start::step],
  )


def _call(kernel, out, *args, **options):
  out = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), out)
  return pl.pallas_call(kernel, out, **options)(*args)


class TransformTest(harness.TpuTestCase):
  @parameterized.parameters(range(40))
  @harness.virtual_only
  def test_random_chain_reads_writes_and_copies(self, seed):
    rng = np.random.default_rng(seed)
    x = _random(rng, (2, 16, 6), list(_WIDTHS)[seed % len(_WIDTHS)])
    bits = _to_bits(x)
    places, chain = np.arange(bits.size).reshape(bits.shape), []
    for _ in range(4):
      of_ref, of_bits = _random_transform(rng, places.shape[:-1], places.shape[-1])
      places = of_bits(places)
      chain.append(of_ref)
    dtype = jnp.dtype(f"uint{places.shape[-1]}")
    new = _random(rng, places.shape[:-1], dtype)
    seen, updated = _from_bits(bits.ravel()[places], dtype), bits.copy()
    updated.ravel()[places] = _to_bits(new)
    updated = _from_bits(updated, x.dtype)

    def kernel(zero_ref, x_ref, new_ref, loaded, fetched, stored, sent):
      def view(ref):
        return functools.reduce(lambda r, f: f(r, zero_ref[0]), chain, ref).bitcast(dtype)

      stored[...] = sent[...] = x_ref[...]
      loaded[...] = view(x_ref)[...]
      view(stored)[...] = new_ref[...]
      pltpu.sync_copy((view(x_ref), new_ref), (fetched, view(sent)))

    want = seen, seen, updated, updated
    for got, expected in zip(_call(kernel, want, np.zeros(1, np.int32), x, new), want):
      np.testing.assert_array_equal(got, expected)

  def test_strided_rows_of_packed_heads(self):
    x = np.random.default_rng(0).normal(size=(4, 16, 4, 128)).astype(jnp.bfloat16)
    want = _from_bits(_repack(_to_bits(x.reshape(-1, 128)), 32), np.uint32)[1::2]

    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref.reshape(256, 128).bitcast(jnp.uint32)[1::2, :]

    np.testing.assert_array_equal(_call(kernel, want, x), want)

  def test_aligned_rows_of_a_narrower_type(self):
    x = _random(np.random.default_rng(0), (2, 16, 128), jnp.uint32)
    halves = _from_bits(_repack(_to_bits(x), 16), np.uint16).reshape(64, 128)

    def kernel(start_ref, x_ref, o_ref):
      rows = pl.ds(pl.multiple_of(start_ref[0], 16), 16)
      o_ref[...] = x_ref.bitcast(jnp.uint16).reshape(64, 128)[rows]

    in_specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
    call = functools.partial(_call, kernel, halves[:16], in_specs=in_specs)
    np.testing.assert_array_equal(call(np.int32([48]), x), halves[48:])
    if not harness.ON_HARDWARE:
      with self.assertRaisesRegex(jax.errors.JaxRuntimeError, "row 3 .* not aligned"):
        call(np.int32([3]), x).block_until_ready()

  def test_masked_store_to_narrower_type(self):
    rng = np.random.default_rng(0)
    x, new = _random(rng, (8, 128), jnp.uint32), _random(rng, (16, 128), jnp.uint16)

    def kernel(x_ref, new_ref, o_ref):
      o_ref[...] = x_ref[...]
      rows = jax.lax.broadcasted_iota(jnp.int32, new.shape, 0)
      pltpu.store(o_ref.bitcast(jnp.uint16), new_ref[...], mask=rows < 5)

    halves = _repack(_to_bits(x), 16).copy()
    halves[:5] = _to_bits(new)[:5]
    want = _from_bits(_repack(halves, 32), np.uint32)
    np.testing.assert_array_equal(_call(kernel, x, x, new), want)

  def test_stride_zero_repeats_a_row(self):
    x = np.arange(8 * 128, dtype=np.float32).reshape(8, 128)

    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[pl.ds(3, 8, stride=0), :]

    np.testing.assert_array_equal(_call(kernel, x, x), x[[3] * 8])

  @parameterized.named_parameters(
    ("adjacent", lambda i: (slice(None), i, i)),
    ("apart", lambda i: (i, slice(1, 3), i)),
    ("outer_product", lambda i: (i[:, None], i[None])),
    ("with_scalar", lambda i: (2, slice(None), i)),
  )
  @harness.virtual_only
  def test_indexes_as_numpy(self, index):
    x, picks = np.arange(120, dtype=np.int32).reshape(4, 5, 6), np.int32([3, 0, 3])

    def kernel(x_ref, picks_ref, o_ref, sums_ref):
      at = index(picks_ref[...])
      o_ref[...] = x_ref[at]
      sums_ref[...] = x_ref[...]
      jax.ref.addupdate(sums_ref, at, x_ref[at])

    picked, sums = x[index(picks)], x.copy()
    np.add.at(sums, index(picks), picked)
    jax.tree.map(
      np.testing.assert_array_equal, _call(kernel, (picked, x), x, picks), (picked, sums)
    )

  @harness.virtual_only
  def test_ref_as_indexer(self):
    x, picks = np.arange(40, dtype=np.int32).reshape(5, 8), np.int32([4, 1, 1, 0])

    def kernel(x_ref, picks_ref, o_ref):
      pltpu.sync_copy(x_ref.at[picks_ref.at[1:]], o_ref)

    np.testing.assert_array_equal(_call(kernel, x[:3], x, picks), x[picks[1:]])

  @harness.virtual_only
  def test_refs_of_keys(self):
    keys = jax.random.split(jax.random.key(0), (2, 3))

    def kernel(keys_ref, o_ref):
      o_ref[...] = keys_ref.transpose((1, 0)).reshape(6).at[1:5][...]

    want = keys.T.reshape(6)[1:5]
    np.testing.assert_array_equal(*map(jax.random.key_data, (_call(kernel, want, keys), want)))

  @releases.needs("pl.RefUnion")
  @harness.virtual_only
  def test_groups_of_a_union_share_memory_and_members_of_a_group_do_not(self):
    x = np.arange(8 * 128, dtype=np.float32).reshape(8, 128)

    def kernel(x_ref, sum_ref, stale_ref):
      def scoped(union):
        (a, b), wide = union
        pltpu.sync_copy(x_ref, a)
        b[...] = x_ref[...].astype(jnp.int32)
        sum_ref[...] = a[...] + b[...]
        wide[...] = jnp.zeros(wide.shape, wide.dtype)
        stale_ref[...] = a[...]

      pair = pltpu.VMEM(x.shape, x.dtype), pltpu.VMEM(x.shape, jnp.int32)
      pl.run_scoped(scoped, pl.RefUnion(pair, pltpu.VMEM((16, 128), jnp.bfloat16)))

    total, stale = pl.pallas_call(kernel, [jax.ShapeDtypeStruct(x.shape, x.dtype)] * 2)(x)
    np.testing.assert_array_equal(total, 2 * x)
    np.testing.assert_array_equal(stale, 0 * x)

  @releases.needs("pl.pad_ref")
  def test_padded_ref(self):
    x = np.arange(5 * 100, dtype=np.float32).reshape(5, 100)

    def kernel(x_ref, o_ref):
      pl.pad_ref(o_ref, (8, 128))[...] = pl.pad_ref(x_ref, (8, 128))[...] + 1

    np.testing.assert_array_equal(_call(kernel, x, x), x + 1)


class StateTest(harness.TpuTestCase):
  x = np.arange(8 * 128, dtype=np.float32).reshape(8, 128)

  @harness.virtual_only
  def test_run_state_inside_a_kernel(self):
    def kernel(x_ref, o_ref):
      def body(total):
        @pl.loop(0, 3)
        def _(_):
          total[...] += x_ref[...]

      o_ref[...] = pl.run_state(body)(jnp.ones_like(x_ref))

    np.testing.assert_array_equal(_call(kernel, self.x, self.x), 3 * self.x + 1)

  @harness.virtual_only
  def test_new_empty_and_frozen_refs(self):
    def kernel(x_ref, o_ref):
      a, b = jax.new_ref(x_ref[...]), pl.empty_ref_like(pltpu.VMEM(x_ref.shape, x_ref.dtype))
      b[...] = a[...] * 2
      a[0] = b[1]
      o_ref[...] = jax.freeze(a)

    np.testing.assert_array_equal(_call(kernel, self.x, self.x), [2 * self.x[1], *self.x[1:]])

  @harness.virtual_only
  def test_globals_are_distinct_and_last_across_steps(self):
    def kernel(o_ref):
      a, b = (pl.get_global(pltpu.SemaphoreType.REGULAR) for _ in range(2))
      pl.semaphore_signal(a)
      pl.semaphore_signal(b, 10)
      o_ref[pl.program_id(0)] = pl.semaphore_read(a) + pl.semaphore_read(b)

    np.testing.assert_array_equal(_call(kernel, np.int32([0] * 3), grid=3), [11, 22, 33])

  @releases.needs("pltpu.annotate")
  def test_hints_change_nothing(self):
    def kernel(x_ref, o_ref):
      pltpu.touch(x_ref)
      pl.delay(100)
      o_ref[...] = pltpu.annotate(x_ref, no_store=True)[...]

    np.testing.assert_array_equal(_call(kernel, self.x, self.x), self.x)

  @parameterized.parameters(pltpu.HBM, pltpu.VMEM)
  @releases.needs("pltpu.has_memory_space")
  def test_memory_space_constraint_shows_inside(self, space):
    def kernel(x_ref, o_ref):
      for i, candidate in enumerate((pltpu.HBM, pltpu.VMEM)):
        o_ref[i] = pltpu.has_memory_space(x_ref, candidate).astype(jnp.int32)

    @jax.jit
    def f(x):
      in_specs, out_specs = (
        [pl.BlockSpec(memory_space=pl.ANY)],
        pl.BlockSpec(memory_space=pltpu.SMEM),
      )
      x = pltpu.with_memory_space_constraint(x, space)
      return _call(kernel, np.int32([0, 0]), x, in_specs=in_specs, out_specs=out_specs)

    np.testing.assert_array_equal(f(self.x), [space == pltpu.HBM, space == pltpu.VMEM])

  @releases.needs("jax.new_ref(pin)")
  def test_pinned_ref(self):
    @jax.jit
    def f(x):
      ref = jax.new_ref(x, pin=True)

      @pl.kernel(
        mesh=releases.tensor_core_mesh("core", num_cores=1), scratch_types=[pltpu.VMEM.like(x)]
      )
      def double(buffer):
        pltpu.sync_copy(ref, buffer)
        buffer[...] *= 2
        pltpu.sync_copy(buffer, ref)

      double()
      return jax.freeze(ref)

    np.testing.assert_array_equal(f(self.x), 2 * self.x)


if __name__ == "__main__":
  absltest.main()
