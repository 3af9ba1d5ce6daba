"""Plans a jaxpr over a mesh."""

import dataclasses
from collections.abc import Sequence

import jax
from jax.extend.core import Jaxpr

from smalti.xla_spmd.device.collectives import Group
from smalti.xla_spmd.importer import maps, rewrites
from smalti.xla_spmd.importer.graph import Graph, Node
from smalti.xla_spmd.importer.importer import Importer
from smalti.xla_spmd.jaxprs import jax_internals
from smalti.xla_spmd.planner import _planner
from smalti.xla_spmd.rules import rule


@dataclasses.dataclass(frozen=True)
class Program:
  graph: Graph
  inputs: Sequence[Node]
  outputs: Sequence[Node]
  problem: _planner.Program
  plan: _planner.Plan

  def spec(self, node: Node) -> jax.P:
    """How an input or output is sharded."""
    entries = list(map(self.graph.entry, self.plan.sharding(node.results[0])))
    while entries and entries[-1] is None:
      entries.pop()
    return jax.P(*entries)

  def is_constrained(self, output: Node) -> bool:
    """Whether the function itself states the sharding of a result."""
    (atom,) = output.operands
    return isinstance(atom, int) and atom in self.graph.constrained

  def group(self, axes: Sequence[int]) -> Group:
    return Group(self.graph.mesh, tuple(axes))

  def site(self, node: Node) -> rule.Site:
    assert node.eqn is not None
    groups = map(self.group, self.plan.axes(node.index))
    splits = [rule.Split(g, f.size) for f, g in zip(node.rule.factors, groups)]
    results = self.plan.buffers(node.index)[len(node.operands) :]
    shapes = [tuple(self.plan.buffer(buffer).shape) for buffer in results]
    return rule.Site(node.eqn, splits, shapes, self.group(range(len(self.graph.mesh.axis_names))))


def make(
  jaxpr: Jaxpr,
  target: rule.Target,
  in_specs: Sequence[jax.P | None],
  out_specs: Sequence[jax.P | None],
) -> Program:
  """A spec of None leaves that sharding to the planner."""
  mesh = target.mesh.abstract_mesh
  across_steps: frozenset[maps.LoopPath] = frozenset()
  rewritten: rewrites.Found = {}
  while True:
    graph, loops = Graph(mesh), maps.Loops(across_steps)
    replacements = rewrites.Rewrites(rewritten)
    importer = Importer(graph, target, loops, replacements)
    inputs = [
      graph.source(aval, graph.pins_of(spec, aval))
      for aval, spec in zip(jaxpr.in_avals, in_specs, strict=True)
    ]
    with jax_internals.ambient_mesh(mesh):
      results = importer.inline(jax_internals.simplified(jaxpr), [n.results[0] for n in inputs])
    outputs = [
      graph.edge(atom, pins=graph.pins_of(spec, graph.aval(atom)))
      for atom, spec in zip(results, out_specs, strict=True)
    ]
    importer.finish()
    problem = graph.program()
    plan = _planner.Plan(problem)
    more = loops.better_across_steps(graph, plan)
    with jax_internals.ambient_mesh(mesh):
      wanted = {} if more else replacements.wanted(graph, plan)
    if not more and not wanted:
      return Program(graph, inputs, outputs, problem, plan)
    across_steps |= more
    rewritten = {**rewritten, **wanted}
