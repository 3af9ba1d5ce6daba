"""A partitioned function under an outer `jit`, `grad` or `vmap`.

It becomes a call whose specs are sharding constraints inside it. JAX transforms the whole-array
program, custom derivatives and all, and the outcome is partitioned only when it is lowered.
Differentiating the partitioned program would instead send cotangents through the padding.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.interpreters import mlir

from smalti.jaxlib_ext.arrays import geometry, uneven
from smalti.jaxlib_ext.jaxprs import calls
from smalti.xla_spmd.importer import handler
from smalti.xla_spmd.jaxprs import jax_internals
from smalti.xla_spmd.lowering import interpreter, program, report
from smalti.xla_spmd.rules.rule import Target

_call_p = jax_internals.call_primitive(handler.PARTITIONED_CALL)


def call(jaxpr: Jaxpr, target: Target, args: Sequence[Any]) -> list[jax.Array]:
  """Applies `jaxpr`, partitioned for `target`."""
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
      return [_resize(y, v.aval.shape, s) for y, v, s in zip(results, call_jaxpr.outvars, outs)]

  return partitioned


def _lower(ctx: Any, *operands: Any, **params: Any) -> Any:
  platform = (ctx.platforms or ctx.module_context.platforms)[0]
  return mlir.lower_fun(_expand(platform, **params))(ctx, *operands)


mlir.register_lowering(_call_p, _lower)
calls.EXPANSIONS[_call_p] = _expand
