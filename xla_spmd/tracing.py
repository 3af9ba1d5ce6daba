"""Traces the user's function on whole arrays, and finds the spec of each argument and result."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef

from smalti.jaxlib_ext.arrays import geometry
from smalti.xla_spmd import specs
from smalti.xla_spmd.jaxprs import jax_internals
from smalti.xla_spmd.signature import ArrayType, Signature


@dataclasses.dataclass(frozen=True)
class Trace:
  jaxpr: Jaxpr
  in_specs: Sequence[jax.P]
  out_specs: Sequence[jax.P | None]
  out_tree: PyTreeDef


def trace(
  fn: Callable[..., Any],
  signature: Signature,
  mesh: geometry.AnyMesh,
  in_specs: Any,
  out_specs: Any,
  *,
  with_constraints: bool,
) -> Trace:
  """`with_constraints` also states the specs in the jaxpr, where transformations carry them."""
  auto_mesh = geometry.with_auto_axes(mesh)
  ins = _argument_specs(fn, signature, mesh, in_specs)

  def constrain(x: Any, spec: jax.P | None) -> Any:
    if not with_constraints:
      return x
    spec = jax.P(*[jax.P.UNCONSTRAINED] * np.ndim(x)) if spec is None else spec
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(auto_mesh, spec))

  def trace_under(ambient: jax.sharding.AbstractMesh) -> Trace:
    """Under a mesh, `with_sharding_constraint` takes a bare PartitionSpec."""
    outcome = []

    def flat(*arrays: Any) -> list[Any]:
      results, tree = jax.tree.flatten(fn(*signature.arguments(map(constrain, arrays, ins))))
      outs = _result_specs(results, tree, mesh, out_specs)
      outcome.append((outs, tree))
      return list(map(constrain, results, outs))

    avals = [
      array.abstract(jax.NamedSharding(ambient, specs.dividing(spec, array.shape, ambient)))
      for array, spec in zip(signature.array_types, ins)
    ]
    with jax_internals.ambient_mesh(ambient):
      jaxpr = jax.make_jaxpr(flat)(*avals)
    return Trace(jaxpr, ins, *outcome[-1])

  try:
    return trace_under(auto_mesh.abstract_mesh)
  except ValueError as error:
    if with_constraints or mesh == auto_mesh:
      raise
    # The function may be written for explicit axes: with `reshard`, or a `shard_map` over them.
    try:
      return trace_under(mesh.abstract_mesh)
    except Exception:
      raise error from None


def _argument_specs(
  fn: Callable[..., Any], signature: Signature, mesh: geometry.AnyMesh, prefix: Any
) -> list[jax.P]:
  name, found = specs.argument_namer(fn), []
  given = specs.for_leaves(prefix, signature.tree, "in_specs")
  for path, leaf, spec in zip(specs.paths(signature.tree), signature.leaves, given):
    if isinstance(leaf, ArrayType):
      specs.check(spec, leaf.shape, mesh, "in_specs", name(path))
      found.append(jax.P() if spec is None else spec)
  return found


def _result_specs(
  results: Sequence[Any], tree: PyTreeDef, mesh: geometry.AnyMesh, prefix: Any
) -> list[jax.P | None]:
  found = specs.for_leaves(prefix, tree, "out_specs")
  for path, y, spec in zip(specs.paths(tree), results, found):
    specs.check(spec, np.shape(y), mesh, "out_specs", specs.result_name(path))
  return found
