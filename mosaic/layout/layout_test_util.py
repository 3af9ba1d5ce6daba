"""What a layout means, place by place and in NumPy, and the GPU layouts that tests name."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from smalti.mosaic.layout import Axis, Digit, Dim, Layout

POSITION_AXES = Axis.WARP, Axis.SUBLANE, Axis.LANE, Axis.SLOT


def _warpgroup(rows: list[Digit], columns: list[Digit]) -> Layout:
  return Layout([Dim(rows), Dim(columns)], warps=4, lanes=32)


def _transposed_accumulator(blocks: int) -> Layout:
  block = [Digit(Axis.SLOT, 2), Digit(Axis.LANE, 4, 8)]
  rows = [*block, Digit(Axis.REGISTER, blocks), Digit(Axis.WARP, 4)]
  return _warpgroup(rows, [Digit(Axis.LANE, 2, 4), Digit(Axis.LANE, 4)])


TCGEN05 = _warpgroup(
  [Digit(Axis.LANE, 8, 4), Digit(Axis.REGISTER, 4), Digit(Axis.WARP, 4)],
  [Digit(Axis.SLOT, 2), Digit(Axis.LANE, 4)],
)
WGMMA_TRANSPOSED, TCGEN05_TRANSPOSED = _transposed_accumulator(2), _transposed_accumulator(4)
TMEM_NATIVE = _warpgroup([Digit(Axis.LANE, 32), Digit(Axis.WARP, 4)], [Digit(Axis.SLOT, 2)])


@dataclasses.dataclass(frozen=True)
class RegisterList:
  """A row for each register of each tile, and a column for each position."""

  registers: np.ndarray  # Of each row. It repeats only along uniform dimensions.
  elements: np.ndarray  # Row-major indices into the value, or -1 for padding.
  is_first: np.ndarray  # Whether the place holds the first copy of an element.


def folded_shape(layout: Layout, shape: Sequence[int]) -> list[int]:
  """The shape that the digits see: a folded dimension has multiplied the next."""
  sizes = list(shape)
  for d, dim in enumerate(layout.dims):
    if dim.is_folded:
      sizes[d], sizes[d + 1] = 1, sizes[d] * sizes[d + 1]
  return sizes


def _positions(layout: Layout) -> dict[Axis, np.ndarray]:
  coordinates = np.unravel_index(np.arange(layout.positions), layout.register_shape)
  return dict(zip(POSITION_AXES, coordinates))


def _value(digit: Digit, place: dict[Axis, np.ndarray]) -> np.ndarray:
  return place[digit.axis] // digit.stride % digit.size


def list_registers(layout: Layout, shape: Sequence[int]) -> RegisterList:
  sizes, per_tile = folded_shape(layout, shape), math.prod(layout.register_tile)
  counts = [-(-(n + d.offset) // t) for n, d, t in zip(sizes, layout.dims, layout.tile_shape)]
  *tiles, within = np.indices([*counts, per_tile]).reshape(layout.rank + 1, -1, 1)
  place = _positions(layout)
  # The registers of a tile count row-major over the digits that they have.
  radices = [d.size for dim in layout.dims for d in dim.digits[::-1] if d.axis == Axis.REGISTER]
  # NumPy 2.4 unravels a long column wrongly, so it is given a flat array.
  unrolled = (x[:, None] for x in (np.unravel_index(within.ravel(), radices) if radices else ()))

  def coordinate(dim: Dim, number: np.ndarray | int) -> np.ndarray | int:
    for digit in reversed(dim.digits):
      value = next(unrolled) if digit.axis == Axis.REGISTER else _value(digit, place)
      number = number * digit.size + value
    return number - dim.offset

  live = np.ones((len(within), layout.positions), bool)
  element, tile = np.zeros(live.shape, int), np.zeros_like(within)
  for dim, n, count, number in zip(layout.dims, sizes, counts, tiles):
    index = coordinate(dim, number)
    live &= (index >= 0) & (index < n)
    element = element * n + index
    tile = tile if dim.is_uniform else tile * count + number
  for dim in layout.implicit:
    live &= coordinate(dim, 0) == 0
  is_first = live
  for digit in layout.replicated:
    is_first = is_first & (_value(digit, place) == 0)
  return RegisterList((tile * per_tile + within).ravel(), np.where(live, element, -1), is_first)


def relayout_sources(old: Layout, new: Layout, shape: Sequence[int]) -> np.ndarray:
  """For each new register and position, the nearest flat old place to read, or -1 for padding."""
  before, after = list_registers(old, shape), list_registers(new, shape)
  places = before.registers[:, None] * old.positions + np.arange(old.positions)
  first_copy = np.empty(math.prod(shape), int)
  first_copy[before.elements[before.is_first]] = places[before.is_first]
  elements = after.elements[np.unique(after.registers, return_index=True)[1]]
  sources, goal = first_copy[elements], _positions(new)
  for digit in old.replicated:
    inner = math.prod(old.register_shape[POSITION_AXES.index(digit.axis) + 1 :])
    sources += _value(digit, goal) * digit.stride * inner
  return np.where(elements >= 0, sources, -1)
