"""What the partitioner and the kernel compiler tell each other about a kernel's grid."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

_METADATA_KEY = "smalti_grid_slice"


class Tiling(NamedTuple):
  """Step i of a grid axis takes block i of the dimension `dim`, of `block` elements."""

  dim: int
  block: int


@dataclasses.dataclass(frozen=True)
class GridSlice:
  """Says that a call runs one device's part of a larger grid, on its parts of larger arrays.

  It travels in the call's `metadata`. It changes no result, and lets errors speak of the whole.
  """

  axes: tuple[int, ...]  # Those that are split.
  offsets: int  # The operand that holds this device's first step along each of them.
  # For each operand and then each result: its whole shape, and how each of `axes` tiles it.
  shapes: tuple[tuple[int, ...], ...]
  tilings: tuple[tuple[Tiling | None, ...], ...]

  def to_metadata(self) -> dict[str, str]:
    return {_METADATA_KEY: json.dumps(dataclasses.astuple(self))}

  @staticmethod
  def of_call(params: Mapping[str, Any]) -> GridSlice | None:
    text = (params.get("metadata") or {}).get(_METADATA_KEY)
    if text is None:
      return None
    axes, offsets, shapes, tilings = json.loads(text)
    tilings = tuple(tuple(tiling and Tiling(*tiling) for tiling in row) for row in tilings)
    return GridSlice(tuple(axes), offsets, tuple(map(tuple, shapes)), tilings)
