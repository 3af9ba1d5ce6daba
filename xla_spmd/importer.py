"""Turns a jaxpr into a graph: inlines calls, and looks up each equation's rule."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from smalti.jaxlib_ext.arrays import geometry
from smalti.xla_spmd import elements, jax_internals, regions, rule, rules, source_lines
from smalti.xla_spmd.graph import Atom, Graph, Node
from smalti.xla_spmd.rule import Expansion, Operation, Rule
from smalti.xla_spmd.rules import intervals

del rules  # Imported to fill the table.

_IDENTITIES = frozenset(
  "copy layout_constraint name stage stop_gradient with_memory_space_constraint".split()
)

# An op with empty results is replaced by zeros, which are made of these.
_MAKE_ARRAYS = frozenset(["broadcast_in_dim", "random_wrap"])

# Enough arithmetic to see through the way jax.numpy builds a constant index.
_FOLDS: dict[str, Callable[..., Any]] = {
  "add": np.add,
  "broadcast_in_dim": lambda x, shape, **_: np.broadcast_to(x, shape) if x.size == 1 else None,
  "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
  "convert_element_type": lambda x, new_dtype, **_: x.astype(new_dtype),
  "lt": np.less,
  "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}
_MAX_FOLDED_SIZE = 16
_MAX_FOLDED_DEPTH = 6


class Importer:
  def __init__(self, graph: Graph, platform: str, mapped: frozenset[JaxprEqn] = frozenset()):
    self.graph = graph
    self.platform = platform
    # Scans whose steps are to be shared among devices, and those whose steps could be.
    self.mapped = mapped
    self.mappable: list[tuple[JaxprEqn, Sequence[Atom]]] = []
    self._known: dict[Any, Rule | Jaxpr] = {}
    self._producers: dict[int, Node] = {}
    self._constants: dict[int, Any] = {}
    self._absorbed: list[Node] = []

  def inline(self, jaxpr: Jaxpr, args: Sequence[Atom], own_lines: bool = True) -> list[Atom]:
    """Adds the equations of `jaxpr` to the current block, under their own lines or the caller's."""
    if jaxpr.is_high:
      jaxpr = jax_internals.simplified(jaxpr)
    graph, caller = self.graph, self.graph.origin
    # A library's jaxpr is cached, and its equations remember only its first caller.
    file = jaxpr.debug_info.func_filename
    own_lines &= caller is None or (file is not None and source_lines.is_users(file))
    consts = [self._constant(c, var.aval) for c, var in zip(jaxpr.consts, jaxpr.constvars)]
    env: dict[Any, Atom] = dict(zip(jaxpr.all_invars, [*consts, *args], strict=True))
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
    if (handler := regions.HANDLERS.get(name)) is not None:
      return handler(self, eqn, operands)
    if name == "concatenate" and eqn.outvars[0].aval.size:  # type: ignore[attr-defined]
      return self._concatenate(eqn, operands)

    constants: Sequence[np.ndarray | None] = ()
    if name in rule.READS_INDICES:
      constants = [self._fold(atom) for atom in operands]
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
      found = self._look_up(eqn, operands, constants)
    if found is None:
      found = self._known[key] = self._look_up(eqn, operands, constants)
    if isinstance(found, Jaxpr):
      return self.inline(found, operands, own_lines=False)
    return self._add(found, eqn, operands)

  def _add(self, found: Rule, eqn: JaxprEqn, operands: Sequence[Atom]) -> Sequence[Atom]:
    node = self.graph.op(found, eqn, operands)
    if node.results:
      self._producers[node.results[0]] = node
    return node.results

  def _look_up(
    self, eqn: JaxprEqn, operands: list[Atom], constants: Sequence[np.ndarray | None]
  ) -> Rule | Jaxpr:
    name = eqn.primitive.name
    ins: list[Any] = [v.aval for v in eqn.invars]
    outs: list[Any] = [v.aval for v in eqn.outvars]
    op = Operation(name, eqn.params, ins, outs, constants, self.platform)
    all_empty = bool(outs) and all(0 in rule.shape_of(aval) for aval in outs)
    if all_empty and not eqn.effects and name not in _MAKE_ARRAYS:
      return self._trace(lambda *_: [elements.zeros(a.shape, a.dtype) for a in outs], eqn, operands)
    function = rule.RULES.get(name)
    found = function(op) if function else rule.replicated(op, "it has no sharding rule")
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
      node = self._producers.get(atom) if isinstance(atom, int) else None
      if node and node.eqn and _slices_only(node.eqn, dim):
        self._absorbed.append(node)
        atom, start = node.operands[0], node.eqn.params["start_indices"][dim]
      parts.append(intervals.Part(sources.setdefault(atom, len(sources)), int(start), shape[dim]))
    key = (rule.shape_of(eqn.outvars[0].aval), dim, tuple(parts))
    if key not in self._known:
      self._known[key] = intervals.concatenation(*key)
    found = self._known[key]
    assert isinstance(found, Rule)
    return self._add(found, eqn, list(sources))

  def _literal(self, literal: Literal) -> Atom:
    return self._constant(literal.val, literal.aval) if rule.shape_of(literal.aval) else literal

  def _constant(self, value: Any, aval: Any) -> int:
    mesh = getattr(getattr(value, "sharding", None), "mesh", None)
    if mesh is not None and jax.sharding.AxisType.Explicit in mesh.axis_types:
      # `shard_map` cannot close over an array on explicit axes.
      value = jax.device_put(value, jax.NamedSharding(geometry.with_auto_axes(mesh), jax.P()))
    node = self.graph.source(aval, [()] * len(rule.shape_of(aval)))
    node.run = lambda machine: machine.define(node, value)
    self.graph.block.append(node)
    self._constants[node.results[0]] = value
    return node.results[0]

  def _fold(self, atom: Atom, depth: int = _MAX_FOLDED_DEPTH) -> np.ndarray | None:
    """The elements of a small array of integers, if they are known now."""
    aval = self.graph.aval(atom)
    if getattr(aval.dtype, "kind", "") not in ("b", "i", "u") or aval.size > _MAX_FOLDED_SIZE:
      return None
    if not isinstance(atom, int):
      return np.asarray(atom.val, aval.dtype)
    if atom in self._constants:
      value = self._constants[atom]
      return None if isinstance(value, jax.core.Tracer | jax.Array) else np.asarray(value)
    node = self._producers.get(atom)
    if not depth or not node or not node.eqn or node.eqn.primitive.name not in _FOLDS:
      return None
    inputs = [self._fold(operand, depth - 1) for operand in node.operands]
    if len(inputs) != len(node.eqn.invars) or any(x is None for x in inputs):
      return None
    value = _FOLDS[node.eqn.primitive.name](*inputs, **node.eqn.params)
    # A concatenation that absorbed a slice has other operands than its equation.
    return None if value is None or np.shape(value) != aval.shape else np.asarray(value)


def _slices_only(eqn: JaxprEqn, dim: int) -> bool:
  if eqn.primitive.name != "slice" or any(s != 1 for s in eqn.params["strides"] or ()):
    return False
  old, new = rule.shape_of(eqn.invars[0].aval), rule.shape_of(eqn.outvars[0].aval)
  return old[:dim] == new[:dim] and old[dim + 1 :] == new[dim + 1 :]
