"""What the tests of GPU kernels share."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from smalti.tests.kernels import ramp as ramp

LANE, WARPGROUP = plgpu.LoweringSemantics.Lane, plgpu.LoweringSemantics.Warpgroup


def small(seed: int, *shape: int, dtype: Any = np.float16) -> np.ndarray:
  """Small integers, whose products and sums are exact in every type."""
  return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
  return a.astype(np.float32) @ b.astype(np.float32)


def swizzled(*shape: int, dtype: Any = np.float16, swizzle: int = 128) -> Any:
  """SMEM as the tensor cores want it."""
  width = 8 * swizzle // jax.dtypes.itemsize_bits(jnp.dtype(dtype))
  transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
  return plgpu.SMEM(shape, dtype, transforms=transforms)


def fetch(gmem: Any, smem: Any, barrier: Any, **options: Any) -> None:
  plgpu.copy_gmem_to_smem(gmem, smem, barrier, **options)
  plgpu.barrier_wait(barrier)


def put(smem: Any, gmem: Any, **options: Any) -> None:
  plgpu.commit_smem()
  plgpu.copy_smem_to_gmem(smem, gmem, **options)
  plgpu.wait_smem_to_gmem(0)


def kernel(body: Callable[..., None], like: Any, *scratch: Any, **options: Any) -> Any:
  """A kernel with results `like` those. `grid`, `cluster` and `threads` map names to sizes."""
  for field in "grid", "cluster":
    axes = options.pop(field, {})
    options |= {field: tuple(axes.values()), f"{field}_names": tuple(axes)}
  for name, count in options.pop("threads", {}).items():
    options |= {"thread_name": name, "num_threads": count}
  params = plgpu.CompilerParams(
    lowering_semantics=options.pop("semantics", LANE), **options.pop("params", {})
  )
  out_type = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
  return plgpu.kernel(
    body, out_type=out_type, scratch_types=scratch, compiler_params=params, **options
  )


def agrees(f: Callable[..., Any], want: Any, *args: Any, portable: bool = True) -> None:
  """Asserts that `f(*args)` is `want`, and that JAX's own lowering for a GPU accepts `f`."""
  traced = jax.jit(f).trace(*args)
  if portable:
    traced.lower(lowering_platforms=("cuda",))
  results = traced.lower().compile()(*args)
  for got, expected in zip(jax.tree.leaves(results), jax.tree.leaves(want), strict=True):
    np.testing.assert_array_equal(
      np.asarray(got).astype(float), expected.astype(float), strict=True
    )


def next_line() -> str:
  """How an error names the line after the caller's."""
  frame = sys._getframe(1)
  return f"{frame.f_code.co_filename}:{frame.f_lineno + 1}"
