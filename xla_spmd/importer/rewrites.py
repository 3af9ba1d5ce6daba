"""Ops that are replaced once a plan shows how they are sharded.

Each starts under its rule's factors. The program is imported again if `Rule.rewrite` then has a
function to put in the place of any.
"""

import collections
from collections.abc import Hashable, Mapping, Sequence

import jax
from jax.extend.core import JaxprEqn

from smalti.xla_spmd.importer.graph import Graph, Node
from smalti.xla_spmd.planner import _planner
from smalti.xla_spmd.rules.rule import Expansion, Rule, shape_of

# By op: the spec of each operand and then each result, with an entry for every dimension.
Found = Mapping[Hashable, Sequence[jax.P]]


class Rewrites:
  """Meets the ops of one import. An op is named by its shapes, and its number among those alike.

  An earlier rewrite may shift the numbers. That is harmless, as a rewrite is right for any specs.
  """

  def __init__(self, found: Found):
    self._found = found
    self._counts: collections.Counter[Hashable] = collections.Counter()
    self._kept: dict[Hashable, int] = {}  # The number of each node that is not rewritten.

  def replacement(self, graph: Graph, eqn: JaxprEqn, rule: Rule) -> Expansion | None:
    """If there is none, the op must be the next node of `graph`."""
    if rule.rewrite is None:
      return None
    kind = eqn.primitive.name, *(shape_of(var.aval) for var in (*eqn.invars, *eqn.outvars))
    self._counts[kind] += 1
    name = kind, self._counts[kind]
    expansion = rule.rewrite(self._found[name]) if name in self._found else None
    if expansion is None:
      self._kept[name] = len(graph.nodes)
    return expansion

  def wanted(self, graph: Graph, plan: _planner.Plan) -> Found:
    """The specs of the ops that the next import should rewrite."""
    found = {}
    for name, number in self._kept.items():
      node = graph.nodes[number]
      specs = [jax.P(*map(graph.entry, sharding)) for sharding in shardings_around(node, plan)]
      if node.rule.rewrite and node.rule.rewrite(specs):
        found[name] = specs
    return found


def shardings_around(node: Node, plan: _planner.Plan) -> list[list[list[int]]]:
  """The axes of each dimension of each operand and result.

  Those of a dimension that the op needs whole are the ones that it loses for that.
  """
  by_factor = plan.axes(node.index)
  found: list[list[list[int]]] = []
  for n, (atom, dims) in enumerate(zip([*node.operands, *node.results], node.rule.tensors)):
    if not isinstance(atom, int):
      found.append([])
      continue
    held = plan.sharding(atom)
    if n < len(node.operands):  # It may be planned whole only because the op needs it so.
      held = [own or inherited for own, inherited in zip(held, plan.inherited(atom))]
    used = {axis for axes in by_factor for axis in axes}
    sharding = []
    for dim, axes in zip(dims, held):
      lost = [] if dim else [axis for axis in axes if axis not in used]
      used.update(lost)
      sharding.append(by_factor[dim.factor] if dim and not dim.lends else lost)
    found.append(sharding)
  return found
