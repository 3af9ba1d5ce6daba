"""Evaluates index arithmetic with NumPy, while the program is being planned."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from smalti.xla_spmd.importer.graph import Atom, Graph
from smalti.xla_spmd.rules.rule import shape_of

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
  "add": np.add,
  "sub": np.subtract,
  "mul": np.multiply,
  "eq": np.equal,
  "ne": np.not_equal,
  "lt": np.less,
  "le": np.less_equal,
  "gt": np.greater,
  "ge": np.greater_equal,
  "and": np.bitwise_and,
  "or": np.bitwise_or,
  "not": np.invert,
  "convert_element_type": lambda x: x,
  "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
}

# Enough to see through the way jax.numpy builds a constant index.
_MAX_SIZE = 16
_MAX_DEPTH = 6


def _is_integral(aval: Any) -> bool:
  """NumPy and XLA agree on every operation on these, overflow included."""
  return getattr(getattr(aval, "dtype", None), "kind", "") in ("b", "i", "u")


def literal(atom: Literal) -> np.ndarray | None:
  aval: Any = atom.aval
  return np.asarray(atom.val, aval.dtype) if _is_integral(aval) else None


def elementwise(eqn: JaxprEqn, args: Sequence[Any]) -> np.ndarray | None:
  """The result of `eqn`, if it is arithmetic on integers that are all known. They broadcast."""
  function = _ELEMENTWISE.get(eqn.primitive.name)
  if function is None or eqn.params.get("out_dtype") is not None:
    return None
  aval: Any = eqn.outvars[0].aval
  if not _is_integral(aval) or not all(isinstance(arg, np.ndarray | np.generic) for arg in args):
    return None
  with np.errstate(over="ignore"):
    return np.asarray(function(*args)).astype(aval.dtype)


def constant(graph: Graph, atom: Atom, depth: int = _MAX_DEPTH) -> np.ndarray | None:
  """The elements of a small array of integers, if they are known now."""
  if not isinstance(atom, int):
    return literal(atom)
  aval = graph.aval(atom)
  if not _is_integral(aval) or aval.size > _MAX_SIZE:
    return None
  if atom in graph.constants:
    value = graph.constants[atom]
    return None if isinstance(value, jax.core.Tracer | jax.Array) else np.asarray(value, aval.dtype)
  node = graph.producers[atom]
  if not depth or node.eqn is None:
    return None
  # A concatenation that reads slices at their source has other operands than its equation.
  if [graph.shape(a) for a in node.operands] != [shape_of(v.aval) for v in node.eqn.invars]:
    return None
  args: list[Any] = []
  for operand in node.operands:
    args.append(constant(graph, operand, depth - 1))
    if args[-1] is None:
      return None
  match node.eqn.primitive.name:
    case "broadcast_in_dim" if args[0].size == 1:
      return np.broadcast_to(args[0], aval.shape)
    case "concatenate":
      return np.concatenate(args, node.eqn.params["dimension"])
  return elementwise(node.eqn, args)
