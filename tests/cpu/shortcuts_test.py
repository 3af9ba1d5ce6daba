"""Kernels for which the compiler leaves out work, and their neighbours for which it must not."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.interpreters import mlir

import smalti
from smalti.pallas.check import placeholders
from smalti.pallas.integration import compiler, hook
from smalti.tests import harness
from smalti.tests.kernels import (
  assert_equal,
  assert_matches_xla,
  check,
  in_kernel,
  like,
  ramp,
  sample,
)


class OverwrittenOutputsTest(harness.TpuTestCase):
  @parameterized.product(rows=[32, 29], outermost=[False, True], dynamic=[False, True])
  def test_the_last_step_decides(self, rows, outermost, dynamic):
    x = ramp(3, rows, 128)
    order = slice(None, None, -1 if outermost else 1)

    def kernel(x_ref, o_ref):
      o_ref[...] = 2 * x_ref[...]

    got = pl.pallas_call(
      kernel,
      like(x[0]),
      grid=(4, jnp.int32(3) if dynamic else 3)[order],
      in_specs=[pl.BlockSpec((None, 8, 128), lambda *ids: (ids[order][1], ids[order][0], 0))],
      out_specs=pl.BlockSpec((8, 128), lambda *ids: (ids[order][0], 0)),
    )(x)
    assert_equal(got, 2 * x[-1])

  def test_a_running_sum_that_is_written_at_every_step(self):
    x = ramp(16, 512)

    def kernel(x_ref, o_ref, total_ref):
      first = pl.program_id(1) == 0
      total_ref[...] = x_ref[...] + jnp.where(first, 0, total_ref[...])
      o_ref[...] = total_ref[...]

    got = pl.pallas_call(
      kernel,
      like(x[:, :128]),
      grid=(2, 4),
      in_specs=[pl.BlockSpec((8, 128), lambda i, k: (i, k))],
      out_specs=pl.BlockSpec((8, 128), lambda i, k: (i, 0)),
      scratch_shapes=[pltpu.VMEM((8, 128), x.dtype)],
    )(x)
    assert_equal(got, np.asarray(x).reshape(16, 4, 128).sum(1))


def _scaled(x_ref, o_ref):
  o_ref[...] = x_ref[...] * jnp.arange(128, dtype=x_ref.dtype)


def _scribbled(x_ref, o_ref):
  x_ref[:, 5:6] = jnp.zeros((64, 1), x_ref.dtype)
  _scaled(x_ref, o_ref)


def _contracted(x_ref, o_ref):
  o_ref[...] = x_ref[...] @ x_ref[...].T @ x_ref[...]


def _reshaped(x_ref, o_ref):
  o_ref[...] = x_ref.reshape(32, 256)[...].reshape(o_ref.shape)


class BroadcastOperandsTest(harness.TpuTestCase):
  """Each is compared with the same call on an array that was broadcast beforehand."""

  def check(self, call, source, shape, passed):
    run = jax.jit(lambda x: call(jnp.broadcast_to(x, shape)))
    assert_equal(run(source), call(jnp.broadcast_to(source, shape)))
    (shown,) = re.findall(
      r"custom_call.*smalti = .*: \(tensor<([\dx]+)x", run.lower(source).as_text()
    )
    self.assertEqual(shown, "x".join(map(str, passed)))

  @parameterized.named_parameters(
    ("column", _scaled, (256, 1), 256, True, {}),
    ("row", _scaled, (1, 128), 256, True, {}),
    ("scalar", _scaled, (1, 1), 256, True, {}),
    ("column_in_a_dot", _contracted, (256, 1), 256, True, {}),
    ("row_in_a_dot", _contracted, (1, 128), 256, True, {}),
    ("written", _scribbled, (256, 1), 256, False, {}),
    ("reshaped", _reshaped, (256, 1), 256, False, {}),
    ("edge_block", _scaled, (250, 1), 250, False, {}),
    ("aliased", _scaled, (256, 1), 256, False, {"input_output_aliases": {0: 0}}),
  )
  def test_matches(self, kernel, source, rows, narrowed, options):
    spec, shape = pl.BlockSpec((64, 128), lambda i: (i, 0)), (rows, 128)
    out = jax.ShapeDtypeStruct(shape, jnp.float32)
    call = pl.pallas_call(kernel, out, grid=(4,), in_specs=[spec], out_specs=spec, **options)
    self.check(call, 1 + ramp(*source) % 5, shape, source if narrowed else shape)

  def test_a_read_past_the_end_stays_in_the_operand(self):
    def kernel(x_ref, o_ref):
      rows = x_ref[pl.ds(252 + pl.program_id(0), 8), :]
      o_ref[...] = jnp.where(jnp.arange(8)[:, None] < 3, rows, 0)

    spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
    call = pl.pallas_call(kernel, like(ramp(16, 128)), grid=(2,), out_specs=spec)
    self.check(call, ramp(256, 1), (256, 128), (256, 1))


@harness.virtual_only
class RepeatedCallsTest(harness.TpuTestCase):
  def setUp(self):
    super().setUp()
    self.x = ramp(256, 128) % 5
    self.call = pl.pallas_call(_scaled, like(self.x), interpret=True)

  def test_a_kernel_is_lowered_once_for_each_way_that_it_is_passed_its_operands(self):
    def program(x):
      parts = x, x[:1], x[:, :1], x + 1, x[1:2], x[:, 1:2]
      return [self.call(jnp.broadcast_to(part, x.shape)) for part in parts], parts

    with mock.patch.object(compiler, "load", wraps=compiler.load) as load:
      results, parts = jax.jit(program)(self.x)
    self.assertEqual(load.call_count, 3)
    assert_equal(results, [np.broadcast_to(x, self.x.shape) * np.arange(128) for x in parts])

  @parameterized.parameters(("tpu", True), ("cpu", False))
  def test_lowering_that_is_left_to_jax_is_done_once(self, platform, enabled):
    if not enabled:
      smalti.disable()
    traced = jax.jit(lambda x: self.call(self.call(self.call(x)))).trace(self.x)
    rule = mock.Mock(wraps=placeholders.rule)
    overrides = tuple((primitive, rule) for primitive in hook.FRONTENDS)
    parameters = mlir.LoweringParameters(override_lowering_rules=overrides)
    traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)
    self.assertEqual(rule.call_count, 1)


class UniformScratchTest(harness.TpuTestCase):
  @parameterized.named_parameters(("by_rows", 0), ("by_columns", 1))
  def test_a_masked_store_of_row_statistics(self, dim):
    x = ramp(8, 128)
    mask = np.indices(x.shape)[dim] < 3

    def kernel(x_ref, o_ref, scratch_ref):
      scratch_ref[...] = jnp.zeros_like(scratch_ref)
      largest = jnp.broadcast_to(x_ref[...].max(1, keepdims=True), x.shape)
      pltpu.store(scratch_ref, largest, mask=jax.lax.broadcasted_iota("int32", x.shape, dim) < 3)
      o_ref[...] = scratch_ref[...]

    want = np.where(mask, x.max(1, keepdims=True), 0)
    check(kernel, [x], want, scratch_shapes=[pltpu.VMEM(x.shape, x.dtype)])


class ReshapedLoadsTest(harness.TpuTestCase):
  def test_a_reshape_sees_what_was_loaded_and_not_what_is_written_later(self):
    x = ramp(4, 8, 128)

    def kernel(x_ref, o_ref):
      doubled = x_ref[...] * 2 + x_ref[...]
      x_ref[...] = jnp.zeros_like(x_ref)
      o_ref[...] = doubled.reshape(32, 128)

    check(kernel, [x], 3 * x.reshape(32, 128))


def _centred(x):
  return x - x.max(-1, keepdims=True)


_ROW_WISE = {
  "two_reductions": lambda x: _centred(_centred(x) % 7 + x.min(-1, keepdims=True)),
  "row_numbers": lambda x: _centred(x + jax.lax.broadcasted_iota(x.dtype, x.shape, 0) % 5 * x),
  "columns_rolled": lambda x: jnp.roll(_centred(x) % 7, 3, 1) + x,
  "rows_rolled": lambda x: jnp.roll(_centred(x) % 7, 3, 0) + x,
  "rows_reversed": lambda x: (y := _centred(x) % 7) + y[::-1],
  "by_the_first_row": lambda x: (y := _centred(x) % 7) + y[0],
  "by_a_column_sum": lambda x: (y := _centred(x) % 7) + y.sum(0),
  "transposed": lambda x: (y := _centred(x) % 7) + y.T,
  "gathered": lambda x: jnp.take_along_axis(_centred(x), x % len(x), 0),
}


class StripsTest(harness.TpuTestCase):
  @parameterized.named_parameters(_ROW_WISE.items())
  def test_matches_jax_numpy(self, function):
    x = np.random.default_rng(0).integers(1000, size=(4, 204, 204), dtype=np.int32)

    def kernel(x_ref, o_ref):
      o_ref[...] = function(x_ref[...])

    spec = pl.BlockSpec((None, 204, 204), lambda i: (i, 0, 0))
    check(kernel, [x], jax.vmap(function)(x), grid=(4,), in_specs=[spec], out_specs=spec)

  @parameterized.parameters(0, 1)
  def test_an_output_that_is_read_back_with_an_edge_block(self, shift):
    x = np.random.default_rng(0).integers(1000, size=(500, 512), dtype=np.int32)
    want = _centred(x)
    for first in range(0, 500, 128):
      block = want[first : first + 128]
      block[shift:] += block[: len(block) - shift].copy()

    def kernel(x_ref, o_ref):
      o_ref[...] = _centred(x_ref[...])
      o_ref[shift:] += o_ref[: 128 - shift]

    spec = pl.BlockSpec((128, 512), lambda i: (i, 0))
    check(kernel, [x], want, grid=(4,), in_specs=[spec], out_specs=spec)


class InterleavedFunctionsTest(harness.TpuTestCase):
  @parameterized.parameters("exp", "log", "tanh", "sin", "erf", "rsqrt", "lgamma", "logistic")
  def test_many_registers_give_the_bits_of_one(self, name):
    x = np.abs(sample((16, 512), "float32")) * 10 ** (ramp(512) % 9 - 2)
    function = in_kernel(getattr(jax.lax, name))
    assert_equal(function(x), np.stack([function(row) for row in x]))


class ElementwiseGridsTest(harness.TpuTestCase):
  @parameterized.parameters(range(12))
  def test_any_blocks_and_companions(self, seed):
    rng = np.random.default_rng(seed)
    m, n, rows, columns = map(int, rng.integers((500, 300, 1, 20), (700, 500, 200, 200)))
    x, y, bias, scales = ramp(2, m, n), -ramp(2, m, n) % 7, ramp(n), ramp(m, 1) % 5
    # The last block of `y` may be in use throughout, and the grid may stop short of the end.
    last, short = seed % 4 == 1, seed % 4 == 2
    order = rng.permutation(3)

    def spec(shape, index_map):
      return pl.BlockSpec(shape, lambda *ids: index_map(*(ids[axis] for axis in order)))

    def kernel(x_ref, y_ref, bias_ref, scales_ref, o_ref, p_ref):
      o_ref[...] = x_ref[...] * scales_ref[...] + bias_ref[...]
      p_ref[...] = (x_ref[...] > 100 * y_ref[...]).astype(jnp.int8)

    block = spec((None, rows, columns), lambda b, i, j: (b, i, j))
    counts = np.array([2, pl.cdiv(m, rows), pl.cdiv(n, columns) - short])
    got = pl.pallas_call(
      kernel,
      (like(x), like(x.astype(np.int8))),
      grid=tuple(map(int, counts[np.argsort(order)])),
      in_specs=[
        block,
        spec((None, rows, columns), lambda b, i, j: (1 - b, i, 0 if last else j)),
        spec((columns,), lambda b, i, j: (j,)),
        spec((rows, 1), lambda b, i, j: (i, 0)),
      ],
      out_specs=[block, block],
    )(x, y, bias, scales)
    other = y[::-1, :, np.arange(n) % columns] if last else y[::-1]
    want = [x * scales + bias, (x > 100 * other).astype(np.int8)]
    if short:
      want[0][..., counts[2] * columns :], want[1][..., counts[2] * columns :] = np.nan, 127
    assert_equal(list(got), want)


class FetchedSlotsTest(harness.TpuTestCase):
  @parameterized.product(seed=[0, 1, 2], dtype=["float32", "int16"])
  def test_a_slot_holds_its_last_block_or_poison(self, seed, dtype):
    x, rng = (ramp(2, 300, 400) % 1000).astype(dtype), np.random.default_rng(seed)
    # Each step may fetch to one slot, and then reads a part of another.
    script = rng.integers((2, 3, 2, 300 - 128, 400 - 128, 3, 64), size=(12, 7)).astype(np.int32)

    def kernel(script_ref, x_ref, o_ref, slots):
      i = pl.program_id(0)
      fetches, to, batch, row, column, read, first = (script_ref[i, k] for k in range(7))
      block = x_ref.at[batch, pl.ds(row, 128), pl.ds(column, 128)]
      pl.when(fetches == 1)(lambda: pltpu.sync_copy(block, slots.at[to]))
      o_ref[...] = slots[jnp.clip(read, 0, 2), pl.ds(first & 63, 32, 2), :].T

    got = pl.pallas_call(
      kernel,
      jax.ShapeDtypeStruct((12, 128, 32), dtype),
      grid=(12,),
      in_specs=[pl.BlockSpec(memory_space=space) for space in (pltpu.SMEM, pl.ANY)],
      out_specs=pl.BlockSpec((None, 128, 32), lambda i: (i, 0, 0)),
      scratch_shapes=[pltpu.VMEM((3, 128, 128), dtype)],
    )(script, x)
    slots, want = np.full((3, 128, 128), np.nan if dtype == "float32" else 32767, dtype), []
    for fetches, to, batch, row, column, read, first in script:
      if fetches:
        slots[to] = x[batch, row : row + 128, column : column + 128]
      want.append(slots[read, first : first + 64 : 2].T.copy())
    assert_equal(got, np.stack(want))


class CountedLoopsTest(harness.TpuTestCase):
  @parameterized.parameters(
    ("int32", -3, 1, 0),
    ("int8", 100, 1, 0),
    ("int8", 100, 20, 0),  # The counter wraps before it reaches the limit.
    ("uint8", 3, 50, 0),
    ("int8", 0, 3, 2),  # The limit moves.
    ("int8", 5, -1, 0),
  )
  def test_a_counters_bounds_hold(self, dtype, start, step, drift):
    def loop(limit):
      def body(state):
        i, end, total = state
        is_outside = (i < start) | (i > 15) & (drift > 0)
        end = end + drift if drift else end
        return i + step, end, total * 3 + jnp.where(is_outside, 1, i.astype(jnp.int32) % 7)

      first = jnp.array(start, dtype), (limit[0] & (15 if drift else 124)).astype(dtype), 0
      return jax.lax.while_loop(lambda state: state[0] < state[1], body, first)[2][None]

    for limit in 0, 15, 127:
      x = np.int32([limit])
      assert_equal(in_kernel(loop)(x), jax.jit(loop)(x))


class ExtremaTest(harness.TpuTestCase):
  @parameterized.product(name=["min", "max"], width=[64, 203])
  def test_rows_of_awkward_numbers(self, name, width):
    awkward = np.float32([0, 1e-40, 1, 3e38, np.inf, np.nan])
    awkward, rng = np.concatenate([awkward, -awkward]), np.random.default_rng(0)
    x = np.stack([np.full(width, common) for common in awkward for _ in awkward])
    x[np.arange(len(x)), rng.integers(0, width, len(x))] = rare = np.tile(awkward, len(awkward))
    want = jax.jit(getattr(jax.lax, name))(np.repeat(awkward, len(awkward)), rare)
    got = in_kernel(lambda x: getattr(x, name)(axis=1))(x)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[got == 0]))


class SoftmaxTest(harness.TpuTestCase):
  @parameterized.parameters(0, 1)
  def test_an_exponential_overflows_where_another_lines_maximum_is_taken_off(self, axis):
    x = np.asarray(ramp(128, 128) % 7 * 100 - 300).copy()
    x[5, 7], x[9, 9], x[11], x[20, 30] = np.inf, np.nan, -np.inf, 3e38
    assert_matches_xla(lambda x: jnp.exp(x - x.max(axis)), x, tolerance=1e-6)


if __name__ == "__main__":
  absltest.main()
