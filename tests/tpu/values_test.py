"""The TPU's own operations on values, and every element type at the boundary of a call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from smalti.mosaic.ir import dtypes
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.kernels import assert_matches_xla, assert_same, in_kernel, sample


class RoundingTest(harness.TpuTestCase):
  def test_a_product_is_rounded_before_it_is_added(self):
    x = np.full((8, 128), 1 + 2**-12, np.float32)
    assert_same(in_kernel(lambda x: x * x - 1)(x), x * x - 1)


class PackingTest(harness.TpuTestCase):
  @parameterized.parameters(
    ("bfloat16", "uint32"), ("int32", "int8"), ("int4", "int32"), ("float32", "int32")
  )
  def test_bitcast_packs_rows(self, source, target):
    x = sample((64, 128), jnp.dtype(source))
    assert_matches_xla(lambda x: pltpu.bitcast(x, jnp.dtype(target)), x)

  @parameterized.parameters(("float32", "bfloat16"), ("int32", "int8"), ("uint32", "uint4"))
  def test_pack_and_unpack(self, wide, narrow):
    wide, narrow = jnp.dtype(wide), jnp.dtype(narrow)
    count = 32 // jax.dtypes.itemsize_bits(narrow)
    xs = [sample((8, 128), wide, seed) for seed in range(count)]

    def there_and_back(*xs):
      words = pltpu.pack_elementwise(xs, packed_dtype=narrow)
      unpack = functools.partial(pltpu.unpack_elementwise, packed_dtype=narrow, unpacked_dtype=wide)
      return words, [unpack(words, index=i) for i in range(count)]

    words = lax.bitcast_convert_type(jnp.stack(xs, -1).astype(narrow), jnp.uint32)
    assert_same(in_kernel(there_and_back)(*xs), (words, xs))

  @parameterized.parameters("bfloat16", "float8_e5m2", "float8_e4m3fn", "float4_e2m1fn", "int4")
  @harness.virtual_only
  def test_stochastic_round_picks_a_neighbour_without_bias(self, name):
    dtype = jnp.dtype(name)
    values = np.array([0, 1, 0.0003, -0.3, 1.001, 2.7, -4.9, 5.5], np.float32)
    x = np.repeat(values[:, None], 4096, 1)
    bits = np.random.default_rng(0).integers(1 << 32, size=x.shape, dtype=np.uint32)
    rounded = in_kernel(functools.partial(pltpu.stochastic_round, target_dtype=dtype))(x, bits)
    codes = np.arange(1 << jax.dtypes.itemsize_bits(dtype), dtype=f"uint{8 * dtype.itemsize}")
    with np.errstate(invalid="ignore"):
      everything = codes.view(dtype).astype(np.float32)
    for value, row in zip(values, np.asarray(rounded).astype(np.float64)):
      low, high = everything[everything <= value].max(), everything[everything >= value].min()
      self.assertContainsSubset(set(row), {low, high})
      self.assertAlmostEqual(row.mean(), value, delta=0.03 * (high - low))


class MovementTest(harness.TpuTestCase):
  @parameterized.product(axis=[0, 1], shift=[0, 3, 131])
  def test_static_roll(self, axis, shift):
    x = sample((16, 128))
    assert_same(in_kernel(lambda x: pltpu.roll(x, shift, axis))(x), np.roll(x, shift, axis))

  @parameterized.parameters(0, 2)
  def test_dynamic_roll(self, stride):
    def kernel(shift_ref, x_ref, o_ref):
      options = {"stride": stride, "stride_axis": 0} if stride else {}
      o_ref[...] = pltpu.roll(x_ref[...], shift_ref[0], 1, **options)

    x, specs = sample((8, 128)), [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
    roll = jax.jit(pl.pallas_call(kernel, out_shape=x, in_specs=specs))
    for shift in 0, 5, 127, 300:
      want = np.stack([np.roll(row, shift + i * stride) for i, row in enumerate(x)])
      assert_same(roll(np.int32([shift]), x), want)

  def test_einshape(self):
    x = sample((8, 384))
    got = in_kernel(lambda x: pltpu.einshape("a(bc)->bac", x, c=128))(x)
    assert_same(got, x.reshape(8, 3, 128).transpose(1, 0, 2))

  def test_platform_dependent_takes_the_branch_for_mosaic(self):
    def branch(x):
      return lax.platform_dependent(x, cpu=jnp.abs, mosaic=jnp.negative, default=jnp.square)

    x = sample((8, 128))
    assert_same(in_kernel(branch)(x), -x)


class MatrixTest(harness.TpuTestCase):
  @parameterized.parameters(
    ("mk,kn->mn", "int8", "int8", "int32"),
    ("km,nk->mn", "int4", "int8", "int32"),
    ("bmk,kbn->bmn", "bfloat16", "int8", "float32"),
    ("mkj,jnk->mn", "float8_e4m3fn", "float8_e5m2", "float32"),
    ("k,kn->n", "uint8", "int16", "int32"),
    ("bk,bk->b", "float16", "float32", "float32"),
    ("m,n->mn", "int32", "int32", "float32"),
  )
  @harness.virtual_only
  def test_mixed_dots(self, formula, left, right, result):
    sizes = {"b": 3, "m": 9, "n": 21, "k": 13, "j": 2}
    a, b = formula.split("->")[0].split(",")
    x, y = (sample([sizes[c] for c in s], jnp.dtype(t)) for s, t in ((a, left), (b, right)))
    summed = [c for c in a if c in b and c != "b"]
    batch = ["b"] if "b" in a else []
    numbers = [[[side.index(c) for c in dims] for side in (a, b)] for dims in (summed, batch)]
    got = in_kernel(lambda x, y: lax.dot_general(x, y, numbers, None, jnp.dtype(result)))(x, y)
    assert_same(got, np.einsum(formula, x.astype(float), y.astype(float)).astype(result))

  @parameterized.parameters(
    ("BF16_BF16_F32", jnp.float32),  # As in XLA on a CPU, which may keep the extra bits.
    ("F16_F16_F32", jnp.float16),
    ("BF16_BF16_F32_X6", jnp.float32),
    ("F32_F32_F32", jnp.float32),
    ("highest", jnp.float32),
  )
  @harness.virtual_only
  def test_algorithm_rounds_the_operands(self, precision, dtype):
    x = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)
    exact = x.astype(dtype).astype(np.float64)
    got = in_kernel(lambda x: jnp.dot(x, x, precision=precision))(x)
    np.testing.assert_allclose(got, exact @ exact, atol=1e-5)

  @harness.virtual_only
  @releases.needs("pltpu.conv")
  def test_conv_with_accumulator_and_reversed_window(self):
    x, w, acc = sample((1, 10, 4)), sample((3, 4, 8), seed=1), sample((1, 10, 8), seed=2)
    options = {"dimension_numbers": ("NWC", "WIO", "NWC"), "padding": "SAME"}
    got = in_kernel(functools.partial(pltpu.conv, window_reversal=(True,), **options))(x, w, acc)
    assert_same(got, acc + lax.conv_general_dilated(x, w[::-1], (1,), **options))


class MatrixUnitTest(harness.TpuTestCase):
  chip = "tpu-7x"

  @releases.needs("pltpu.ACC")
  def test_accumulator(self):
    def kernel(x_ref, y_ref, o_ref, acc):
      pltpu.matmul_push_rhs(y_ref[...], staging_register=0, mxu_index=1)
      pltpu.matmul_push_rhs(y_ref[...], staging_register=1, mxu_index=1, transpose=True)
      pltpu.matmul_acc_lhs(acc, x_ref[...], load_staged_rhs=0)
      pltpu.matmul_acc_lhs(acc, x_ref[...])
      pltpu.matmul_acc_lhs(acc, x_ref[...], load_staged_rhs=1)
      o_ref[...] = pltpu.matmul_pop(acc)

    x, y, rows = sample((32, 256)), sample((256, 256)), pl.BlockSpec((16, 256), lambda i: (i, 0))
    got = pl.pallas_call(
      kernel,
      out_shape=x,
      grid=(2,),
      in_specs=[rows, pl.BlockSpec()],
      out_specs=rows,
      scratch_shapes=[pltpu.ACC(1)((16, 256), jnp.float32)],
    )(x, y)
    assert_same(got, x @ (2 * y + y.T))


class ResultFifoTest(harness.TpuTestCase):
  @releases.needs("pltpu.matmul_pop_fifo")
  def test_results_leave_in_order(self):
    def multiply(x, y):
      pltpu.matmul_push_rhs(y, staging_register=0, mxu_index=0)
      pltpu.matmul_lhs_fifo(x, 0, load_staged_rhs=0)
      pltpu.matmul_lhs_fifo(-x[:8], 0)
      return [pltpu.matmul_pop_fifo((rows, 128), jnp.float32, 0) for rows in (8, 16)]

    x, y = sample((16, 128)), sample((128, 128))
    assert_same(in_kernel(multiply)(x, y), np.split(np.concatenate([x, -x[:8]]) @ y, [8]))

  @harness.virtual_only
  @releases.needs("pltpu.matmul_pop_fifo")
  def test_popping_too_much_is_an_error(self):
    pop = in_kernel(lambda: pltpu.matmul_pop_fifo((8, 128), jnp.float32, 0))
    with self.assertRaisesRegex(Exception, "out of bounds pop from the result FIFO of MXU 0"):
      jax.block_until_ready(pop())


@harness.virtual_only
class BoundaryTest(harness.TpuTestCase):
  @parameterized.parameters(*dtypes.ALL)
  @releases.skip_if_jax_raises("Invalid XLA PrimitiveType")
  def test_every_type_passes_through_blocks(self, name):
    def kernel(x_ref, o_ref):
      o_ref[...] = x_ref[...].T

    dtype = dtypes.ALL[name]
    codes = np.random.default_rng(0).integers(0, 1 << min(dtype.bits, 8), (5, 7 * dtype.itemsize))
    x = codes.astype(np.uint8).view(dtype.numpy)
    with jax.enable_x64(dtype.bits == 64), np.errstate(invalid="ignore"):
      got = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((7, 5), x.dtype),
        grid=(2,),
        in_specs=[pl.BlockSpec((3, 7), lambda i: (i, 0))],
        out_specs=pl.BlockSpec((7, 3), lambda i: (0, i)),
      )(x)
      assert_same(got, x.T)

  def test_empty_arrays(self):
    def function(nothing, x):
      return nothing * 2, x + nothing.sum(0), jnp.concatenate([nothing, x[None]]), nothing @ x

    assert_matches_xla(function, sample((0, 5)), sample((5,)))

  def test_sixty_four_bit_mode(self):
    def function(x, i):
      total = lax.fori_loop(0, 3, lambda k, total: total + x[k], x[0])
      return total / 3, jnp.argmax(x, 1), x[i], jnp.sort(x), jnp.cumsum(i << 40), x @ x.T

    with jax.enable_x64():
      x, i = sample((5, 9), np.float64), sample((4,), np.int64)
      assert_matches_xla(function, x, i, tolerance=1e-15)


if __name__ == "__main__":
  absltest.main()
