"""A value cut into loops over register tiles, with masks at the edges."""

from collections.abc import Sequence
from typing import NamedTuple

from smalti.mosaic.layout import _layout


class Run(NamedTuple):
  """`count` tiles along one dimension.

  Position p of the ith is the element `start + i * step + p`, and is live if
  `first <= p <= last`. `step` is the extent of a whole tile, all its registers included.
  """

  start: int
  count: int  # type: ignore[assignment]  # Hides tuple.count.
  step: int
  first: int
  last: int


def tile(layout: _layout.Layout, shape: Sequence[int]) -> tuple[tuple[Run, ...], ...]:
  """For each dimension at most three runs: a partial head, whole tiles, a partial tail."""
  return tuple(tuple(map(Run._make, runs)) for runs in _layout.tile(layout, shape))
