"""Where a GPU computes something other than `jax.lax` does."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl

import smalti
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests import harness
from smalti.tests.gpu.kernels import LANE, WARPGROUP, agrees, kernel
from smalti.tests.kernels import assert_same, in_kernel

plt = releases.Module("pltriton")

TRITON = "triton"
NAN, INF, POISON = np.nan, np.inf, np.iinfo(np.int32).max
E8M0 = jnp.float8_e8m0fnu


def under_triton(function, **options):
  return in_kernel(function, compiler_params=plt.CompilerParams(), **options)


def computes(backend, function, want, *args, portable=True):
  """Each list of values is repeated until it fills a warpgroup's registers."""
  want, *args = (np.resize(x, 1024) for x in (want, *args))
  if backend == TRITON:
    assert_same(under_triton(function)(*args), want)
    return

  def body(*refs):
    refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

  agrees(kernel(body, want, semantics=backend), want, *args, portable=portable)


class ConversionTest(harness.GpuTestCase):
  @parameterized.product(
    backend=(LANE, WARPGROUP, TRITON),
    types=((np.float32, jnp.float8_e4m3fn), (np.float16, jnp.float8_e5m2)),
  )
  def test_float8_saturates(self, backend, types):
    wide, narrow = types
    most = float(ml_dtypes.finfo(narrow).max)
    x = np.array([1.1 * most, -1.1 * most, INF, -INF, NAN, most, 1.06, -3], wide)
    want = np.array([most, -most, most, -most, NAN, most, 1, -3], narrow)
    computes(backend, lambda x: x.astype(narrow), want, x)

  @parameterized.parameters(
    (LANE, np.int8, [-56, 56, -1, 0, 0, 100]),
    (LANE, np.uint8, [200, 0, 255, 0, 0, 100]),
    (WARPGROUP, np.int8, [127, -128, 127, -128, 0, 100]),
    (TRITON, np.int8, [127, -128, 127, -128, 0, 100]),
  )
  def test_float_to_a_byte_wraps_under_lane_semantics_alone(self, backend, dtype, want):
    x = np.float32([200, -200, 1e6, -1e6, NAN, 100.9])
    computes(backend, lambda x: x.astype(dtype), np.array(want, dtype), x)

  @parameterized.parameters(
    (np.int32([0, 1, 2, 3]), [0, 1, 0, 1]), (np.float32([0, 0.5, 2, -1]), [0, 0, 1, 0])
  )
  def test_a_scalar_is_truncated_to_bool(self, x, want):
    def body(x, out):
      for i in range(4):
        out[i] = jnp.where(x[i].astype(bool), 1, 0)

    agrees(kernel(body, np.int32(want), semantics=WARPGROUP), np.int32(want), x)

  @harness.virtual_only
  def test_an_interpreted_call_converts_as_lax_does(self):
    convert = under_triton(lambda x: x.astype(jnp.float8_e4m3fn), interpret=True)
    self.assertTrue(np.isnan(convert(np.float32([500]))).all())


class BlackwellConversionTest(harness.GpuTestCase):
  """Without a GPU, JAX lowers for Hopper, which has none of these types."""

  chip = "b200"

  @parameterized.parameters(np.float32, jnp.bfloat16)
  def test_a_scale_rounds_up(self, dtype):
    x = np.array([1, 1.01, 0.3, -3, 0, 1e-38, 3e38, INF, NAN], dtype)
    want = np.exp2([0, 1, -1, 2, -127, -126, 127, 127, NAN]).astype(E8M0)
    computes(LANE, lambda x: x.astype(E8M0), want, x, portable=False)

  @harness.virtual_only
  def test_the_reciprocal_of_a_scale_is_exact(self):
    x = np.exp2([0, 3, -127, 127, NAN])
    computes(LANE, lambda x: 1 / x, (1 / x).astype(E8M0), x.astype(E8M0), portable=False)

  @parameterized.parameters(np.float32, jnp.bfloat16)
  def test_zeros_divided_by_their_scale_are_zeros(self, dtype):
    x, want = np.array([0, 3, -0.75], dtype), np.array([0, 0.75, -0.75], dtype)
    quantize = lambda x: x / x.astype(E8M0).astype(dtype)  # noqa: E731
    computes(LANE, quantize, want, x, portable=False)

  def test_float4_saturates(self):
    x, want = np.float32([7, -INF, NAN, 1.4]), np.array([6, -6, 6, 1.5], jnp.float4_e2m1fn)
    computes(LANE, lambda x: x.astype(want.dtype), want, x, portable=False)


