"""What is told of a kernel beside its faults: its values line by line, and its grid."""

import dataclasses

from smalti.mosaic import ir, layout
from smalti.pallas.report.diagnostics import Place

MOST_STEPS = 64  # Of a grid, that are shown.

Box = tuple[tuple[int, int], ...]  # A start and a stop along each dimension.


@dataclasses.dataclass(frozen=True)
class Footprint:
  """The part of an operand that each of a grid's first steps touches."""

  name: str
  shape: ir.Shape
  is_output: bool
  # For each step, the least box around what it may touch; None if the data decides.
  boxes: tuple[Box, ...] | None


@dataclasses.dataclass(frozen=True)
class Value:
  """A tile that lies in registers: a TPU's vector registers, or those of each GPU thread."""

  type: ir.Tile
  layout: layout.Layout
  registers: int
  wasted: float  # The share of their lanes that hold padding or a further copy.


@dataclasses.dataclass(frozen=True)
class Relayout:
  type: ir.Tile
  old: layout.Layout
  new: layout.Layout
  kind: str
  cost: float


@dataclasses.dataclass(frozen=True)
class Line:
  place: Place
  values: tuple[Value, ...]  # The largest first.
  relayouts: tuple[Relayout, ...]
  # If the line is reached through several calls: those that tell this one apart, innermost first.
  callers: tuple[Place, ...] = ()

  @property
  def called_from(self) -> str:
    names = [f"line {at.line}" if at.file == self.place.file else str(at) for at in self.callers]
    return ", ".join(f"from {name}" for name in names)


@dataclasses.dataclass(frozen=True)
class Axis:
  size: int | None  # None if only known at run time.
  declared: str | None
  reason: str | None  # Why its steps run in order; None if they are proven independent.

  @property
  def verdict(self) -> str:
    if self.reason is None:
      return "parallel" + f", though declared {self.declared}" * (self.declared == "arbitrary")
    return f"in order{', though declared parallel' * (self.declared == 'parallel')}: {self.reason}"


@dataclasses.dataclass(frozen=True)
class Explanation:
  lines: tuple[Line, ...] = ()
  axes: tuple[Axis, ...] = ()
  steps: tuple[tuple[int, ...], ...] = ()  # The grid's first.
  blocks: tuple[Footprint, ...] = ()
  conflict: layout.LayoutConflict | None = None
  gap: str = ""  # Why a part of it is missing.
