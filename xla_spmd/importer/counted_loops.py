"""Proves that step i of a counted loop touches only row i of the arrays that it carries.

`vmap` makes such a loop of a kernel whose prefetched scalars are batched:

  for i in range(n):
    y = dynamic_update_slice(y, f(dynamic_slice(x, i, 1)), i)
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from smalti.jaxlib_ext.jaxprs import calls
from smalti.xla_spmd.importer import folding
from smalti.xla_spmd.jaxprs import jax_internals
from smalti.xla_spmd.rules import rule


@dataclasses.dataclass(eq=False)
class _Array:
  """An operand of the loop, with whatever updates a step has made to it."""

  # Those of which step i has so far touched only row i.
  dims: set[int]


def row_dims(scan: JaxprEqn, counter: int, first: np.ndarray) -> list[int | None] | None:
  """For each constant and carry, the dimension of which step i touches only row i, if any.

  Returns None unless the operand `counter` counts up from `first`, and every other carry has one.
  """
  body, length = scan.params["jaxpr"], scan.params["length"]
  num_consts, num_carries = jax_internals.scan_counts(scan)
  arrays = [
    _Array({d for d, size in enumerate(rule.shape_of(aval)) if size == length})
    for aval in body.in_avals[: num_consts + num_carries]
  ]
  carried = [n for n in range(num_consts, len(arrays)) if n != counter]
  # This also bounds `length`, and so the arithmetic below, by the size of an array.
  if scan.params["reverse"] or not carried or not all(arrays[n].dims for n in carried):
    return None

  numbers = np.arange(length)
  args: list[Any] = [*arrays, *[None] * (len(body.invars) - len(arrays))]
  args[counter] = (first + numbers).astype(first.dtype)
  results = _follow(body, args, numbers)
  _use_whole(results[num_carries:])
  counts_up = np.array_equal(results[counter - num_consts], args[counter] + 1)
  if counts_up and all(results[n - num_consts] is arrays[n] and arrays[n].dims for n in carried):
    return [min(array.dims, default=None) for array in arrays]
  return None


def _use_whole(values: Sequence[Any]) -> None:
  for value in values:
    if isinstance(value, _Array):
      value.dims.clear()


def _follow(jaxpr: Jaxpr, args: Sequence[Any], numbers: np.ndarray) -> list[Any]:
  """An abstract interpreter. A value is an `_Array`, a scalar as it is at each step, or None."""
  env: dict[Any, Any] = dict(zip(jaxpr.invars, args, strict=True))

  def read(atom: Any) -> Any:
    if not isinstance(atom, Literal):
      return env.get(atom)
    return None if rule.shape_of(atom.aval) else folding.literal(atom)

  for eqn in jaxpr.eqns:
    name, operands = eqn.primitive.name, [read(atom) for atom in eqn.invars]
    if name in calls.PRIMITIVES:
      env.update(zip(eqn.outvars, _follow(calls.body(eqn.params), operands, numbers)))
      continue
    if name in ("dynamic_slice", "dynamic_update_slice") and isinstance(operands[0], _Array):
      array, updates = operands.pop(0), name == "dynamic_update_slice"
      sizes = rule.shape_of((eqn.invars[1] if updates else eqn.outvars[0]).aval)
      starts = operands[updates:]
      array.dims = {d for d in array.dims if sizes[d] == 1 and np.array_equal(starts[d], numbers)}
      env[eqn.outvars[0]] = array if updates else None
    elif (value := folding.elementwise(eqn, operands)) is not None:
      env[eqn.outvars[0]] = value
    _use_whole(operands)
  return [read(atom) for atom in jaxpr.outvars]
