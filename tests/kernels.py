"""What the tests of small kernels share: recognisable data, and short ways to call a kernel."""

import math

import jax
import numpy as np
from jax.experimental import pallas as pl


def ramp(*shape, dtype=np.float32):
  """0, 1, 2 and so on, so that a misplaced element shows."""
  return np.arange(math.prod(shape)).reshape(shape).astype(dtype)


def small(*shape, dtype=np.float32, seed=0):
  """Whole numbers so small that their sums and products are exact, even through bfloat16."""
  return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def like(x):
  return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def assert_equal(got, want):
  jax.tree.map(lambda x, y: np.testing.assert_array_equal(np.asarray(x), y), got, want)


def check(kernel, args, want, **options):
  """Runs `kernel` as a `pallas_call` whose results are like `want`, and wants them equal to it."""
  assert_equal(jax.jit(pl.pallas_call(kernel, like(want), **options))(*args), want)
