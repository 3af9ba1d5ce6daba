"""Gives the shards at an array's edges programs of their own, where no padding is neutral.

Zero is not, where it is multiplied by an infinity, and a kernel can tell where its array ends.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.device.collectives import Group
from smalti.xla_spmd.planner._planner import Reduction
from smalti.xla_spmd.rules.rule import Site


def specialize(
  site: Site,
  cases: Sequence[tuple[Group, Sequence[Hashable]]],
  run: Callable[[Sequence[Any]], list[Any]],
  dtypes: Sequence[Any],
  reduction: Reduction = Reduction.SUM,
) -> list[Any]:
  """Branches to `run(own)`, where `own` has this device's case in each group.

  Args:
    cases: Groups, each with the case of every member. A device for which any is None runs nothing,
      and its results are the identity of `reduction`.
    dtypes: Those of the results.
  """

  def idle() -> list[Any]:
    fills = [elements.fill_value(elements.IDENTITY[reduction], dtype) for dtype in dtypes]
    return list(map(jnp.full, site.shapes, fills))

  distinct = [list(dict.fromkeys(c for c in own if c is not None)) for _, own in cases]
  branches = [lambda own=own: run(own) for own in itertools.product(*distinct)]
  number: Any = 0
  is_idle: Any = False
  for (group, own), known in zip(cases, distinct):
    found = group.lookup([-1 if case is None else known.index(case) for case in own])
    number, is_idle = number * len(known) + found, is_idle | (found < 0)
  if any(None in own for _, own in cases):
    number = jnp.where(is_idle, len(branches), number)
    branches.append(idle)  # type: ignore[arg-type]
  return lax.switch(number, branches) if branches[1:] else branches[0]()
