"""Finds the mesh and the specs that a call implies, where `partition` was not given them."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from smalti.jaxlib_ext.arrays import geometry
from smalti.xla_spmd.jaxprs import evaluate, jax_internals


def sharding_of(x: Any) -> jax.sharding.Sharding | None:
  """A tracer has one if it stands for a known array, or if its mesh has explicit axes."""
  if not isinstance(x, jax.core.Tracer):
    return getattr(x, "sharding", None)
  if (known := x.to_concrete_value()) is not None:
    return getattr(known, "sharding", None)
  typed = getattr(jax.typeof(x), "sharding", None)
  return typed if typed and AxisType.Explicit in typed.mesh.axis_types else None


def mesh_of_arguments(leaves: Iterable[Any]) -> geometry.AnyMesh | None:
  """Or else the ambient mesh."""
  return _best(map(sharding_of, leaves)) or jax_internals.current_mesh()


def mesh_in(jaxpr: Jaxpr) -> geometry.AnyMesh | None:
  """The mesh of what a function closes over, or of its constraints and `shard_map`s."""

  def mentioned() -> Iterator[Any]:
    yield from map(sharding_of, jaxpr.consts)
    for eqn in evaluate.equations(jaxpr):
      for param in eqn.params.values():
        for x in param if type(param) is tuple else (param,):
          yield NamedSharding(x, jax.P()) if isinstance(x, Mesh) else x

  return _best(mentioned())


def _best(shardings: Iterable[Any]) -> geometry.AnyMesh | None:
  """The first of the largest meshes. One with devices, and one that splits something, go first."""
  named = [s for s in shardings if isinstance(s, NamedSharding) and not s.mesh.empty]

  def rank(sharding: NamedSharding) -> tuple[bool, int, bool]:
    return not isinstance(sharding.mesh, AbstractMesh), sharding.mesh.size, any(sharding.spec)

  return max(named, key=rank).mesh if named else None


def spec_on(mesh: geometry.AnyMesh | None, x: Any) -> jax.P | None:
  """How `x` is sharded, as far as the axes of `mesh` can say. None if that is not known yet."""
  sharding = sharding_of(x)
  if sharding is None and isinstance(x, jax.core.Tracer):
    return None
  if mesh is None or not isinstance(sharding, NamedSharding):
    return jax.P()
  entries = tuple(sharding.spec)[: len(x.shape)]
  used = {name for entry in entries for name in geometry.axis_names(entry)}
  return jax.P(*entries) if used.issubset(mesh.axis_names) else jax.P()
