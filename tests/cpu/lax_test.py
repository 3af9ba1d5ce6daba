"""Primitives of `jax.lax` that no chip takes but `interpret=True` does, against XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import smalti
from smalti.pallas.compat import releases_test_util as releases
from smalti.tests.kernels import assert_matches_xla, in_kernel, sample

SPECIAL = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, -1, 0, np.nan, 1], np.float32)


class LaxTestCase(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(smalti.enabled())


class MovementTest(LaxTestCase):
  @parameterized.parameters(
    ((5, 7), [(1, 2, 0), (0, 3, 0)]),
    ((5, 7), [(-1, 2, 1), (3, -4, 2)]),
    ((5, 7), [(-3, -2, 1), (-6, -1, 0)]),
    ((4,), [(-9, 9, 1)]),
    ((0, 3), [(2, 1, 3), (0, 0, 1)]),
  )
  def test_pad(self, shape, config):
    assert_matches_xla(lambda x, fill: lax.pad(x, fill, config), sample(shape), np.float32(9))

  @parameterized.parameters(
    ("float32", "uint8"), ("bfloat16", "int32"), ("int4", "float16"), ("uint16", "int4")
  )
  def test_bitcast_convert_type_across_widths(self, source, target):
    old, new = (jax.dtypes.itemsize_bits(jnp.dtype(t)) for t in (source, target))
    x = sample((3, 5, new // old) if new > old else (3, 5), jnp.dtype(source))
    assert_matches_xla(lambda x: lax.bitcast_convert_type(x, target), x)


class IndexingTest(LaxTestCase):
  @parameterized.product(mode=["clip", "fill"], width=[3, 40])
  def test_take(self, mode, width):
    indices = np.array([[0, 6, -1], [9, 2, -20]], np.int32)
    assert_matches_xla(lambda x, i: jnp.take(x, i, 0, mode=mode), sample((7, width)), indices)

  @parameterized.named_parameters(
    ("along_lanes", lambda x, i: jnp.take_along_axis(x[0], i, 1)),
    ("along_rows", lambda x, i: jnp.take_along_axis(x[0], i, 0)),
    ("two_indices", lambda x, i: x[i[0], :, i[1]]),
    ("narrow_indices", lambda x, i: x[:, i.astype(jnp.uint8)]),
    ("vmapped_slice", jax.vmap(lambda x, i: lax.dynamic_slice(x, (i[0], i[1]), (3, 9)))),
    ("vmapped_element", jax.vmap(lambda x, i: x[i[0], i[1]])),
    ("diagonal", lambda x, i: jnp.diagonal(x, 1, 1, 2)),
    ("nothing", lambda x, i: x[i[:0]]),
    ("searchsorted", lambda x, i: jnp.searchsorted(jnp.sort(x[0, 0]), i.astype(x.dtype))),
  )
  def test_gather(self, function):
    assert_matches_xla(function, sample((6, 6, 20)), sample((6, 20), np.int32, 1))

  @parameterized.product(update=["set", "add", "subtract", "mul", "min", "max"], width=[(), (20,)])
  def test_scatter_with_collisions_and_strays(self, update, width):
    indices = np.array([1, 4, 1, 9, -2, 0, -30], np.int32)
    x, updates = sample((6, *width)), sample((7, *width), seed=1)
    assert_matches_xla(lambda x, i, u: getattr(x.at[i], update)(u), x, indices, updates)

  @parameterized.named_parameters(
    ("clip", lambda x, i: x.at[:, 3 * i[0]].add(1.0, mode="clip")),
    ("apply", lambda x, i: x.at[i[0]].apply(jnp.square)),
    ("static", lambda x, i: x.at[1:5:2, 3].set(7.0)),
    ("batched", jax.vmap(lambda x, i: x.at[i[:3]].add(x[:3]))),
    ("bincount", lambda x, i: jnp.bincount(abs(i).ravel(), length=4)),
    ("gradient_of_gather", jax.grad(lambda x, i: (x[i[0], i[1]] ** 2).sum())),
  )
  def test_scatter(self, function):
    assert_matches_xla(function, sample((6, 20)), sample((6, 20), np.int32, 1))


class FoldTest(LaxTestCase):
  @parameterized.parameters(
    (lax.cumsum, (5, 37), 1, False, np.float32),
    (lax.cumsum, (37, 5), 0, True, np.int8),
    (lax.cumsum, (20,), 0, False, jnp.bfloat16),
    (lax.cumprod, (2, 6, 3), 1, True, np.int32),
    (lax.cummax, (1, 9), 1, False, np.float32),
    (lax.cummin, (9, 4), 0, True, np.uint32),
    (lax.cumlogsumexp, (4, 9), 1, False, np.float32),
  )
  def test_cumulative(self, function, shape, axis, reverse, dtype):
    scan = functools.partial(function, axis=axis, reverse=reverse)
    assert_matches_xla(scan, sample(shape, dtype), tolerance=1e-6)

  @parameterized.parameters(((0,),), ((2, 0),), ((0, 1, 2),), ((),))
  def test_reduce_by_a_function_of_two_arrays(self, dims):
    def combine(a, b):
      return jnp.maximum(a[0], b[0]), a[1] ^ b[1]

    x, y = sample((3, 4, 5)), sample((3, 4, 5), np.int32)
    assert_matches_xla(lambda x, y: lax.reduce((x, y), (-np.inf, 0), combine, dims), x, y)

  def test_associative_scan(self):
    assert_matches_xla(lambda x: lax.associative_scan(jnp.add, x, axis=1), sample((3, 11)))


class WindowTest(LaxTestCase):
  @parameterized.parameters(
    (lax.add, 0.0, "SAME", None, None),
    (lax.max, -np.inf, [(1, 0), (2, 3)], (2, 1), (1, 2)),
    (lax.min, np.inf, "VALID", None, (2, 2)),
    (lambda a, b: abs(a) + abs(b), 0.0, "SAME", None, None),
  )
  def test_reduce_window(self, combine, init, padding, base, inner):
    def pool(x):
      return lax.reduce_window(x, init, combine, (2, 3), (1, 2), padding, base, inner)

    assert_matches_xla(pool, sample((7, 12)))

  def test_derivatives_of_pooling(self):
    def pool(x):
      return lax.reduce_window(x, -np.inf, lax.max, (2, 3), (1, 2), "SAME")

    x = sample((7, 12))
    assert_matches_xla(jax.grad(lambda x: (pool(x) ** 2).sum()), x)
    assert_matches_xla(lambda x: jax.jvp(pool, (x,), (2 * x,)), x)

  @parameterized.parameters(
    (("NHWC", "HWIO", "NHWC"), (2, 7, 8, 4), (3, 2, 4, 6), {}),
    (("NCHW", "OIHW", "CNWH"), (2, 4, 7, 8), (6, 2, 3, 2), {"feature_group_count": 2}),
    (("NHWC", "HWIO", "NHWC"), (4, 7, 8, 3), (3, 2, 3, 6), {"batch_group_count": 2}),
    (("NHWC", "HWIO", "NHWC"), (1, 5, 6, 1), (2, 2, 1, 1), {"lhs_dilation": (2, 3)}),
    (("NHWC", "OHWI", "NCHW"), (1, 9, 6, 2), (3, 2, 2, 2), {"rhs_dilation": (3, 2)}),
  )
  def test_convolution(self, layouts, image, filters, options):
    def convolve(x, w):
      padding = [(1, 2), (-1, 1)]
      return lax.conv_general_dilated(x, w, (2, 1), padding, dimension_numbers=layouts, **options)

    assert_matches_xla(convolve, sample(image), sample(filters, seed=1))


class SortTest(LaxTestCase):
  @parameterized.parameters(
    ((37,), 0, np.float32), ((3, 64), 1, np.int8), ((21, 2, 3), 0, jnp.bfloat16), ((9,), 0, bool)
  )
  def test_sort_is_stable(self, shape, axis, dtype):
    assert_matches_xla(lambda x: (jnp.sort(x, axis), jnp.argsort(x, axis)), sample(shape, dtype))

  def test_sort_by_two_keys(self):
    xs = [sample((2, 50), t, seed) for seed, t in enumerate((np.uint8, np.float32, np.int32))]
    assert_matches_xla(lambda *xs: lax.sort(xs, num_keys=2), *xs)

  def test_special_values(self):
    assert_matches_xla(lambda x: (jnp.argsort(x), lax.top_k(x, 11)), SPECIAL)

  @parameterized.parameters(
    ((4, 33), 5, 1, np.float32), ((2, 200), 150, 1, np.int32), ((19, 3), 19, 0, np.uint8)
  )
  def test_top_k(self, shape, k, axis, dtype):
    assert_matches_xla(lambda x: lax.top_k(x, k, axis=axis), sample(shape, dtype))

  def test_approx_top_k(self):
    x = np.random.default_rng(0).permutation(300).reshape(3, 100).astype(np.float32)
    assert_matches_xla(lambda x: (lax.approx_max_k(x, 4), lax.approx_min_k(x, 2, 0)), x)


class LinearAlgebraTest(LaxTestCase):
  def setUp(self):
    super().setUp()
    x = sample((2, 6, 6)) / 4
    self.a, self.b = x @ x.mT + np.eye(6, dtype=np.float32), sample((2, 6, 6), seed=1)

  @parameterized.parameters(
    {"left_side": True, "lower": True},
    {"left_side": True, "transpose_a": True, "unit_diagonal": True},
    {"lower": True},
    {"transpose_a": True},
  )
  def test_triangular_solve(self, **options):
    solve = functools.partial(lax.linalg.triangular_solve, **options)
    assert_matches_xla(solve, self.a, self.b, tolerance=1e-4)

  def test_cholesky(self):
    a = self.a * np.float32([1, -1])[:, None, None]
    assert_matches_xla(jnp.linalg.cholesky, a, tolerance=1e-5)

  def test_solve(self):
    assert_matches_xla(jnp.linalg.solve, self.a[0], self.b[0], tolerance=1e-4)

  def test_ragged_dot(self):
    assert_matches_xla(lax.ragged_dot, self.b[0], self.b, np.int32([2, 3]))


def _complex_grid(*sizes):
  """Each pair of parts, out of `sizes` and infinity with either sign, and NaN."""
  positive = np.float32([*sizes, np.inf])
  parts = np.float32([*positive, *-positive, np.nan])
  return np.stack(np.meshgrid(parts, parts), -1).view(np.complex64).ravel()


class LongAxisTest(LaxTestCase):
  def test_argmax_past_32_bits(self):
    def find(target):
      return jnp.argmax(lax.iota(np.uint32, 2**31 + 256) == target[0])[None]

    with jax.enable_x64():
      self.assertEqual(in_kernel(find)(np.uint32([2**31 + 77])), 2**31 + 77)


class ComplexTest(LaxTestCase):
  @parameterized.named_parameters(
    ("arithmetic", lambda x, y: (x * y - 2j, x / y, -(x.conj() ** 3), x.real + y, x == y)),
    (
      "functions",
      lambda x, y: (abs(x), jnp.exp(x), jnp.log(y), jnp.sqrt(x), jnp.sin(x) + jnp.cos(y)),
    ),
    (
      "movement",
      lambda x, y: (
        jnp.where(x.imag > 0, x, y).T[::2],
        x.at[1].set(y[jnp.arange(3) // 2, 0].sum()),
      ),
    ),
    ("dot", lambda x, y: (x @ y.T, x.sum(1), jnp.pad(x, 1).cumsum(0))),
  )
  def test_against_xla(self, function):
    x, y = (sample((3, 5), seed=i) + 1j * (0.5 + sample((3, 5), seed=i + 2)) for i in range(2))
    assert_matches_xla(function, x.astype(np.complex64), y.astype(np.complex64), tolerance=1e-5)

  def assertSameParts(self, function, *args):
    got, want = (
      np.asarray(f(*args)).astype(np.complex64).view(np.float32)
      for f in (in_kernel(function), jax.jit(function))
    )
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-37)
    zeros = want == 0  # The sign of a zero decides on which side of a cut the next function lands.
    np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]))

  @parameterized.parameters("abs", "sqrt", "log", "exp", "sin", "cos", "square", "reciprocal")
  def test_zeros_infinities_cuts_and_overflow(self, name):
    x = _complex_grid(0, 1e-30, 1e-3, 1, 2.5, 89, 100, 3e38)
    is_lost = name == "exp" and jnp.isnan(lax.exp(np.complex64(complex(-np.inf, np.nan))))
    releases.skip_if_jax_has_fault(is_lost, "exp(-inf + nan i) is not zero")
    is_lost = name == "abs" and jnp.isnan(lax.abs(np.complex64(complex(np.inf, np.nan))))
    releases.skip_if_jax_has_fault(is_lost, "abs(inf + nan i) is not infinite")
    self.assertSameParts(getattr(lax, name), x)

  def test_division_at_zeros_infinities_and_overflow(self):
    tiny = np.full(16, 2.0**-100 * 1j, np.complex64)
    differs = np.signbit(np.real(jax.jit(lax.div)(tiny, 1 - tiny))).any()
    releases.skip_if_jax_has_fault(differs, "a part that underflows gets another sign")
    z = _complex_grid(0, 2.0**-100, 1, 2.0**127)
    self.assertSameParts(lax.div, np.repeat(z, z.size), np.tile(z, z.size))

  def test_what_is_not_known_for_complex_numbers_is_refused(self):
    with self.assertRaisesRegex(smalti.UnsupportedError, r"`tanh` \(c64\[3\]\)"):
      in_kernel(jnp.tanh)(np.ones(3, np.complex64))


class DecompositionTest(LaxTestCase):
  @parameterized.parameters(
    "sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi", "exp2m1", "log2p1"
  )
  def test_function(self, name):
    assert_matches_xla(releases.function(f"lax.{name}"), sample((20,)) / 4.3, tolerance=1e-6)

  def test_wrappers(self):
    doubled = jax.custom_batching.sequential_vmap(lambda x: 2 * x)
    labelled = lax.composite(lambda x: x + 1, "test.increment")
    assert_matches_xla(lambda x: labelled(doubled(jax.device_put(x))), sample((5,)))


if __name__ == "__main__":
  absltest.main()
