"""Traces the user's function on whole arrays, and finds the spec of each result."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.sharding import AxisType
from jax.tree_util import PyTreeDef

from smalti.jaxlib_ext.arrays import geometry
from smalti.xla_spmd import flax_nnx, specs
from smalti.xla_spmd.jaxprs import jax_internals
from smalti.xla_spmd.kernels import pipelines
from smalti.xla_spmd.signature import ArrayType, Signature


@dataclasses.dataclass(frozen=True)
class Trace:
  jaxpr: Jaxpr  # From the arguments that are not static. It may take refs, and close over some.
  out_specs: Sequence[jax.P | None]
  out_tree: PyTreeDef  # Of the results, and the updates that `flax_nnx.write_back` takes.
  updated: Sequence[int]  # The keys of those updates.


def trace(
  fn: Callable[..., Any], signature: Signature, out_specs: Any, *, with_constraints: bool
) -> Trace:
  """`with_constraints` also states the specs in the jaxpr, where transformations carry them."""
  found = _trace_on_any_axes(fn, signature, out_specs, with_constraints)
  # The steps of an `emit_pipeline` can be split only if it is traced as a primitive. That is not
  # JAX's default, and takes fewer pipelines.
  if pipelines.may_be_in(found.jaxpr):
    with contextlib.suppress(Exception), jax_internals.pipelines_as_primitives():
      return _trace_on_any_axes(fn, signature, out_specs, with_constraints)
  return found


def _trace_on_any_axes(
  fn: Callable[..., Any], signature: Signature, out_specs: Any, with_constraints: bool
) -> Trace:
  mesh = signature.mesh
  under = functools.partial(_trace, fn, signature, out_specs, with_constraints)
  if mesh is None:
    return under(jax.sharding.AbstractMesh((), ()))
  auto_mesh = geometry.with_auto_axes(mesh)
  try:
    return under(auto_mesh.abstract_mesh)
  except ValueError as error:
    if with_constraints or mesh == auto_mesh:
      raise
    # The function may be written for explicit axes: with `reshard`, or a `shard_map` over them.
    try:
      return under(mesh.abstract_mesh)
    except Exception as second:
      if str(second) != str(error):
        error.add_note(f"Traced with explicit axes in place of automatic ones: {second!r}")
      raise error from None


def _trace(
  fn: Callable[..., Any],
  signature: Signature,
  out_specs: Any,
  with_constraints: bool,
  ambient: jax.sharding.AbstractMesh,
) -> Trace:
  """Under the mesh `ambient`, `with_sharding_constraint` takes a bare PartitionSpec."""
  mesh, types, outcome = signature.mesh, signature.array_types, []

  def constrain(x: Any, spec: jax.P | None) -> Any:
    if not with_constraints or mesh is None or isinstance(x, jax.Ref):
      return x
    spec = jax.P(*[jax.P.UNCONSTRAINED] * np.ndim(x)) if spec is None else spec
    sharding = jax.NamedSharding(geometry.with_auto_axes(mesh), spec)
    return jax.lax.with_sharding_constraint(x, sharding)

  def flat(*given: Any) -> list[Any]:
    arrays = [constrain(x, array.spec) for x, array in zip(given, types)]
    by_id = {id(x): array for x, array in zip(arrays, types)}
    args, kwargs = signature.arguments(arrays)
    watcher = flax_nnx.Watcher((args, kwargs))
    results = fn(*args, **kwargs)
    updates = watcher.updates(results, {key for key, array in by_id.items() if array.donated})
    outs = result_specs(results, mesh, out_specs)
    if AxisType.Explicit in ambient.axis_types:
      typed = (_typed_spec(y, types, ambient) for y in jax.tree.leaves(results))
      outs = [own if spec is None else spec for spec, own in zip(outs, typed)]
    for n in sorted(updates):  # A variable keeps its sharding.
      old = {array.shape: array.spec for x in watcher.values[n] if (array := by_id.get(id(x)))}
      outs += [old.get(np.shape(x)) for x in jax.tree.leaves(updates[n])]
    leaves, tree = jax.tree.flatten((results, updates))
    outcome.append((outs, tree, list(updates)))
    return list(map(constrain, leaves, outs))

  avals = [_aval(array, ambient) for array in types]
  args, kwargs = signature.arguments(avals, static=False)
  with jax_internals.ambient_mesh(ambient):
    jaxpr = jax_internals.trace(flat, avals, jax_internals.debug_info(fn, args, kwargs))
  return Trace(jaxpr, *outcome[-1])


def _typed_spec(y: Any, arguments: Sequence[ArrayType], mesh: jax.sharding.AbstractMesh) -> jax.P:
  """The sharding in a result's type. That leaves out automatic axes and uneven splits."""
  spec = jax.typeof(y).sharding.spec
  is_even = all(
    geometry.padded_shape(a.shape, jax.NamedSharding(mesh, a.spec or jax.P())) == a.shape
    for a in arguments
  )
  if is_even and set(mesh.axis_types) == {AxisType.Explicit}:
    return spec
  return jax.P(*(entry or jax.P.UNCONSTRAINED for entry in spec))


def _aval(array: ArrayType, mesh: jax.sharding.AbstractMesh) -> Any:
  """Only explicit axes show in a type."""
  spec = specs.dividing(array.spec or jax.P(), array.shape, mesh)
  aval = jax.typeof(array.abstract(None if mesh.empty else jax.NamedSharding(mesh, spec)))
  return aval if array.ref is None else array.ref.update(inner_aval=aval)


def result_specs(results: Any, mesh: geometry.AnyMesh | None, prefix: Any) -> list[jax.P | None]:
  leaves, tree = jax.tree.flatten(results)
  found = specs.for_leaves(prefix, tree, "out_specs")
  for path, y, spec in zip(specs.paths(tree), leaves, found):
    name = functools.partial(specs.result_name, path)
    if isinstance(y, jax.Ref):
      raise ValueError(f"{name()} is a ref, which a function cannot return: return `ref[...]`")
    specs.check(spec, np.shape(y), mesh, "out_specs", name)
  return found
