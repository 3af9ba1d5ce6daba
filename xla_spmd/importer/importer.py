"""Turns a jaxpr into a graph: inlines calls, and looks up each equation's rule."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.importer import calls, control_flow, folding, handler, maps, shardings  # noqa: F401
from smalti.xla_spmd.importer.graph import Atom, Graph, Node
from smalti.xla_spmd.importer.rewrites import Rewrites
from smalti.xla_spmd.jaxprs import jax_internals, source_lines
from smalti.xla_spmd.kernels import mesh_call, pallas_call  # noqa: F401
from smalti.xla_spmd.rules import intervals, rule, table
from smalti.xla_spmd.rules.rule import Expansion, Operation, Rule

_IDENTITIES = frozenset(
  "copy layout_constraint name stage stop_gradient with_memory_space_constraint".split()
)

# An op with empty results is replaced by zeros, which are made of these.
_MAKE_ARRAYS = frozenset(["broadcast_in_dim", "random_wrap"])


class Importer:
  def __init__(self, graph: Graph, target: rule.Target, loops: maps.Loops, rewrites: Rewrites):
    self.graph = graph
    self.target = target
    self.loops = loops
    self._rewrites = rewrites
    self._known: dict[Any, Rule | Jaxpr] = {}
    self._absorbed: list[Node] = []

  def inline(self, jaxpr: Jaxpr, args: Sequence[Atom], own_lines: bool = True) -> list[Atom]:
    """Adds the equations of `jaxpr` to the current block, under their own lines or the caller's."""
    if jaxpr.is_high:
      jaxpr = jax_internals.simplified(jaxpr)
    graph, caller = self.graph, self.graph.origin
    # A library's jaxpr is cached, and its equations remember only its first caller.
    file = jaxpr.debug_info.func_filename
    own_lines &= caller is None or (file is not None and source_lines.is_users(file))
    inputs = jax_internals.inputs(jaxpr)
    consts = [graph.constant(c, var.aval) for c, var in zip(jax_internals.consts(jaxpr), inputs)]
    env: dict[Any, Atom] = dict(zip(inputs, [*consts, *args], strict=True))
    for eqn in jaxpr.eqns:
      if own_lines:
        graph.origin = eqn
      operands = [self._literal(v) if isinstance(v, Literal) else env[v] for v in eqn.invars]
      env.update(zip(eqn.outvars, self._equation(eqn, operands)))
    graph.origin = caller
    return [self._literal(v) if isinstance(v, Literal) else env[v] for v in jaxpr.outvars]

  def expand(self, function: Callable[..., Any], eqn: JaxprEqn, args: Sequence[Atom]) -> list[Atom]:
    """Adds `function(*args)` in place of `eqn`."""
    return self.inline(self._trace(function, eqn, args), args, own_lines=False)

  def finish(self) -> None:
    """Drops the slices that only concatenations read, as those read the sliced value."""
    used = {a for node in self.graph.nodes for a in node.operands if isinstance(a, int)}
    for node in self._absorbed:
      if used.isdisjoint(node.results):
        self.graph.drop(node)

  def _equation(self, eqn: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
    name = eqn.primitive.name
    if name in _IDENTITIES:
      return operands
    if (handle := handler.HANDLERS.get(name)) is not None:
      return handle(self, eqn, operands)
    if name == "concatenate" and 0 not in rule.shape_of(eqn.outvars[0].aval):
      return self._concatenate(eqn, operands)
    found = self._cached_look_up(eqn, operands)
    if not isinstance(found, Rule):
      return self.inline(found, operands, own_lines=False)
    if expansion := self._rewrites.replacement(self.graph, eqn, found):
      return self.expand(expansion.function, eqn, operands)
    return self.graph.op(found, eqn, operands).results

  def _cached_look_up(self, eqn: JaxprEqn, operands: list[Atom]) -> Rule | Jaxpr:
    constants: Sequence[np.ndarray | None] = ()
    if eqn.primitive.name in rule.READS_INDICES:
      constants = [folding.constant(self.graph, atom) for atom in operands]
    key = (
      eqn.primitive,
      eqn.ctx,
      tuple(eqn.params.items()),
      *[v.aval for v in eqn.invars],
      *[c if c is None else c.tobytes() for c in constants],
    )
    try:
      found = self._known.get(key)
    except TypeError:  # A parameter cannot be hashed.
      return self._look_up(eqn, operands, constants)
    if found is None:
      found = self._known[key] = self._look_up(eqn, operands, constants)
    return found

  def _look_up(
    self, eqn: JaxprEqn, operands: list[Atom], constants: Sequence[np.ndarray | None]
  ) -> Rule | Jaxpr:
    name = eqn.primitive.name
    ins: list[Any] = [v.aval for v in eqn.invars]
    outs: list[Any] = [v.aval for v in eqn.outvars]
    op = Operation(name, eqn.params, ins, outs, constants, self.target)
    all_empty = bool(outs) and all(0 in rule.shape_of(aval) for aval in outs)
    if all_empty and not eqn.effects and name not in _MAKE_ARRAYS:
      return self._trace(lambda *_: [elements.zeros(a.shape, a.dtype) for a in outs], eqn, operands)
    found = table.look_up(op)
    return self._trace(found.function, eqn, operands) if isinstance(found, Expansion) else found

  def _trace(self, function: Callable[..., Any], eqn: JaxprEqn, args: Sequence[Atom]) -> Jaxpr:
    with jax_internals.context_of(eqn):
      avals = [jax_internals.on_this_mesh(self.graph.aval(atom)) for atom in args]
      jaxpr = jax_internals.trace(function, avals)
    return jax_internals.simplified(jaxpr)

  def _concatenate(self, eqn: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
    """Reads slices at their source, so that their elements move once and not twice."""
    dim = eqn.params["dimension"]
    sources: dict[Atom, int] = {}
    parts = []
    for atom in operands:
      shape, start = self.graph.shape(atom), 0
      if not shape[dim]:
        continue
      node = self.graph.producers[atom] if isinstance(atom, int) else None
      if node and node.eqn and _slices_only(node.eqn, dim):
        self._absorbed.append(node)
        atom, start = node.operands[0], node.eqn.params["start_indices"][dim]
      parts.append(intervals.Part(sources.setdefault(atom, len(sources)), int(start), shape[dim]))
    key = (rule.shape_of(eqn.outvars[0].aval), dim, tuple(parts))
    if key not in self._known:
      self._known[key] = intervals.concatenation(*key)
    found = self._known[key]
    assert isinstance(found, Rule)
    return self.graph.op(found, eqn, list(sources)).results

  def _literal(self, literal: Literal) -> Atom:
    is_array = rule.shape_of(literal.aval)
    return self.graph.constant(literal.val, literal.aval) if is_array else literal


def _slices_only(eqn: JaxprEqn, dim: int) -> bool:
  if eqn.primitive.name != "slice" or any(s != 1 for s in eqn.params["strides"] or ()):
    return False
  old, new = rule.shape_of(eqn.invars[0].aval), rule.shape_of(eqn.outvars[0].aval)
  return old[:dim] == new[:dim] and old[dim + 1 :] == new[dim + 1 :]
