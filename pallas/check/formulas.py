"""Integers as functions of a kernel's position, to tell which branches a step or a thread takes."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

_MOST_NODES = 64  # A guard is short, and an unrolled loop's sums are not worth following.

Position = Mapping[Hashable, int]  # By a grid axis's number, or by a mesh axis's name.


def _quotient(a: int, b: int) -> int | None:
  return abs(a) // abs(b) * (1 if a * b >= 0 else -1) if b else None


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
  **{name: getattr(operator, name) for name in "add sub mul neg eq ne lt le gt ge xor".split()},
  **dict.fromkeys(("convert_element_type", "multiple_of", "copy", "stage"), lambda x: x),
  "min": min,
  "max": max,
  "and": operator.and_,
  "or": operator.or_,
  "not": operator.not_,
  "sign": lambda x: (x > 0) - (x < 0),
  "div": _quotient,
  "rem": lambda a, b: a - b * q if (q := _quotient(a, b)) is not None else None,
  "clamp": lambda low, x, high: min(max(x, low), high),
  "select_n": lambda which, *cases: cases[min(max(which, 0), len(cases) - 1)],
}


def is_exact(eqn: Any) -> bool:
  """Whether `apply` gives the equation's one result."""
  name, aval = eqn.primitive.name, eqn.outvars[0].aval if eqn.outvars else None
  if name not in _ON_INTEGERS or getattr(aval, "shape", None) != ():
    return False
  kinds = {"not": "b", "convert_element_type": "iu"}.get(name, "biu")
  return getattr(eqn.outvars[0].aval.dtype, "kind", "?") in kinds


def apply(name: str, operands: Sequence[int | None]) -> int | None:
  """None stands for any value."""
  if name in ("and", "mul") and 0 in operands:
    return 0
  result = None if None in operands else _ON_INTEGERS[name](*operands)
  return None if result is None else int(result)


@dataclasses.dataclass(frozen=True)
class Index:
  """Along one axis."""

  axis: Hashable


@dataclasses.dataclass(frozen=True)
class Operation:
  name: str
  operands: tuple["Formula", ...]
  nodes: int


Formula = Index | Operation | int | None


def of(eqn: Any, operands: Sequence[Formula]) -> Formula:
  if all(x is None for x in operands) or not is_exact(eqn):
    return None
  if all(isinstance(x, int) for x in operands):
    return apply(eqn.primitive.name, operands)  # type: ignore[arg-type]
  nodes = 1 + sum(x.nodes if isinstance(x, Operation) else 1 for x in operands)
  return Operation(eqn.primitive.name, tuple(operands), nodes) if nodes <= _MOST_NODES else None


def evaluate(formula: Formula, at: Position) -> int | None:
  match formula:
    case Index(axis):
      return at.get(axis)
    case Operation(name, operands):
      return apply(name, [evaluate(x, at) for x in operands])
  return formula


@dataclasses.dataclass(frozen=True)
class Guard:
  """What is inside runs if `index` picks `branch`. An index past the last branch picks that."""

  index: Formula
  branch: int = 0
  branches: int = 1

  def holds(self, at: Position) -> bool | None:
    index = evaluate(self.index, at)
    return None if index is None else min(max(index, 0), self.branches - 1) == self.branch
