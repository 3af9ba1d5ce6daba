"""Layouts: one algebra for every target, tiling into registers, and inference."""

from smalti.mosaic.layout import pickling  # noqa: F401
from smalti.mosaic.layout._layout import (
  Axis,
  Digit,
  Dim,
  Implicit,
  Layout,
  Relation,
  Relayout,
  RelayoutKind,
  classify_relayout,
  simd,
  splat,
  strided,
  tiled,
  tpu,
  wgmma,
)
from smalti.mosaic.layout.inference import LayoutConflict, PaidRelayout, Solution, Solver
from smalti.mosaic.layout.registers import Run, tile

__all__ = [
  "Axis",
  "Digit",
  "Dim",
  "Implicit",
  "Layout",
  "LayoutConflict",
  "PaidRelayout",
  "Relation",
  "Relayout",
  "RelayoutKind",
  "Run",
  "Solution",
  "Solver",
  "classify_relayout",
  "simd",
  "splat",
  "strided",
  "tile",
  "tiled",
  "tpu",
  "wgmma",
]
