"""The order in which a chip keeps the elements of SMEM: cut into tiles, and swizzled.

Smalti keeps them in row-major order. A kernel can tell only if it takes the same bytes for another
array, or computes addresses itself. Addresses here count bits, so that they serve every type.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.analysis.affine import Linear
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import mosaic_gpu
from smalti.pallas.frontend import avals

_CHUNK_BYTES, _LINE_BYTES = 16, 128  # A swizzle permutes the chunks within each line.


@dataclasses.dataclass(frozen=True)
class Tiling:
  """What the transforms of an allocation ask for."""

  tile: tuple[int, ...] = ()  # Of the last dimensions.
  swizzle: int = 0  # In bytes.

  @staticmethod
  def of(transforms: Sequence[Any]) -> Tiling:
    tiles = [t.tiling for t in transforms if isinstance(t, mosaic_gpu.TilingTransform)]
    swizzles = [t.swizzle for t in transforms if isinstance(t, mosaic_gpu.SwizzleTransform)]
    if len(tiles) > 1 or len(swizzles) > 1 or len(tiles) + len(swizzles) < len(transforms):
      raise avals.Unsupported(f"SMEM may have one tiling and one swizzle, but not {transforms}")
    return Tiling(tuple(*tiles), sum(swizzles))

  def tile_of_rank(self, rank: int) -> tuple[int, ...]:
    return ((1,) * rank + self.tile)[len(self.tile) :]


def check_whole_tiles(b: Builder, start: ir.Value, tile: int, what: str) -> None:
  """JAX turns an index into the number of a tile, and so reaches other elements than it names."""
  if not Linear.of(start).is_multiple_of(tile):
    b.check(
      b.apply("eq", b.apply("rem", start, tile), 0),
      f"misaligned {what}: it starts at {{}}, where SMEM's tiles have the size {tile}",
      [start],
      "Start at a multiple of the tile, or give the SMEM no `TilingTransform`.",
    )


@dataclasses.dataclass(frozen=True)
class Order:
  """Where a chip keeps each bit of one array."""

  shape: ir.Shape
  bits: int  # Of an element.
  tiling: Tiling

  @property
  def size(self) -> int:
    return math.prod(self.shape) * self.bits

  @property
  def _band(self) -> tuple[list[int], list[int]]:
    """The shape of a row of tiles, which has the same place in both orders, and that of a tile."""
    tile = [*self.tiling.tile]
    band = [*tile[:1], *self.shape[len(self.shape) - len(tile) + 1 :]]
    if band == tile:
      return [], []
    return [*band[:-1], band[-1] * self.bits], [*tile[:-1], tile[-1] * self.bits]

  @property
  def is_row_major(self) -> bool:
    band, tile = self._band
    return not self.tiling.swizzle and (not band or math.prod(tile[:-1]) == 1)

  def pattern(self, start: int) -> Hashable:
    """Arrays that have equal patterns, given where they start, order the bits they share alike."""
    band, tile = self._band
    return tuple(band), tuple(tile), start % math.prod(band), self.tiling.swizzle

  def on_chip(self, b: Builder, address: ir.Value) -> ir.Value:
    """Where the chip keeps the bit that row-major order puts at `address`."""
    band, tile = self._band
    digits = [m for n, t in zip(band, tile) for m in (n // t, t)]
    order = [*range(0, len(digits), 2), *range(1, len(digits), 2)]
    return self._swizzled(b, _transposed(b, address, digits, order))

  def row_major(self, b: Builder, address: ir.Value) -> ir.Value:
    """The inverse of `on_chip`."""
    band, tile = self._band
    digits = [*(n // t for n, t in zip(band, tile)), *tile]
    order = [d + half for d in range(len(tile)) for half in (0, len(tile))]
    return _transposed(b, self._swizzled(b, address), digits, order)

  def _swizzled(self, b: Builder, address: ir.Value) -> ir.Value:
    if self.tiling.swizzle <= _CHUNK_BYTES:
      return address
    line = b.apply("div", address, 8 * _LINE_BYTES)
    flips = b.apply("and", line, self.tiling.swizzle // _CHUNK_BYTES - 1)
    return b.apply("xor", address, b.mul(flips, 8 * _CHUNK_BYTES))


def _transposed(
  b: Builder, address: ir.Value, digits: Sequence[int], order: Sequence[int]
) -> ir.Value:
  """`address` with its last digits, which have those radixes, in another order."""
  high, *low = b.unravel(address, [0, *digits])
  return b.ravel([high, *(low[d] for d in order)], [0, *(digits[d] for d in order)])
