"""A call that passes `interpret=True` gives what JAX's interpreter of that name gives."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests.kernels import assert_same, like, ramp

pltriton = releases.Module("pltriton")

X = ramp(8, 4) + 1
STARTS = np.int32([-20, -9, -8, -3, -1, 0, 5, 6, 7, 8, 20])
PICKS = np.int32([2, -1, -8, -9, 11, 4])


def compare(make_call, *args):
  """The call is made twice, so that neither side can meet the other's trace."""
  want = jax.jit(make_call())(*args)
  with smalti.enabled("tpu-v5e"):
    compiled = jax.jit(make_call()).lower(*args)
    assert "smalti" in compiled.as_text()
    assert_same(compiled.compile()(*args), want)


# Each takes a ref like `X`, a run-time integer, and a run-time array like `PICKS`.
WINDOWS = {
  "row": lambda ref, i, picks: ref.at[i],
  "element": lambda ref, i, picks: ref.at[i, i],
  "constant": lambda ref, i, picks: ref.at[-1, -9],
  "slice": lambda ref, i, picks: ref.at[pl.ds(i, 3)],
  "strided": lambda ref, i, picks: ref.at[pl.ds(i, 3, 3), :],
  "nested": lambda ref, i, picks: ref.at[pl.ds(i, 5)].at[pl.ds(i - 4, 2)],
  "reshaped": lambda ref, i, picks: ref.reshape(16, 2).at[pl.ds(2 * i, 3)],
  "array": lambda ref, i, picks: ref.at[picks + i],
  "array_and_slice": lambda ref, i, picks: ref.at[picks, pl.ds(i, 2)],
}


class IndexingTest(parameterized.TestCase):
  def compare_at_each_start(self, body):
    """`body(ref, i, picks)` may change `ref`, which starts as `X`, and returns an array."""

    def kernel(starts, picks, x_ref, changed, returned):
      changed[...] = x_ref[...]
      found = body(changed, starts[pl.program_id(0)], picks[...]).reshape(-1)
      returned[...] = jnp.pad(found, (0, returned.size - found.size))

    outs = like([ramp(len(STARTS), *X.shape), ramp(len(STARTS), 32)])
    specs = [pl.BlockSpec((None, 8, 4), lambda i: (i, 0, 0))]
    specs += [pl.BlockSpec((None, 32), lambda i: (i, 0))]
    options = {"grid": len(STARTS), "out_specs": specs, "interpret": True}
    compare(lambda: pl.pallas_call(kernel, outs, **options), STARTS, PICKS, X)

  @parameterized.parameters(*WINDOWS)
  @releases.skip_if_jax_raises("Unsupported transform: ReshapeTransform")
  def test_swap(self, name):
    if name == "nested":
      window = lambda x, i: jax.lax.dynamic_slice_in_dim(x, i, len(x) - 3)
      twice = lambda x, i: window(window(x, i), i - 7)
      differ = not np.array_equal(jax.jit(twice)(X, 7), twice(X, 7))
      releases.skip_if_jax_has_fault(differ, "XLA merges two slices without clamping the first")

    def body(*args):
      window = WINDOWS[name](*args)
      return jax.ref.swap(window, ..., -window[...] - 100)

    self.compare_at_each_start(body)

  @parameterized.parameters("slice", "array")
  def test_addupdate(self, name):
    def body(ref, *args):
      window = WINDOWS[name](ref, *args)
      jax.ref.addupdate(window, ..., jnp.full(window.shape, 100.0))
      return ref[0]

    self.compare_at_each_start(body)

  def test_a_masked_store_drops_its_overhang(self):
    def body(ref, i, _):
      pltpu.store(ref.at[pl.ds(i, 3), :], jnp.full((3, 4), -1.0), mask=ref[:3] > 5)
      return ref[0]

    self.compare_at_each_start(body)

  @parameterized.product(other=(None, 0.5), nested=(False, True))
  def test_a_masked_load_overhangs(self, other, nested):
    def body(ref, i, _):
      window = (ref.at[1:7] if nested else ref).at[pl.ds(i, 3), :]
      return pltriton.load(window, mask=ref[:3] > 2, other=other)

    self.compare_at_each_start(body)

  def test_a_copy_is_clamped(self):
    def body(ref, i, _):
      def move(buffer):
        pltpu.sync_copy(ref.at[pl.ds(i, 2)], buffer)
        pltpu.sync_copy(buffer, ref.at[pl.ds(3 - i, 2)])

      pl.run_scoped(move, pltpu.VMEM((2, 4), X.dtype))
      return ref[0]

    self.compare_at_each_start(body)

  def test_the_sanitizer_still_reports_what_would_be_clamped(self):
    def kernel(at, x_ref, o_ref):
      o_ref[...] = x_ref[at[0]]

    with smalti.enabled(sanitize=True):
      call = pl.pallas_call(kernel, like(X[0]), interpret=True)
      assert_same(call(np.int32([-1]), X), X[-1])
      with self.assertRaisesRegex(Exception, "out of bounds"):
        call(np.int32([8]), X).block_until_ready()


