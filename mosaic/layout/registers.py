"""A value cut into registers with masks: as loops, or register by register."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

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


@dataclasses.dataclass(frozen=True, eq=False)
class RegisterList:
  """A row for each register of each tile, and a column for each position."""

  registers: npt.NDArray[np.int64]  # Of each row; repeats only along uniform dimensions.
  elements: npt.NDArray[np.int64]  # Row-major indices into the value, or -1 for padding.
  mask: npt.NDArray[np.bool_]  # What a store writes: one copy of each element within bounds.


def list_registers(
  layout: _layout.Layout, shape: Sequence[int], bounds: Sequence[int] | None = None
) -> RegisterList:
  """`bounds` is the part of `shape` that exists, as in a block at an array's edge."""
  return RegisterList(*_layout.list_registers(layout, shape, bounds))
