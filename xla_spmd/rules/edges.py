"""Gives the last shard a program of its own, for ops to which no value of padding is neutral.

Zero is not, where it is multiplied by an infinity, and a kernel can tell where its array ends.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.planner._planner import Reduction
from smalti.xla_spmd.rules.rule import Site, Split


def without_padding(
  site: Site,
  splits: Sequence[Split],
  run: Callable[[Sequence[bool]], list[Any]],
  dtypes: Sequence[Any],
  reduction: Reduction = Reduction.SUM,
) -> list[Any]:
  """Branches to `run(is_last)`, which is told for each split whether this shard is its last.

  The results have `dtypes`. A device that holds no step of some split runs nothing, and its results
  are the identity of `reduction`.
  """
  if not splits:
    return run(())

  def idle() -> list[Any]:
    fills = [elements.fill_value(elements.IDENTITY[reduction], dtype) for dtype in dtypes]
    return list(map(jnp.full, site.shapes, fills))

  choices = [(False, True) if split.last else (True,) for split in splits]
  branches = [lambda is_last=is_last: run(is_last) for is_last in itertools.product(*choices)]
  number: Any = 0
  for split in splits:
    if split.last:
      number = 2 * number + (split.group.index() == split.last).astype(jnp.int32)
  for split in splits:
    number = jnp.where(split.group.index() > split.last, len(branches), number)
  has_idle = any(split.last + 1 < split.group.size for split in splits)
  return lax.switch(number, branches + [idle] * has_idle)
