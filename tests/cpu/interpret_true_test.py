"""A call that passes `interpret=True` gives what JAX's interpreter of that name gives."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.tests.kernels import assert_same, like, ramp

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
  def test_swap(self, name):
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


if __name__ == "__main__":
  absltest.main()
