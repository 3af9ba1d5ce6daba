"""Rebuilds the known part of a loop outside kernels, so that its values can be computed."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.pallas.profile import values
from smalti.pallas.profile.values import Value

MAX_TRIPS = 1 << 22  # Of a `while_loop`.
COUNT = jax.ShapeDtypeStruct((), np.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
  length: int


@dataclasses.dataclass(frozen=True)
class Scan:
  """`carry` and `rows` are the loop's parameters, or unknown. `updated` follows from them."""

  loop: Loop
  inits: Sequence[Value]
  carry: Sequence[Value]
  updated: Sequence[Value]
  xs: Sequence[Value] = ()
  rows: Sequence[Value] = ()
  reverse: bool = False

  def finals(self) -> list[Value]:
    return _with_unknown(self.carry, self._run([], []))

  def stacked(self, y: Value) -> Value:
    """What `y` is in each iteration, along a new first axis."""
    like = jax.ShapeDtypeStruct((self.loop.length, *y.shape), y.dtype)
    return values.unknown(like, y.unknown) if y.unknown else self._run([y], [like])[-1]

  def _run(self, ys: Sequence[Value], stacks: Sequence[Any]) -> list[Value]:
    inits, carry, updated = _known(self.carry, self.inits, self.carry, self.updated)
    xs, rows = _known(self.rows, self.xs, self.rows)
    step, captured = _close([*updated, *ys], [*carry, *rows], self.loop)

    def run(*arrays: Any) -> list[Any]:
      first, scanned, consts = split(arrays, len(inits), len(xs))

      def body(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        later, outputs = split(step(*carry, *rows, *consts), len(carry))
        return later, outputs

      last, outputs = lax.scan(body, first, scanned, self.loop.length, self.reverse)
      return [*last, *outputs]

    return values.apply(run, [*inits, *xs, *captured], [*carry, *stacks])

  def as_while(self, goes_on: Value) -> tuple[Value, list[Value]]:
    """How many times it would run for as long as `goes_on` holds, and what it would give."""
    if goes_on.unknown or goes_on.shape:
      reason = goes_on.unknown or "a loop under `vmap`"
      return values.unknown(COUNT, reason), [values.unknown(x, reason) for x in self.carry]
    inits, carry, updated = _known(self.carry, self.inits, self.carry, self.updated)
    step, captured = _close([goes_on, *updated], carry, self.loop)

    def run(*arrays: Any) -> list[Any]:
      first, consts = split(arrays, len(inits))
      return lax.while_loop(
        lambda state: jnp.logical_and(step(*state[1:], *consts)[0], state[0] < MAX_TRIPS),
        lambda state: [state[0] + 1, *step(*state[1:], *consts)[1:]],
        [np.int32(0), *first],
      )

    trips, *finals = values.apply(run, [*inits, *captured], [COUNT, *carry])
    return trips, _with_unknown(self.carry, finals)


def split(items: Sequence[Any], *counts: int) -> list[list[Any]]:
  """Runs of these lengths, and then the rest."""
  ends = [0, *itertools.accumulate(counts), len(items)]
  return [list(items[start:stop]) for start, stop in itertools.pairwise(ends)]


def _close(
  outputs: Sequence[Value], parameters: Sequence[Value], loop: Loop
) -> tuple[values.Function, list[Value]]:
  return values.close(outputs, parameters, lambda x: loop in x.parameters)


def _known(deciding: Sequence[Value], *lists: Sequence[Value]) -> list[list[Value]]:
  return [[x for x, decides in zip(each, deciding) if not decides.unknown] for each in lists]


def _with_unknown(carry: Sequence[Value], known: Sequence[Value]) -> list[Value]:
  rest = iter(known)
  return [values.unknown(x, x.unknown) if x.unknown else next(rest) for x in carry]