def _rows(index_map, size=4):
  return pl.BlockSpec((size, 4), lambda *ids: (index_map(*ids), 0))


def _add_through(*written):
  """A kernel that adds to some of an input and its aliased output, and records what both hold."""

  def kernel(x_ref, o_ref, seen):
    for which in written:
      ref = (x_ref, o_ref)[which]
      ref[...] = jnp.nan_to_num(ref[...]) + 10 ** (2 + which)
    seen[0], seen[1] = x_ref[:4], o_ref[:4]

  return kernel


class BlocksTest(parameterized.TestCase):
  @parameterized.parameters("float32", "float4_e2m1fn", "int32", "int16", "uint8", "bool")
  def test_new_memory(self, dtype):
    def kernel(x_ref, padded, found, half, scratch):
      padded[...] = x_ref[...]
      found[:2] = scratch[:2]
      found[2:] = pl.run_scoped(lambda ref: ref[...], pltpu.VMEM((2, 4), dtype))
      half[:2] = x_ref[:2]

    x, rows = X[:7].astype(dtype), _rows(lambda i: i)
    options = {"grid": 2, "in_specs": [rows], "out_specs": [rows] * 3, "interpret": True}
    outs, scratch = [jax.ShapeDtypeStruct((12, 4), dtype)] * 3, [pltpu.VMEM((4, 4), dtype)]
    compare(lambda: pl.pallas_call(kernel, outs, scratch_shapes=scratch, **options), x)

  @parameterized.parameters(3, None, pl.Element(3), pl.Element(3, (2, 1)))
  def test_a_block_index_is_clamped(self, size):
    def kernel(starts, x_ref, moved, each):
      each[...] = x_ref[...]
      moved[...] = x_ref[...] + pl.program_id(0)

    spec = pl.BlockSpec((size, 4), lambda i, starts: (starts[i], 0))
    rest = (4,) if size is None else (3, 4)
    each = pl.BlockSpec((None, *rest), lambda i, _: (i, *[0] * len(rest)))
    grid = pltpu.PrefetchScalarGridSpec(1, (len(STARTS),), [spec], [spec, each])
    outs = like([X, ramp(len(STARTS), *rest)])
    compare(lambda: pl.pallas_call(kernel, outs, grid_spec=grid, interpret=True), STARTS, X)

  @parameterized.product(
    written=((), (0,), (1,), (0, 1)),
    spec=(_rows(lambda i: i % 2), _rows(lambda i: i // 2), pl.BlockSpec(memory_space=pl.ANY)),
  )
  def test_aliased(self, written, spec):
    seen = pl.BlockSpec((None, 2, 4, 4), lambda i: (i, 0, 0, 0))
    options = {"grid": 4, "in_specs": [spec], "out_specs": [spec, seen], "interpret": True}
    options["input_output_aliases"] = {0: 0}
    outs = like([X[:7], ramp(4, 2, 4, 4)])
    compare(lambda: pl.pallas_call(_add_through(*written), outs, **options), X[:7])

  def test_an_input_keeps_what_is_written_to_it_and_the_caller_does_not_see_it(self):
    def kernel(x_ref, o_ref):
      x_ref[...] = jnp.nan_to_num(x_ref[...]) + 100
      o_ref[...] = x_ref[...]

    options = {"in_specs": [_rows(lambda i: i % 2)], "out_specs": _rows(lambda i: i)}
    x = jnp.array(X[:7])
    compare(lambda: pl.pallas_call(kernel, like(ramp(16, 4)), grid=4, interpret=True, **options), x)
    assert_same(x, X[:7])

  def test_an_empty_ref_holds_zeros(self):
    def kernel(o_ref):
      o_ref[...] = jax.empty_ref(like(X))[...]

    compare(lambda: pl.pallas_call(kernel, like(X), interpret=True))

  def test_writes_to_prefetched_scalars_last_for_one_step(self):
    def kernel(count, o_ref):
      count[0] += 1
      o_ref[...] = jnp.full(o_ref.shape, count[0], X.dtype)

    grid = pltpu.PrefetchScalarGridSpec(1, (2,), out_specs=_rows(lambda i, _: i))
    compare(lambda: pl.pallas_call(kernel, like(X), grid_spec=grid, interpret=True), PICKS)


if __name__ == "__main__":
  absltest.main()