class ArithmeticTest(harness.GpuTestCase):
  @parameterized.product(backend=(LANE, WARPGROUP, TRITON), name=("max", "min"))
  def test_only_triton_passes_over_nan(self, backend, name):
    x, y = np.float32([NAN, 1, NAN, -2, INF]), np.float32([1, NAN, NAN, 3, 0])
    plain = getattr(np, f"f{name}" if backend == TRITON else f"{name}imum")
    computes(backend, getattr(lax, name), plain(x, y), x, y)

  def test_triton_clips_nan_to_the_lower_bound(self):
    x, want = np.float32([NAN, -5, 5]), np.float32([-1, -1, 2])
    computes(TRITON, lambda x: lax.clamp(-1.0, x, 2.0), want, x)

  @parameterized.product(name=("max", "min"), dtype=(np.float32, np.float16))
  def test_tritons_reductions_pass_over_nan(self, name, dtype):
    x = np.array([[1, NAN, -3, 2], [NAN] * 4, [-INF, NAN, -INF, NAN], [-1, -2, INF, 0]], dtype)
    got = under_triton(lambda x: getattr(jnp, name)(x, 1))(x)
    assert_same(got, getattr(np, f"f{name}").reduce(x, 1))

  def test_tritons_argmax_passes_over_a_later_nan(self):
    x = np.float32([[1, 5, NAN, 5], [NAN] * 4, [7, NAN, NAN, 2], [0, 1, 3, 3]])
    assert_same(under_triton(lambda x: x.argmax(1))(x), np.int32([1, 0, 0, 2]))
    assert_same(under_triton(lambda x: x.argmin(1))(-x), np.int32([1, 0, 0, 2]))

  @harness.virtual_only
  def test_tritons_argmax_after_a_nan_is_undefined(self):
    assert_same(under_triton(jnp.argmax)(np.float32([1, NAN, 5, 2])), np.int32(POISON))

  @parameterized.parameters(LANE, WARPGROUP)
  def test_the_sign_of_nan_is_its_sign_bit(self, backend):
    computes(backend, jnp.sign, np.float32([1, -1, 0, -1]), np.float32([NAN, -NAN, 0, -7]))

  def test_triton_negates_by_subtracting(self):
    computes(TRITON, lambda x: 1 / -x, np.float32([INF, INF, -0.5]), np.float32([0, -0.0, 2]))

  @parameterized.parameters(LANE, WARPGROUP, TRITON)
  def test_a_shift_by_a_variable_count_loses_every_bit(self, backend):
    x, count = np.int32([-8, -8, -8, 5]), np.int32([1, 32, 40, -1])
    shifts = lambda x, count: (x << count) + (x >> count)  # noqa: E731
    computes(backend, shifts, np.int32([-20, -1, -1, 0]), x, count)

  @parameterized.parameters(LANE, TRITON)
  @harness.virtual_only
  def test_what_llvm_leaves_undefined_is_poison(self, backend):
    x, y = np.int32([7, 7, -POISON - 1]), np.int32([-2, 0, -1])
    computes(backend, lax.div, np.int32([-3, POISON, POISON]), x, y)
    computes(backend, lax.rem, np.int32([1, POISON, 0]), x, y)
    computes(backend, lambda x: x << 32, np.int32([POISON]), x)


class TritonLoweringTest(harness.GpuTestCase):
  def test_an_index_array_after_a_slice_transposes_a_square(self):
    def body(x_ref, o_ref):
      o_ref[...] = x_ref[:, 2 * jnp.arange(4)]

    x = np.arange(32, dtype=np.float32).reshape(4, 8)
    call = pl.pallas_call(body, x[:, :4], compiler_params=plt.CompilerParams())
    assert_same(call(x), x[:, ::2].T)


def updated(body, first, *args, **options):
  """`body` takes `args`, a ref that starts as `first`, and another result like it."""
  aliases = {len(args): 0}
  return pl.pallas_call(
    lambda *refs: body(*refs[: len(args)], *refs[-2:]),
    (first, first),
    input_output_aliases=aliases,
    compiler_params=plt.CompilerParams(),
    **options,
  )(*args, first)


class TritonAtomicTest(harness.GpuTestCase):
  @parameterized.parameters((plt.atomic_max, [NAN, NAN, 1, 1]), (plt.atomic_min, [1, 1, NAN, NAN]))
  def test_floats_are_compared_by_their_bits(self, atomic, want):
    def body(x_ref, o_ref, old_ref):
      old_ref[...] = atomic(o_ref, ..., x_ref[...])

    first, x = np.float32([NAN, 1, -NAN, 1]), np.float32([1, NAN, 1, -NAN])
    assert_same(updated(body, first, x), (np.float32(want), first))

  @harness.virtual_only
  def test_what_a_mask_skips_has_no_old_value(self):
    def body(o_ref, old_ref):
      old_ref[...] = plt.atomic_add(o_ref, ..., jnp.ones(2, int), mask=jnp.arange(2) == 0)

    assert_same(updated(body, np.int32([3, 4])), (np.int32([4, 4]), np.int32([3, POISON])))

  def test_addupdate_is_atomic(self):
    def body(o_ref, other_ref):
      jax.ref.addupdate(o_ref, jnp.arange(32) // 8, jnp.ones(32))
      other_ref[pl.program_id(0)] = 0.0

    def totals():
      return updated(body, np.zeros(4, np.float32), grid=4)[0]

    assert_same(totals(), np.full(4, 32, np.float32))
    if not harness.ON_HARDWARE:
      with smalti.enabled(self.chip, sanitize=True):
        assert_same(totals(), np.full(4, 32, np.float32))


if __name__ == "__main__":
  absltest.main()
