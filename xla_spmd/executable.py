"""A function planned and jitted for one signature, on flat lists of padded arrays."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxpr_as_fun
from jax.sharding import NamedSharding

from smalti.jaxlib_ext.arrays import geometry
from smalti.xla_spmd import placement, specs
from smalti.xla_spmd.jaxprs import jax_internals
from smalti.xla_spmd.lowering import interpreter, program, report
from smalti.xla_spmd.rules.rule import Target
from smalti.xla_spmd.signature import ArrayType, Signature, type_of
from smalti.xla_spmd.tracing import Trace


@dataclasses.dataclass(frozen=True)
class Executable:
  trace: Trace
  program: program.Program
  # It takes the arguments that are not static, and then the refs that the function closes over.
  closed_over: Sequence[jax.Ref]
  in_types: Sequence[ArrayType]
  # Each is None if there is no mesh. The function then runs as under `jax.jit`.
  in_shardings: Sequence[NamedSharding | None]
  out_shardings: Sequence[NamedSharding | None]
  out_shapes: Sequence[geometry.Shape]
  function: Callable[..., list[jax.Array]]
  jitted: Any


def build(
  name: str, signature: Signature, trace: Trace, target: Target, poison: bool
) -> Executable:
  mesh, count = signature.mesh, len(trace.out_specs)
  jaxpr, closed_over = jax_internals.discharged(trace.jaxpr)
  types = signature.array_types
  types += [type_of(ref)._replace(spec=placement.spec_on(mesh, ref)) for ref in closed_over]
  refs = [n for n, array in enumerate(types) if array.ref is not None]
  out_specs = [*trace.out_specs, *(types[n].spec for n in refs)]
  planned = _plan(jaxpr, target, types, out_specs)
  report.warn_of_replication(planned)

  # Of the ways to write one spec, a result gets that of an argument, so that the two are equal.
  spelling = {(len(t.shape), planned.spec(node)): t.spec for t, node in zip(types, planned.inputs)}
  for n, (node, aval) in enumerate(zip(planned.outputs, jaxpr.out_avals)):
    if (spec := out_specs[n]) is None or not specs.is_complete(spec):
      out_specs[n] = spelling.get((aval.ndim, planned.spec(node)), planned.spec(node))
  ins: list[Any] = [mesh and NamedSharding(mesh, array.spec or jax.P()) for array in types]
  outs: list[Any] = [mesh and NamedSharding(mesh, spec or jax.P()) for spec in out_specs]

  def partitioned(*args: Any) -> list[jax.Array]:
    run = (
      interpreter.as_shard_map(planned, mesh, ins, outs, poison) if mesh else jaxpr_as_fun(jaxpr)
    )
    results = run(*(x[...] if array.ref is not None else x for x, array in zip(args, types)))
    for n, value in zip(refs, results[count:], strict=True):
      args[n][...] = value
    return results[:count]

  partitioned.__name__ = name
  options: dict[str, Any] = {"in_shardings": ins, "out_shardings": outs[:count]} if mesh else {}
  donated = [n for n, array in enumerate(types) if array.donated]
  jitted = jax.jit(partitioned, donate_argnums=donated, **options)
  shapes = [aval.shape for aval in jaxpr.out_avals[:count]]
  return Executable(
    trace, planned, closed_over, types, ins, outs[:count], shapes, partitioned, jitted
  )


def _plan(
  jaxpr: Jaxpr, target: Target, types: Sequence[ArrayType], out_specs: Sequence[jax.P | None]
) -> program.Program:
  """A result that is free to be is sharded like a donated argument whose buffer it could take."""
  in_specs = [array.spec for array in types]
  planned = program.make(jaxpr, target, in_specs, out_specs)
  spare = collections.defaultdict(list)
  for array, node in zip(types, planned.inputs):
    if array.donated:
      spare[array.shape, array.dtype].append(planned.spec(node))
  free = []
  for n, (aval, node) in enumerate(zip(jaxpr.out_avals, planned.outputs)):
    like = spare[aval.shape, aval.dtype]
    if like and planned.spec(node) in like:
      like.remove(planned.spec(node))
    elif out_specs[n] is None and not planned.is_constrained(node):
      free.append((n, like))
  pinned = {n: like.pop(0) for n, like in free if like}
  if not pinned:
    return planned
  return program.make(jaxpr, target, in_specs, [pinned.get(*pair) for pair in enumerate(out_specs)])
