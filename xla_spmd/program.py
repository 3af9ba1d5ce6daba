"""Plans a jaxpr over a mesh."""

import dataclasses
from collections.abc import Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from smalti.xla_spmd import _spmd, jax_internals, rule
from smalti.xla_spmd.collectives import Group
from smalti.xla_spmd.graph import Atom, Graph, Node
from smalti.xla_spmd.importer import Importer


@dataclasses.dataclass(frozen=True)
class Program:
  graph: Graph
  inputs: Sequence[Node]
  outputs: Sequence[Node]
  problem: _spmd.Program
  plan: _spmd.Plan

  def spec(self, node: Node) -> jax.P:
    """How an input or output is sharded."""
    names = [self.group(axes).names for axes in self.plan.sharding(node.results[0])]
    while names and not names[-1]:
      names.pop()
    return jax.P(*(n[0] if len(n) == 1 else n or None for n in names))

  def group(self, axes: Sequence[int]) -> Group:
    return Group(self.graph.mesh, tuple(axes))

  def site(self, node: Node) -> rule.Site:
    assert node.eqn is not None
    groups = map(self.group, self.plan.axes(node.index))
    splits = [rule.Split(g, -(-f.size // g.size)) for f, g in zip(node.rule.factors, groups)]
    results = self.plan.buffers(node.index)[len(node.operands) :]
    shapes = [tuple(self.plan.buffer(buffer).shape) for buffer in results]
    return rule.Site(node.eqn, splits, shapes, self.group(range(len(self.graph.mesh.axis_names))))


def make(
  jaxpr: Jaxpr,
  mesh: jax.sharding.AbstractMesh,
  in_specs: Sequence[jax.P | None],
  out_specs: Sequence[jax.P | None],
  platform: str,
) -> Program:
  """A spec of None leaves that sharding to the planner."""
  mapped: frozenset[JaxprEqn] = frozenset()
  while True:
    graph = Graph(mesh)

    def pins(spec: jax.P | None, aval: object) -> Sequence[Sequence[int] | None]:
      return () if spec is None else graph.pins_of(spec, len(rule.shape_of(aval)))

    importer = Importer(graph, platform, mapped)
    inputs = [graph.source(a, pins(s, a)) for a, s in zip(jaxpr.in_avals, in_specs, strict=True)]
    with jax_internals.ambient_mesh(mesh):
      results = importer.inline(jax_internals.simplified(jaxpr), [n.results[0] for n in inputs])
    outputs = [
      graph.edge(atom, pins=pins(spec, graph.aval(atom)))
      for atom, spec in zip(results, out_specs, strict=True)
    ]
    importer.finish()
    problem = graph.program()
    plan = _spmd.Plan(problem)
    # Whether a loop should be split inside or across its steps shows only in a first plan.
    more = {eqn for eqn, args in importer.mappable if _only_steps_are_sharded(eqn, args, plan)}
    if not more:
      return Program(graph, inputs, outputs, problem, plan)
    mapped |= more


def _only_steps_are_sharded(eqn: JaxprEqn, args: Sequence[Atom], plan: _spmd.Plan) -> bool:
  steps: set[int] = set()
  others: set[int] = set()
  for atom, inner in zip(args, eqn.params["jaxpr"].in_avals):
    sharding = plan.sharding(atom) if isinstance(atom, int) else []
    if len(sharding) > len(rule.shape_of(inner)):
      steps.update(sharding.pop(0))
    others.update(*sharding)
  return bool(steps) and not others
