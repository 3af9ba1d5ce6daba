"""The values of a traced function, each computed only if a kernel's control follows from it.

A value is given, or has a recipe, or is unknown for a reason that the report can state. Inside a
loop it may also depend on parameters, which stand for the loop's carry and rows.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

MAX_ELEMENTS = 1 << 24  # Of any array on the way to a kernel's scalars.
_TOO_LARGE = f"an array of over {MAX_ELEMENTS:,} elements"
# What is computed runs once, on little data, so compiling it is what takes the time.
_HASTY: dict[str, Any] = {"xla_backend_optimization_level": 0}

Function = Callable[..., Sequence[Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class _Recipe:
  function: Function
  inputs: Sequence[Value]
  serial: int = dataclasses.field(default_factory=itertools.count().__next__)


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
  shape: tuple[int, ...]
  dtype: Any
  data: Any = None
  source: tuple[_Recipe, int] | None = None
  unknown: str = ""  # What it follows from that is not to be had, if anything.
  parameters: frozenset[object] = frozenset()  # The loops whose iteration it depends on.
  assumed: frozenset[str] = frozenset()  # What the report must say, if the value is used.


def _type(like: Any) -> tuple[tuple[int, ...], Any]:
  """A token has neither shape nor dtype."""
  return getattr(like, "shape", ()), getattr(like, "dtype", np.dtype(bool))


def _is_large(like: Any) -> bool:
  return math.prod(_type(like)[0]) > MAX_ELEMENTS


def given(data: Any, like: Any) -> Value:
  return unknown(like, _TOO_LARGE) if _is_large(like) else Value(*_type(like), data)


def unknown(like: Any, reason: str) -> Value:
  return Value(*_type(like), unknown=reason)


def parameter(like: Any, loop: object) -> Value:
  return Value(*_type(like), parameters=frozenset({loop}))


def apply(function: Function, inputs: Sequence[Value], results: Sequence[Any]) -> list[Value]:
  """What the JAX function will give. `results` have the shapes and dtypes of that."""
  if reason := next((x.unknown for x in inputs if x.unknown), ""):
    return [unknown(like, reason) for like in results]
  recipe = _Recipe(function, inputs)
  loops = frozenset().union(*(x.parameters for x in inputs))
  assumed = frozenset().union(*(x.assumed for x in inputs))
  made = [Value(*_type(x), None, (recipe, i), "", loops, assumed) for i, x in enumerate(results)]
  return [unknown(x, _TOO_LARGE) if _is_large(x) else x for x in made]


def assuming(x: Value, assumption: str) -> Value:
  return dataclasses.replace(x, assumed=x.assumed | {assumption})


def close(
  outputs: Sequence[Value], arguments: Sequence[Value], is_inside: Callable[[Value], bool]
) -> tuple[Function, list[Value]]:
  """A JAX function that gives `outputs`, and the values that it takes after `arguments`.

  It follows the recipes of the values that are inside, and takes the others as they are.
  """
  recipes: set[_Recipe] = set()
  captured: dict[Value, None] = {}
  pending, bound = list(outputs), set(arguments)
  while pending:
    x = pending.pop()
    if not (x.source and is_inside(x)):
      captured.update({} if x in bound else {x: None})
    elif x.source[0] not in recipes:
      recipes.add(x.source[0])
      pending += x.source[0].inputs

  def function(*arrays: Any) -> list[Any]:
    taken, made = dict(zip([*arguments, *captured], arrays, strict=True)), dict[_Recipe, Any]()

    def read(x: Value) -> Any:
      return taken[x] if x in taken or not x.source else made[x.source[0]][x.source[1]]

    for recipe in sorted(recipes, key=lambda recipe: recipe.serial):
      made[recipe] = recipe.function(*map(read, recipe.inputs))
    return list(map(read, outputs))

  return function, list(captured)


def compute(wanted: Iterable[Value]) -> dict[Value, np.ndarray]:
  """None of them may be unknown, or depend on a loop. One compilation serves for all."""
  distinct = dict.fromkeys(wanted)
  found = {x: np.asarray(x.data) for x in distinct if not x.source}
  if outputs := [x for x in distinct if x.source]:
    function, captured = close(outputs, [], lambda x: True)
    arrays = [_on_host(x.data) for x in captured if x.shape]

    def with_scalars(*arrays: Any) -> Sequence[Any]:
      rest = iter(arrays)
      return function(*(next(rest) if x.shape else _on_host(x.data) for x in captured))

    results = jax.jit(with_scalars).lower(*arrays).compile(_HASTY)(*arrays)
    found.update(zip(outputs, map(np.asarray, results)))
  return found


def _on_host(x: Any) -> Any:
  """Arguments may lie on any devices. Keys have no NumPy form."""
  is_plain = isinstance(x, jax.Array) and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)
  return np.asarray(x) if is_plain else x
