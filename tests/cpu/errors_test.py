"""What a faulty kernel is told, and that the process is none the worse for it."""

import inspect

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import smalti
from smalti.tests import harness
from smalti.tests.kernels import assert_equal, like, ramp

_mystery_p = jax.extend.core.Primitive("mystery")
_mystery_p.def_abstract_eval(lambda x: x)

# Once a jitted function has succeeded, JAX's fast path reports its failures as ValueError.
_RUN_TIME_ERRORS = jax.errors.JaxRuntimeError, ValueError
_X = ramp(24, 16)
_ROWS = pl.BlockSpec((8, 16), lambda i, _: (i, 0))


def _ones(*shape):
  return jnp.ones(shape, np.float32)


def _place(function, text=""):
  """The file and line in `function` where `text` first stands."""
  lines, first = inspect.getsourcelines(function)
  return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def _call(kernel, source=_ROWS, target=_ROWS, **options):
  """A function of three indices, one for each step, and `_X`."""
  spec = pltpu.PrefetchScalarGridSpec(1, (3,), [source], target, **options)
  call = jax.jit(pl.pallas_call(kernel, like(_X), grid_spec=spec))
  return lambda *indices: np.asarray(call(np.int32(indices), _X))


# Each writes to a ref of shape (8, 16): in range if `i` is 0, and not if it is 7.
_WRITES = {
  "row": lambda ref, i: jax.ref.set(ref, i + 1, _ones(16)),
  "element": lambda ref, i: jax.ref.set(ref, (0, i + 9), 1.0),
  "before_the_start": lambda ref, i: jax.ref.set(ref, pl.ds(-i, 2), _ones(2, 16)),
  "into_the_next_row": lambda ref, i: jax.ref.set(ref, (0, pl.ds(i, 10)), _ones(10)),
  "strided": lambda ref, i: jax.ref.set(ref, pl.ds(i // 7 + 1, 3, 3), _ones(3, 16)),
  "far": lambda ref, i: jax.ref.set(ref, i * 2**28, _ones(16)),
  "add_update": lambda ref, i: jax.ref.addupdate(ref, i + 1, _ones(16)),
  "masked": lambda ref, i: pltpu.store(ref.at[pl.ds(i, 2)], _ones(2, 16), mask=_ones(2, 16) > 0),
  "scatter": lambda ref, i: jax.ref.set(ref, jnp.arange(2) + i, _ones(2, 16)),
  "beyond_a_view": lambda ref, i: jax.ref.set(ref.at[:4], i, _ones(16)),
  "a_view_beyond": lambda ref, i: jax.ref.set(ref.at[pl.ds(i, 4)], 1, _ones(16)),
  "reshaped": lambda ref, i: jax.ref.set(ref.reshape(32, 4), (0, i), 1.0),
  "reshaped_part": lambda ref, i: jax.ref.set(ref.at[:, :4].reshape(16, 2), (0, i), 1.0),
}


class ErrorTest(harness.TpuTestCase):
  def assertFails(self, call, *parts, error=_RUN_TIME_ERRORS):
    with self.assertRaises(error) as raised:
      call()
    for part in parts:
      self.assertIn(part, str(raised.exception))

  def test_unknown_primitive(self):
    def strange(_, x_ref, o_ref):
      o_ref[...] = _mystery_p.bind(x_ref[...])

    def plain(_, x_ref, o_ref):
      o_ref[...] = x_ref[...]

    parts = "`mystery` (f32[8,16]) -> (f32[8,16])", _place(strange, "bind")
    self.assertFails(lambda: _call(strange)(0, 0, 0), *parts, error=smalti.UnsupportedError)
    assert_equal(_call(plain)(0, 0, 0), _X)

  def test_out_of_range_write_says_what_and_where(self):
    def shifty(rows_ref, x_ref, o_ref):
      o_ref[...] = x_ref[...]
      o_ref[pl.ds(rows_ref[pl.program_id(0)], 2)] = -x_ref[:2]

    call = _call(shifty)
    self.assertFails(
      lambda: call(0, 7, 0),
      "out of bounds write to `o_ref`: [7:9, 0:16] of shape (8, 16)",
      f"in kernel `shifty` at {_place(shifty, 'pl.ds')}, grid position (1)",
    )
    assert_equal(call(0, 0, 0), np.where(np.arange(24)[:, None] % 8 < 2, -_X, _X))

  @parameterized.named_parameters(_WRITES.items())
  def test_each_kind_of_write_is_checked(self, write):
    def kernel(indices_ref, x_ref, o_ref, spare_ref):
      write(spare_ref, indices_ref[pl.program_id(0)])
      o_ref[...] = x_ref[...]

    call = _call(kernel, scratch_shapes=[pltpu.VMEM((8, 16), np.float32)])
    parts = "out of bounds write to", "`spare_ref`", _place(write), "grid position (2)"
    self.assertFails(lambda: call(0, 0, 7), *parts)
    assert_equal(call(0, 0, 0), _X)

  def test_a_write_in_a_branch_not_taken_is_no_error(self):
    def kernel(indices_ref, x_ref, o_ref):
      o_ref[...] = x_ref[...]

      @pl.when(indices_ref[0] > 0)
      def _():
        o_ref[pl.ds(jnp.int32(8), 1)] = x_ref[:1]

    call = _call(kernel)
    assert_equal(call(0, 0, 0), _X)
    self.assertFails(lambda: call(1, 0, 0), "out of bounds write to `o_ref`: [8:9, 0:16]")

  @parameterized.product(side=("source", "target"), index=(3, -1, 2**28))
  def test_out_of_range_block_index(self, side, index):
    def mover(_, source_ref, target_ref):
      target_ref[...] = source_ref[...]

    def chosen(i, indices_ref):
      return indices_ref[i], 0

    call = _call(mover, **{side: pl.BlockSpec((8, 16), chosen)})
    self.assertFails(
      lambda: call(0, index, 2),
      f"out of bounds block index for `{side}_ref`",
      f"[{8 * index}, 0] in an array of shape (24, 16)",
      f"in kernel `mover` at {_place(chosen)}, grid position (1)",
    )
    assert_equal(call(0, 1, 2), _X)

  def test_a_squeezed_dimension_of_an_empty_array_has_no_block(self):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...]

    spec = pl.BlockSpec((None,), lambda i: (0,))
    call = pl.pallas_call(kernel, like(ramp(1)), grid=1, in_specs=[spec], out_specs=spec)
    self.assertFails(lambda: np.asarray(call(ramp(0))), "out of bounds block index for `x_ref`")

  @parameterized.parameters(
    (0, "prefetched scalar 0"), (1, "input 0"), (2, "output 0"), (3, "scratch 0")
  )
  def test_refs_without_names_go_by_their_role(self, position, name):
    def kernel(*refs):
      refs[position][refs[0][0]] = refs[position][0]

    call = _call(kernel, scratch_shapes=[pltpu.VMEM((8,), np.float32)])
    self.assertFails(lambda: call(8, 0, 0), f"out of bounds write to `{name}`")

  def test_an_error_on_one_thread_ends_the_call(self):
    def kernel(bad_ref, o_ref):
      o_ref[...] = jnp.ones_like(o_ref)
      o_ref[jnp.where(pl.program_id(0) == bad_ref[0], 256, 0)] = _ones(512)

    rows = pl.BlockSpec((256, 512), lambda i, _: (i, 0))
    spec = pltpu.PrefetchScalarGridSpec(1, (32,), [], rows)
    call = jax.jit(pl.pallas_call(kernel, like(ramp(8192, 512)), grid_spec=spec))
    self.assertFails(lambda: np.asarray(call(np.int32([21]))), "grid position (21)")
    self.assertEqual(np.asarray(call(np.int32([-1]))).min(), 1)


class OutOfRangeReadTest(harness.TpuTestCase):
  @parameterized.named_parameters(
    ("window", lambda ref, i: ref[pl.ds(i, 8)]),
    ("gather", lambda ref, i: ref[i + jnp.arange(8)]),
    ("view", lambda ref, i: ref.at[pl.ds(i, 8)].at[:, :][...]),
    ("transposed", lambda ref, i: ref.transpose((1, 0))[:, pl.ds(i, 8)].T),
    ("reshaped", lambda ref, i: ref.reshape(8, 2, 8)[pl.ds(i, 8)].reshape(8, 16)),
  )
  def test_elements_in_range_are_right(self, read):
    def kernel(starts_ref, x_ref, o_ref):
      o_ref[...] = read(x_ref, starts_ref[pl.program_id(0)])

    call = _call(kernel)
    for starts in (-3, 0, 5), (5, 7, -7), (2**31 - 9, -(2**31), 10**6):
      for start, got, x in zip(starts, np.split(call(*starts), 3), np.split(_X, 3)):
        rows = np.array([row for row in range(8) if 0 <= start + row < 8], int)
        assert_equal(got[rows], x[start + rows])

  def test_what_is_far_outside_is_poison(self):
    def kernel(start_ref, x_ref, o_ref):
      o_ref[...] = x_ref[pl.ds(start_ref[0], 8), pl.ds(start_ref[1], 16)]

    call = _call(kernel)
    for starts in (-30, 0), (30, 3), (0, -(10**8)), (10**8, 10**8):
      assert_equal(call(*starts, 0), np.nan)


if __name__ == "__main__":
  absltest.main()
