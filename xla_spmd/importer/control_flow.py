"""Loops and branches, partitioned inside.

A loop or branch joins the flat graph behind a marker, with an edge for each value that enters or
leaves it. Propagation then flows through it as through any other op. Conditions are replicated, so
all devices take the same path and may communicate on it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.importer.graph import Atom, Graph, Interpreter, Node
from smalti.xla_spmd.importer.handler import handles, results_of
from smalti.xla_spmd.jaxprs import evaluate, jax_internals

if TYPE_CHECKING:
  from smalti.xla_spmd.importer.importer import Importer


@contextlib.contextmanager
def _inside(graph: Graph, marker: Node) -> Iterator[list[Node]]:
  """Collects new ops in a block of their own."""
  outer = graph.block, graph.parent
  graph.block, graph.parent = [], marker.index
  yield graph.block
  graph.block, graph.parent = outer


def _tied(graph: Graph, atoms: Sequence[Atom], leaders: Sequence[Node]) -> list[Node]:
  return [graph.edge(atom, tie=edge.results[0]) for atom, edge in zip(atoms, leaders, strict=True)]


def _exits(graph: Graph, edges: Sequence[Node], eqn: JaxprEqn) -> list[Node]:
  return [graph.edge(e.results[0], v.aval, follows=True) for e, v in zip(edges, eqn.outvars)]


@handles("cond")
def _cond(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  graph = importer.graph
  marker, index = graph.marker(eqn), graph.edge(args[0])
  branches: list[tuple[list[Node], list[Node]]] = []
  for jaxpr in eqn.params["branches"]:
    with _inside(graph, marker) as block:
      results = importer.inline(jaxpr, args[1:])
      yields = _tied(graph, results, branches[0][1]) if branches else [*map(graph.edge, results)]
    branches.append((block, yields))
  exits = _exits(graph, branches[0][1], eqn)

  def run(m: Interpreter) -> None:
    functions = [lambda b=branch: m.call([], [], *b) for branch in branches]
    m.define_all(exits, jax_internals.switch_like(eqn, m.operand(index), functions))

  marker.run = run
  return results_of(exits)


def _loop_while_any(eqn: JaxprEqn, *args: Any) -> list[Any]:
  """A vmapped while loop, as one with a scalar condition."""
  cond_consts, body_consts, carry = evaluate.while_parts(eqn, list(args))

  def going(carry: list[Any]) -> Any:
    return evaluate.run(eqn.params["cond_jaxpr"], cond_consts + carry)[0]

  def body(carry: list[Any]) -> list[Any]:
    results = evaluate.run(eqn.params["body_jaxpr"], body_consts + carry)
    return [elements.select(going(carry), new, old) for new, old in zip(results, carry)]

  return lax.while_loop(lambda carry: jnp.any(going(carry)), body, carry)


@handles("while")
def _while(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  if eqn.params["cond_jaxpr"].out_avals[0].shape:
    return importer.expand(lambda *xs: _loop_while_any(eqn, *xs), eqn, args)
  graph = importer.graph
  cond_consts, body_consts, initial = evaluate.while_parts(eqn, args)
  marker = graph.marker(eqn)
  with _inside(graph, marker) as body:
    entries = [graph.edge(atom) for atom in initial]
    results = importer.inline(eqn.params["body_jaxpr"], body_consts + results_of(entries))
    yields = _tied(graph, results, entries)
  with _inside(graph, marker) as test:
    tested = _tied(graph, initial, entries)
    (going,) = importer.inline(eqn.params["cond_jaxpr"], cond_consts + results_of(tested))
    verdict = [graph.edge(going)]
  exits = _exits(graph, yields, eqn)

  def run(m: Interpreter) -> None:
    final = lax.while_loop(
      lambda carry: m.call(tested, carry, test, verdict)[0],
      lambda carry: m.call(entries, carry, body, yields),
      m.operands(entries),
    )
    m.define_all(exits, final)

  marker.run = run
  return results_of(exits)


@handles("scan")
def _scan(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> Sequence[Atom]:
  with importer.loops.enter(importer.graph, eqn, args) as across_steps:
    if across_steps:
      return importer.graph.op(across_steps, eqn, args).results
    return _scan_step_by_step(importer, eqn, args)


def _scan_step_by_step(importer: "Importer", eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
  graph, jaxpr = importer.graph, eqn.params["jaxpr"]
  consts, initial, xs = evaluate.scan_parts(eqn, args)
  marker = graph.marker(eqn)
  with _inside(graph, marker) as body:
    entries = [graph.edge(atom) for atom in initial]
    rows = [graph.edge(x, aval) for x, aval in zip(xs, jaxpr.in_avals[len(args) - len(xs) :])]
    results = importer.inline(jaxpr, consts + results_of(entries + rows))
    yields = _tied(graph, results[: len(initial)], entries)
    yields += map(graph.edge, results[len(initial) :])
  exits = _exits(graph, yields, eqn)

  def run(m: Interpreter) -> None:
    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
      results = m.call(entries + rows, carry + row, body, yields)
      return results[: len(carry)], results[len(carry) :]

    m.define_all(exits, evaluate.scan_like(eqn, step, m.operands(entries), m.operands(rows)))

  marker.run = run
  return results_of(exits)
