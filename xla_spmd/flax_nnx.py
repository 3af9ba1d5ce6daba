"""Carries out the in-place updates that a function makes to the Flax NNX variables it is given.

Tracing works on copies of the arguments, so under `jax.jit` such an update is lost unless the
function returns the variable. Here the caller's variable gets the new value. Flax is not imported:
a program that has not imported it has no variables.
"""

import collections
import sys
from collections.abc import Collection, Mapping
from typing import Any

import jax


def _leaves(tree: Any, *kinds: str) -> list[Any]:
  """The outermost nodes of `tree` that are instances of NNX's classes with these names."""
  nnx = sys.modules.get("flax.nnx")
  if nnx is None:
    return []
  types = tuple(getattr(nnx, kind) for kind in kinds)
  leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, types))
  return [x for x in leaves if isinstance(x, types)]


class Watcher:
  """Remembers the arguments of a trace as they were before the function ran."""

  def __init__(self, arguments: Any):
    self.variables = _leaves(arguments, "Variable")
    self.values = [jax.tree.leaves(variable) for variable in self.variables]
    self._objects = [(x, len(jax.tree.leaves(x))) for x in _leaves(arguments, "Pytree")]

  def updates(self, results: Any, donated: Collection[int]) -> dict[int, Any]:
    """The new values that would be lost, by the number of their variable.

    With them go those that are unchanged but `donated`, by `id`, so that no object is half dead.
    """
    returned = {id(x) for kind in ("Variable", "Pytree") for x in _leaves(results, kind)}
    for x, count in self._objects:
      if id(x) not in returned and count != len(jax.tree.leaves(x)):
        raise ValueError(
          f"the function adds variables to the {type(x).__name__} that it is given, or removes "
          "some, and that would be lost: return the object, or use `nnx.split` and `nnx.merge`"
        )
    lost, dying = [], []
    for n, (variable, before) in enumerate(zip(self.variables, self.values)):
      if id(variable) not in returned:
        if list(map(id, jax.tree.leaves(variable))) != list(map(id, before)):
          lost.append(n)
        elif any(id(x) in donated for x in before):
          dying.append(n)
    return {n: self.variables[n].get_raw_value() for n in (lost + dying if lost else ())}


def write_back(arguments: Any, updates: Mapping[int, Any]) -> None:
  variables = _leaves(arguments, "Variable")
  for n, value in updates.items():
    variables[n].set_raw_value(value)


def refuse_shared(arguments: Any, updates: Collection[int]) -> None:
  """A pytree has a copy of a shared variable in each place, and the copies would drift apart."""
  variables = _leaves(arguments, "Variable")
  counts = collections.Counter(map(id, variables))
  if shared := [variables[n] for n in updates if counts[id(variables[n])] > 1]:
    raise ValueError(
      f"the function updates a {type(shared[0]).__name__} that its arguments hold more than once, "
      "as with tied weights: pass the state from `nnx.split`, and `nnx.merge` it inside"
    )
