"""Which operands of each kernel are intermediates of the program, whose memory XLA chooses."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Literal, jaxprs_in_params

from smalti.jaxlib_ext.jaxprs import calls
from smalti.pallas.integration import hook

_INLINED = calls.PRIMITIVES | {"shard_map"}

_found: weakref.WeakKeyDictionary[Any, dict[int, frozenset[int]]] = weakref.WeakKeyDictionary()


def by_kernel(program: Any) -> dict[int, frozenset[int]]:
  """By the `id` of a kernel's jaxpr: places among its inputs, then outputs.

  Calls may share a jaxpr. Then the one with the fewest counts, as the hardest to fit.
  """
  if program not in _found:
    found = _internal_operands(program, set(program.invars), set(_variables(program.outvars)))
    _found[program] = dict(sorted(found, key=lambda item: -len(item[1])))
  return _found[program]


def _variables(atoms: Sequence[Any]) -> list[Any]:
  return [None if isinstance(atom, Literal) else atom for atom in atoms]


def _internal_operands(
  jaxpr: Any, arguments: set[Any], results: set[Any]
) -> Iterator[tuple[int, frozenset[int]]]:
  """For each kernel's jaxpr, the operands that are not the program's own arguments or results."""
  free = [e for e in jaxpr.eqns if _keeps_tiles(e)]
  for eqn in free:
    arguments.update(eqn.outvars if eqn.invars[0] in arguments else ())
  for eqn in reversed(free):
    results.update(eqn.invars if eqn.outvars[0] in results else ())
  outer = (arguments | results) - {None}
  for eqn in jaxpr.eqns:
    inputs = _variables(eqn.invars)
    if eqn.primitive in hook.FRONTENDS:
      if "jaxpr" in eqn.params:
        operands = enumerate([*inputs, *eqn.outvars])
        yield id(eqn.params["jaxpr"]), frozenset(i for i, v in operands if v not in outer)
      continue
    for inner in jaxprs_in_params(eqn.params):
      sides = (inner.invars, inputs), (_variables(inner.outvars), eqn.outvars)
      passed = [{ours for ours, theirs in zip(*side) if theirs in outer} for side in sides]
      yield from _internal_operands(
        inner, *(passed if eqn.primitive.name in _INLINED else (set(), set()))
      )


def _keeps_tiles(eqn: Any) -> bool:
  """Whether `eqn` only renames the leading dimensions of an array, which XLA does in place."""
  if eqn.primitive.name not in ("reshape", "squeeze", "broadcast_in_dim"):
    return False
  old, new = eqn.invars[0].aval, eqn.outvars[0].aval
  is_variable = not isinstance(eqn.invars[0], Literal)
  return is_variable and old.size == new.size and old.shape[-2:] == new.shape[-2:]
