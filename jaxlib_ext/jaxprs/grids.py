"""What the partitioner and the kernel compiler tell each other about a kernel's grid."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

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

  axes: tuple[int | None, ...]  # Those that are split. None for one of a pipeline in the kernel.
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


@dataclasses.dataclass(frozen=True)
class Accumulation:
  """Says that a kernel does nothing but accumulate along some axes, the last of its grid."""

  axes: tuple[int, ...]
  kind: str  # "add", "max" or "min".
  # For each result: which of the kernel's refs holds its running total.
  accumulators: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class GridFacts:
  """What the compiler has proved of a call."""

  backend: str | None  # JAX's name for it: "mosaic", "mosaic_gpu" or "triton".
  failure: str | None = None  # Why nothing at all is proved.
  # For each axis: why devices cannot share its steps, as the end of a sentence about it.
  obstacles: tuple[str | None, ...] = ()
  # For each axis: how it tiles each operand and then each result, for all their accesses.
  tilings: tuple[tuple[Tiling | None, ...], ...] = ()
  accumulation: Accumulation | None = None


class Analysis(Protocol):
  """Proves what it can of a call of a kernel, which is to be lowered for `platform`."""

  def __call__(
    self,
    primitive: str,
    in_avals: Sequence[Any],
    out_avals: Sequence[Any],
    params: Mapping[str, Any],
    platform: str,
  ) -> GridFacts: ...
