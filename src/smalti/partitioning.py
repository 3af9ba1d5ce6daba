"""Puts `smalti.partition` together: the partitioner, with the kernel compiler's proofs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.sharding import AbstractMesh, Mesh

from smalti.jaxlib_ext.jaxprs import grids
from smalti.xla_spmd import api


def analyze_kernel(
  primitive: str,
  in_avals: Sequence[Any],
  out_avals: Sequence[Any],
  params: Mapping[str, Any],
  platform: str,
) -> grids.GridFacts:
  """Loads the compiler on first use, which a program with no kernels is spared."""
  from smalti.pallas.integration import grid_facts

  return grid_facts.analyze(primitive, in_avals, out_avals, params, platform)


def partition(
  fn: Callable[..., Any], *, mesh: Mesh | AbstractMesh, in_specs: Any, out_specs: Any = None
) -> api.Partitioned:
  """Splits `fn`, written for whole arrays, over the devices of `mesh`."""
  return api.Partitioned(fn, mesh, in_specs, out_specs, analyze_kernel=analyze_kernel)
