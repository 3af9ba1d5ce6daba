"""A partitioned function under an outer `jit`, `grad` or `vmap`.

It becomes a call whose specs are sharding constraints inside it. JAX transforms the whole-array
program, custom derivatives and all, and the outcome is partitioned only when it is lowered.
Differentiating the partitioned program would instead send cotangents through the padding.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from smalti.jaxlib_ext.arrays import geometry, uneven
from smalti.jaxlib_ext.jaxprs import calls
from smalti.xla_spmd import flax_nnx, specs, tracing
from smalti.xla_spmd.importer import handler
from smalti.xla_spmd.jaxprs import jax_internals
from smalti.xla_spmd.lowering import interpreter, program, report
from smalti.xla_spmd.rules.rule import Target, shape_of
from smalti.xla_spmd.signature import Signature

_call_p = jax_internals.call_primitive(handler.PARTITIONED_CALL)


def explicit_mesh(stored: Sequence[Any]) -> AbstractMesh | None:
  """The ambient mesh or that of an argument, if it has explicit axes."""
  meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in stored)]
  return next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)


def must_inline(signature: Signature, stored: Sequence[Any]) -> bool:
  """Whether a call cannot be made a partitioned one.

  Only the outer `jit` or `partition` knows how automatic axes shard its tracers. And the call's own
  axes are automatic, which a ref on explicit ones cannot be made.
  """
  types = signature.array_types
  has_refs = any(array.ref is not None for array in types)
  return any(array.spec is None for array in types) or (has_refs and bool(explicit_mesh(stored)))


def inline(
  fn: Callable[..., Any], signature: Signature, stored: Sequence[Any], out_specs: Any
) -> Any:
  """Makes `fn` a part of the outer program, with its specs as constraints.

  Returns its results, and its updates for `flax_nnx.write_back`.
  """
  explicit = explicit_mesh(stored)

  def constrain(x: Any, spec: jax.P | None) -> Any:
    if spec is None or signature.mesh is None or isinstance(x, jax.Ref):
      return x
    if explicit:
      known = jax.P(*(geometry.axis_names(entry) or None for entry in spec))
      even = specs.dividing(known, np.shape(x), explicit)
      return jax.sharding.reshard(x, jax.NamedSharding(explicit, even))
    return _constrain(x, jax.NamedSharding(geometry.with_auto_axes(signature.mesh), spec))

  in_specs = (array.spec for array in signature.array_types)
  args, kwargs = signature.arguments(map(constrain, _unpadded(signature, stored), in_specs))
  watcher = flax_nnx.Watcher((args, kwargs))
  results = fn(*args, **kwargs)
  outs = tracing.result_specs(results, signature.mesh, out_specs)
  flat = map(constrain, jax.tree.leaves(results), outs)
  return jax.tree.unflatten(jax.tree.structure(results), flat), watcher.updates(results, ())


# Outside `jit`, JAX refuses a constraint that does not divide the shape.
_constrain = jax.jit(jax.lax.with_sharding_constraint, static_argnums=1, inline=True)


def _unpadded(signature: Signature, stored: Sequence[Any]) -> list[Any]:
  shapes = (array.shape for array in signature.array_types)
  return [uneven.resize(x, shape) if shape else x for x, shape in zip(stored, shapes)]


def typed_specs(jaxpr: Jaxpr, target: Target) -> list[jax.P]:
  """With explicit axes a result's sharding is part of its type, which has to divide its shape."""
  pure, _ = jax_internals.discharged(jaxpr)
  planned = program.make(pure, target, [None] * len(pure.in_avals), [None] * len(pure.out_avals))
  return [
    specs.dividing(planned.spec(node), aval.shape, target.mesh)
    for node, aval in zip(planned.outputs, jaxpr.out_avals)
  ]


def call(jaxpr: Jaxpr, target: Target, signature: Signature, *stored: Any) -> list[jax.Array]:
  """Applies `jaxpr`, partitioned for `target`, to arrays as they are stored."""
  args = _unpadded(signature, stored)
  params = {"call_jaxpr": jax_internals.without_consts(jaxpr), "target": target}
  return _call_p.bind(*jaxpr.consts, *args, **_call_p.get_bind_params(params))


def _resize(x: jax.Array, shape: geometry.Shape, sharding: jax.NamedSharding) -> jax.Array:
  """Both sides get one sharding, in which XLA's own padding is the same and nothing moves."""
  if x.shape == shape:
    return x
  resized = uneven.resize(jax.lax.with_sharding_constraint(x, sharding), shape)
  return jax.lax.with_sharding_constraint(resized, sharding)


def _expand(
  platform: str, *, call_jaxpr: Jaxpr, target: Target, name: str = ""
) -> Callable[..., list[jax.Array]]:
  del name  # Before JAX 0.11.1, `vmap` gives each call one.
  mesh = target.mesh

  def partitioned(*args: jax.Array) -> list[jax.Array]:
    planned = program.make(
      jax_internals.discharged(call_jaxpr)[0],
      dataclasses.replace(target, platform=platform),
      [None] * len(args),
      [None] * len(call_jaxpr.outvars),
    )
    report.warn_of_replication(planned)
    ins, outs = (
      [jax.NamedSharding(mesh, planned.spec(node)) for node in nodes]
      for nodes in (planned.inputs, planned.outputs)
    )
    with jax_internals.ambient_mesh(mesh.abstract_mesh):
      padded = [_resize(x, geometry.padded_shape(x.shape, s), s) for x, s in zip(args, ins)]
      results = interpreter.as_shard_map(planned, mesh, ins, outs)(*padded)
      return [_resize(y, shape_of(v.aval), s) for y, v, s in zip(results, call_jaxpr.outvars, outs)]

  return partitioned


def _lower(ctx: Any, *operands: Any, **params: Any) -> Any:
  platform = (ctx.platforms or ctx.module_context.platforms)[0]
  return mlir.lower_fun(_expand(platform, **params))(ctx, *operands)


mlir.register_lowering(_call_p, _lower)
calls.EXPANSIONS[_call_p] = _expand
