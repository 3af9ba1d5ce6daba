"""Equations by which the user states shardings: constraints, reshards and `shard_map`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from smalti.jaxlib_ext.arrays import geometry
from smalti.xla_spmd.importer.graph import Atom
from smalti.xla_spmd.importer.handler import handles, results_of
from smalti.xla_spmd.jaxprs import evaluate, source_lines

if TYPE_CHECKING:
  from smalti.xla_spmd.importer.importer import Importer


def constrained(importer: "Importer", eqn: JaxprEqn, atom: Atom, sharding: Any) -> Atom:
  """`atom` under `sharding`, if that says anything of the mesh."""
  graph = importer.graph
  if not isinstance(sharding, jax.NamedSharding):
    whole = isinstance(sharding, jax.sharding.Sharding) and sharding.is_fully_replicated
    return graph.constrain(atom, [()] * len(graph.shape(atom))) if whole else atom
  for name in (name for entry in sharding.spec for name in geometry.axis_names(entry)):
    if sharding.mesh.shape[name] != graph.mesh.shape.get(name):
      raise ValueError(
        f"{source_lines.describe(graph.origin)}: {eqn.primitive.name} uses the axis {name!r} of "
        f"the mesh {dict(sharding.mesh.shape)}, but the function is partitioned over "
        f"{dict(graph.mesh.shape)}; give it a bare PartitionSpec over those axes"
      )
  return graph.constrain(atom, graph.pins_of(sharding.spec, graph.aval(atom)))


@handles("sharding_constraint")
def _constraint(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  return [constrained(importer, eqn, args[0], eqn.params["sharding"])]


@handles("reshard")
def _reshard(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  """It speaks of explicit axes only. Without any, it is one that JAX inserted to align types."""
  sharding = eqn.params["dst_sharding"]
  explicit = jax.sharding.AxisType.Explicit in sharding.mesh.axis_types
  return [constrained(importer, eqn, args[0], sharding)] if explicit else args


@handles("device_put")
def _device_put(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  return [constrained(importer, eqn, *pair) for pair in zip(args, eqn.params["devices"])]


@handles("shard_map")
def _shard_map(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  """The body is per-device code already, and runs as it is."""
  graph, params = importer.graph, eqn.params
  if params["mesh"].shape_tuple != graph.mesh.shape_tuple:
    raise ValueError(
      f"{source_lines.describe(graph.origin)}: shard_map is over the mesh "
      f"{dict(params['mesh'].shape)}, but the function is partitioned over "
      f"{dict(graph.mesh.shape)}; give both the same mesh"
    )
  marker = graph.marker(eqn)
  entries = [
    graph.edge(atom, pins=graph.pins_of(spec, graph.aval(atom)))
    for atom, spec in zip(args, params["in_specs"])
  ]
  exits = [
    graph.source(var.aval, graph.pins_of(spec, var.aval))
    for var, spec in zip(eqn.outvars, params["out_specs"])
  ]

  def untyped(inner: JaxprEqn, args: list[Any]) -> Sequence[Any] | None:
    """The partitioned program does not track on which axes its values vary."""
    match inner.primitive.name:
      case "pvary" | "sharding_constraint":
        return args
      case "psum_invariant":
        return lax.psum(args, inner.params["axes"])
    return None

  marker.run = lambda m: m.define_all(
    exits, evaluate.run(params["jaxpr"], m.operands(entries), untyped)
  )
  return results_of(exits)
