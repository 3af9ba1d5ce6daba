"""The tile IR: SSA values, and operations with nested regions. `ops` lists the operations."""

from smalti.mosaic.ir.core import (
  Axes,
  Cluster,
  Kernel,
  Op,
  Ref,
  Region,
  Shape,
  Space,
  Stage,
  Tile,
  Type,
  Value,
)
from smalti.mosaic.ir.fills import Fill

__all__ = [
  "Axes",
  "Cluster",
  "Fill",
  "Kernel",
  "Op",
  "Ref",
  "Region",
  "Shape",
  "Space",
  "Stage",
  "Tile",
  "Type",
  "Value",
]
