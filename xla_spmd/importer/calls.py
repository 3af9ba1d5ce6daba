"""Calls, which are inlined, and the barriers that must outlast that."""

from typing import TYPE_CHECKING

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from smalti.jaxlib_ext.jaxprs import calls
from smalti.xla_spmd.importer.graph import Atom
from smalti.xla_spmd.importer.handler import PARTITIONED_CALL, handles, results_of
from smalti.xla_spmd.importer.shardings import constrained

if TYPE_CHECKING:
  from smalti.xla_spmd.importer.importer import Importer


@handles(*calls.PRIMITIVES - {"jit", "remat2"})
def _call(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  return importer.inline(calls.body(eqn.params), args)


@handles(PARTITIONED_CALL)
def _partitioned_call(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  return importer.inline(eqn.params["call_jaxpr"], args)


@handles("jit")
def _jit(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  args = [constrained(importer, eqn, *pair) for pair in zip(args, eqn.params["in_shardings"])]
  results = importer.inline(eqn.params["jaxpr"], args)
  return [constrained(importer, eqn, *pair) for pair in zip(results, eqn.params["out_shardings"])]


@handles("custom_linear_solve")
def _linear_solve(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  counts = eqn.params["const_lengths"]
  consts = args[counts.matvec + counts.vecmat :][: counts.solve]
  return importer.inline(eqn.params["jaxprs"].solve, consts + args[sum(counts) :])


@handles("run_state")
def _run_state(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  """Its implementation is its body with arrays in place of refs."""
  return importer.expand(lambda *xs: eqn.primitive.impl(*xs, **eqn.params), eqn, args)


@handles("optimization_barrier")
def _barrier(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  graph = importer.graph
  marker = graph.marker(eqn)
  edges = [graph.edge(atom) for atom in args]
  marker.run = lambda m: m.define_all(edges, lax.optimization_barrier(m.operands(edges)))
  return results_of(edges)


@handles("remat2")
def _remat(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  """A barrier keeps XLA from merging the recomputation with the forward pass."""
  guards = eqn.params["prevent_cse"] if eqn.params["differentiated"] else False
  guards = [guards] * len(args) if isinstance(guards, bool) else guards
  guarded = [
    n
    for n, guard in enumerate(guards)
    if guard and isinstance(importer.graph.aval(args[n]), jax.core.ShapedArray)
  ]
  for n, atom in zip(guarded, _barrier(importer, eqn, [args[n] for n in guarded])):
    args[n] = atom
  return importer.inline(eqn.params["jaxpr"], args)
