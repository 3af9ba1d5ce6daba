"""A program as the planner takes it: numbered values, and a flat list of ops with their rules."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.extend.core import JaxprEqn, Literal

from smalti.jaxlib_ext.arrays import geometry
from smalti.xla_spmd.planner import _planner
from smalti.xla_spmd.rules import rule
from smalti.xla_spmd.rules.rule import Rule

# A value's number, or a scalar.
Atom = int | Literal

# The mesh axes of each dimension, or None where the planner may choose.
Pins = Sequence[Sequence[int] | None]

NONE = -1

# To the planner, all scalar literals are this one value.
LITERAL = 0


@dataclasses.dataclass(slots=True, eq=False)
class Node:
  """One op. One without an equation is an edge: it hands its operand on, in another sharding."""

  index: int
  rule: Rule
  operands: Sequence[Atom]
  results: Sequence[int]
  eqn: JaxprEqn | None
  # The equation whose source line the user knows this op by.
  origin: JaxprEqn | None
  # These two are the fields of `Op` in `planner/program.h`.
  parent: int
  anchor: int = NONE
  # Runs the op, if its rule does not: control flow, for one.
  run: Callable[["Interpreter"], None] | None = None


class Interpreter(Protocol):
  """What runs a graph on one device, as the code of an op sees it."""

  def call(
    self, entries: Sequence[Node], args: Sequence[Any], block: list[Node], yields: Sequence[Node]
  ) -> list[Any]:
    """Runs `block`, from the edges that enter it to those that leave it."""

  def operand(self, edge: Node) -> Any: ...
  def operands(self, edges: Sequence[Node]) -> list[Any]: ...
  def define(self, node: Node, *arrays: Any) -> None: ...
  def define_all(self, edges: Sequence[Node], arrays: Sequence[Any]) -> None: ...


class Graph:
  def __init__(self, mesh: jax.sharding.AbstractMesh):
    self.mesh = mesh
    self.avals: list[Any] = [jax.core.ShapedArray((), bool)]
    self.nodes: list[Node] = []
    # By value.
    self.producers: dict[int, Node] = {}
    self.constants: dict[int, Any] = {}
    self.constrained: set[int] = set()  # The results of constraints.
    # Where new ops go, and whose line they get.
    self.block: list[Node] = []
    self.parent = NONE
    self.origin: JaxprEqn | None = None
    self._pins: list[tuple[int, int, Sequence[int]]] = []
    self._ties: list[tuple[int, int]] = []
    self._edge_rules: dict[Any, Rule] = {}
    self._axis_of = {name: n for n, name in enumerate(mesh.axis_names)}
    self._node(Rule((), [[]]), [], [LITERAL], None)

  def aval(self, atom: Atom) -> Any:
    return self.avals[atom] if isinstance(atom, int) else atom.aval

  def shape(self, atom: Atom) -> tuple[int, ...]:
    return rule.shape_of(self.aval(atom))

  def pins_of(self, spec: jax.P | None, aval: Any) -> Pins:
    """Axes of size one split nothing, and are left out. None pins nothing."""
    if spec is None:
      return ()
    return [
      None
      if entry is jax.P.UNCONSTRAINED
      else [self._axis_of[a] for a in geometry.axis_names(entry) if self.mesh.shape[a] > 1]
      for entry in geometry.entries(spec, len(rule.shape_of(aval)))
    ]

  def entry(self, axes: Sequence[int]) -> Any:
    """The entry of a PartitionSpec for a dimension that has `axes`."""
    names = tuple(self.mesh.axis_names[axis] for axis in axes)
    return names[0] if len(names) == 1 else names or None

  def op(self, rule: Rule, eqn: JaxprEqn, operands: Sequence[Atom]) -> Node:
    first = len(self.avals)
    self.avals += [var.aval for var in eqn.outvars]
    node = self._node(rule, operands, range(first, len(self.avals)), eqn)
    self.block.append(node)
    return node

  def marker(self, eqn: JaxprEqn | None) -> Node:
    """An op with no operands or results, to be given code of its own to `run`."""
    node = self._node(_NOTHING, (), (), eqn)
    self.block.append(node)
    return node

  def source(self, aval: Any, pins: Pins = ()) -> Node:
    """A value that comes from outside."""
    shape = rule.shape_of(aval)
    node = self._node(self._edge_rule(None, shape), (), [self._value(aval, pins)], None)
    node.anchor = 0
    return node

  def edge(
    self,
    operand: Atom,
    aval: Any = None,
    *,
    pins: Pins = (),
    tie: int = NONE,
    follows: bool = False,
  ) -> Node:
    """Hands `operand` on as a new value, whose sharding it must take.

    Args:
      operand: The value to hand on.
      aval: The new value's type, if it has one leading dimension more or fewer, which is whole.
      pins: Fixes its sharding.
      tie: A value whose sharding it shares.
      follows: Makes it take the operand's sharding instead.
    """
    value = self._value(self.aval(operand) if aval is None else aval, pins)
    if tie != NONE:
      self._ties.append((value, tie))
    edge_rule = self._edge_rule(self.shape(operand), self.shape(value))
    node = self._node(edge_rule, [operand], [value], None)
    node.anchor = 0 if follows else 1
    return node

  def constant(self, value: Any, aval: Any) -> int:
    """An array that the program closes over. Every device holds all of it."""
    mesh = getattr(getattr(value, "sharding", None), "mesh", None)
    if mesh is not None and jax.sharding.AxisType.Explicit in mesh.axis_types:
      # `shard_map` cannot close over an array on explicit axes.
      value = jax.device_put(value, jax.NamedSharding(geometry.with_auto_axes(mesh), jax.P()))
    node = self.source(aval, [()] * len(rule.shape_of(aval)))
    node.run = lambda interpreter: interpreter.define(node, value)
    self.block.append(node)
    self.constants[node.results[0]] = value
    return node.results[0]

  def constrain(self, operand: Atom, pins: Pins) -> int:
    node = self.edge(operand, pins=pins)
    node.run = lambda interpreter: interpreter.define(node, interpreter.operand(node))
    self.block.append(node)
    self.constrained.add(node.results[0])
    return node.results[0]

  def drop(self, node: Node) -> None:
    node.rule, node.operands, node.results, node.run = _NOTHING, (), (), lambda _: None

  def program(self) -> _planner.Program:
    rules: dict[Rule, int] = {}
    ops = [
      (
        rules.setdefault(node.rule, len(rules)),
        [*(a if isinstance(a, int) else LITERAL for a in node.operands), *node.results],
        len(node.operands),
        node.parent,
        node.anchor,
      )
      for node in self.nodes
    ]
    values = [(rule.shape_of(aval), itemsize(aval)) for aval in self.avals]
    return _planner.Program(self.mesh.axis_sizes, list(rules), values, ops, self._pins, self._ties)

  def _value(self, aval: Any, pins: Pins) -> int:
    value = len(self.avals)
    self.avals.append(aval)
    self._pins += [(value, d, axes) for d, axes in enumerate(pins) if axes is not None]
    return value

  def _node(
    self, rule: Rule, operands: Sequence[Atom], results: Sequence[int], eqn: JaxprEqn | None
  ) -> Node:
    node = Node(len(self.nodes), rule, operands, results, eqn, self.origin, self.parent)
    self.nodes.append(node)
    for value in results:
      self.producers[value] = node
    return node

  def _edge_rule(self, *shapes: tuple[int, ...] | None) -> Rule:
    if shapes not in self._edge_rules:
      present = [shape for shape in shapes if shape is not None]
      common = min(present, key=len)
      dims = rule.dims_of(len(common))
      tensors = [[None] * (len(shape) - len(common)) + dims for shape in present]
      self._edge_rules[shapes] = Rule(rule.factors_of(common), tensors)
    return self._edge_rules[shapes]


_NOTHING = Rule((), ())


def itemsize(aval: Any) -> int:
  dtype = getattr(aval, "dtype", None)
  return getattr(dtype, "itemsize", 0)
