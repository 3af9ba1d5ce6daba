"""Meshes of CPU devices, and the checks that the partitioner's tests share."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from smalti.xla_spmd import api

if jax.config.jax_num_cpu_devices < 0:  # A process of a cluster has set its own number.
  jax.config.update("jax_num_cpu_devices", 8)


def mesh(*shape: int, explicit: bool = False) -> Mesh:
  """Its axes are "x", "y" and "z"."""
  chosen = np.array(jax.devices()[: math.prod(shape)]).reshape(shape)
  kind = AxisType.Explicit if explicit else AxisType.Auto
  return Mesh(chosen, ("x", "y", "z")[: len(shape)], axis_types=(kind,) * len(shape))


def ramp(*shape: int, dtype: Any = np.float32) -> np.ndarray:
  """Small positive whole numbers, in no order."""
  return (np.arange(math.prod(shape)).reshape(shape) * 7 % 23 + 1).astype(dtype)


def assert_same(got: Any, want: Any, tolerance: float = 1e-5) -> None:
  assert jax.tree.structure(got) == jax.tree.structure(want), (got, want)
  for g, w in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
    assert (g.shape, g.dtype) == (w.shape, w.dtype), (g, w)
    np.testing.assert_allclose(np.asarray(g), np.asarray(w), rtol=tolerance, atol=tolerance)


def check(
  fn: Callable[..., Any],
  mesh_shape: tuple[int, ...],
  args: Any,
  in_specs: Any,
  out_specs: Any = None,
  *,
  gathers: bool = False,
  tolerance: float = 1e-5,
  **options: Any,
) -> api.Partitioned:
  """Compares `fn` with one device while its padding is poisoned, and looks for all-gathers."""
  f = api.Partitioned(fn, mesh(*mesh_shape), in_specs, out_specs, poison=True, **options)
  assert_same(f(*args), jax.jit(fn)(*args), tolerance)
  assert ("all_gather" in f.lower(*args).as_text()) == gathers, f.plan(*args)
  return f
