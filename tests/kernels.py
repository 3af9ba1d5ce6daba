"""What the tests of small kernels share: data, comparisons, and short ways to call a kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl


def ramp(*shape: int, dtype: Any = np.float32) -> np.ndarray:
  """0, 1, 2 and so on, so that a misplaced element shows."""
  return np.arange(math.prod(shape)).reshape(shape).astype(dtype)


def sample(shape: tuple[int, ...], dtype: Any = np.float32, seed: int = 0) -> np.ndarray:
  """Small whole numbers, so that sums and products of a few are exact in any order."""
  low = 0 if jnp.issubdtype(dtype, jnp.unsignedinteger) or dtype == np.bool_ else -4
  return (
    np.random.default_rng(seed).integers(low, 2 if dtype == np.bool_ else 5, shape).astype(dtype)
  )


def like(x: Any) -> Any:
  return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def assert_equal(got: Any, want: Any) -> None:
  """The same values, whatever their types."""
  jax.tree.map(lambda x, y: np.testing.assert_array_equal(np.asarray(x), y), got, want)


def _comparable(x: Any) -> np.ndarray:
  if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
    x = jax.random.key_data(x)
  array = np.asarray(x)
  return array.astype(np.float64) if array.dtype.kind == "V" or array.dtype.kind == "f" else array


def assert_same(got: Any, want: Any, tolerance: float = 0) -> None:
  """The same shapes and types too."""
  for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
    np.testing.assert_equal((x.shape, str(x.dtype)), (y.shape, str(y.dtype)))
    if tolerance:
      np.testing.assert_allclose(_comparable(x), _comparable(y), rtol=tolerance, atol=tolerance)
    else:
      np.testing.assert_array_equal(_comparable(x), _comparable(y))


def check(kernel: Callable[..., None], args: Sequence[Any], want: Any, **options: Any) -> None:
  """Runs `kernel` as a `pallas_call` whose results are like `want`, and wants them equal to it."""
  assert_equal(jax.jit(pl.pallas_call(kernel, like(want), **options))(*args), want)


def in_kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
  """`function`, computed in one step of a kernel that gets each array whole."""

  def call(*args: Any) -> Any:
    shapes, tree = jax.tree.flatten(jax.eval_shape(function, *args))

    def kernel(*refs: Any) -> None:
      results = function(*(ref[...] for ref in refs[: len(args)]))
      for ref, result in zip(refs[len(args) :], jax.tree.leaves(results)):
        ref[...] = result

    return jax.tree.unflatten(tree, pl.pallas_call(kernel, out_shape=shapes, **options)(*args))

  return jax.jit(call)


def assert_matches_xla(function: Callable[..., Any], *args: Any, tolerance: float = 0) -> None:
  assert_same(in_kernel(function)(*args), jax.jit(function)(*args), tolerance)
