"""What a check finds: the stable codes with their rules, and places in the author's source."""

import dataclasses
import linecache
from typing import Literal

from smalti.mosaic.ir import errors

Severity = Literal["error", "warning"]

# Users filter on these codes, so one is never renamed or reused. docs/diagnostics.md lists them.
RULES = {
  "block-shape": "A block's last two sizes are multiples of 8 and 128, or the array's own.",
  "copy-alignment": "A copy moves whole tiles, from starts that the compiler can prove aligned.",
  "dtype": "An operation takes only the types that the chip has instructions for.",
  "gather": "A gather picks within one register.",
  "instruction": "A kernel uses only the units that its chip has.",
  "jax-lowering": "JAX must be able to lower the kernel for the chip's platform.",
  "launch-limit": "A grid, a cluster and a block's threads are within CUDA's limits.",
  "layout-conflict": "A value has one layout, unless a warp's shuffles can change it.",
  "libtpu": "The chip's own compiler must accept the kernel.",
  "negative-index": "An index into a ref is not negative.",
  "nesting": "Loops, branches, calls and scopes nest no deeper than Smalti can follow.",
  "parallel-axis": "The steps along a `parallel` axis do not depend on each other.",
  "platform": "A kernel runs on the platform that it is written for.",
  "register-limit": "A block's warpgroups share 64 Ki registers, and a thread has at most 255.",
  "reshape": "A reshape that changes the last dimension needs it to fill whole registers.",
  "slice-alignment": "A dynamic index into a tiled dimension is provably a multiple of the tile.",
  "smem-limit": "What a kernel keeps in SMEM at once must fit in it.",
  "spills": "Values that outgrow the registers are kept in VMEM, beside the kernel's buffers.",
  "strided-access": "A strided access needs 32-bit elements in a buffer 128 wide.",
  "symbolic-shape": "Smalti's rules need the sizes of a kernel's refs.",
  "tmem-limit": "What a block keeps in TMEM at once must fit in its 512 columns.",
  "trace": "The function must trace with the shapes given.",
  "vector-shape": "A vector subcore computes on whole registers, and a scalar one on scalars.",
  "vmem-limit": "Blocks and scratch, padded to tiles and multiply buffered, fit the VMEM limit.",
}


@dataclasses.dataclass(frozen=True)
class Place:
  """Part of a line. Columns count from 0, and an `end` of 0 stands for the end of the line."""

  file: str = errors.UNKNOWN.file
  line: int = 0
  column: int = 0
  end: int = 0

  def __str__(self) -> str:
    return f"{self.file}:{self.line}"

  @staticmethod
  def of(location: errors.Location) -> "Place":
    return Place(location.file, location.line, location.column)

  @property
  def source(self) -> str:
    return linecache.getline(self.file, self.line).rstrip()

  @property
  def marked(self) -> tuple[int, int]:
    """The characters of `source` to point at. Python counts columns in bytes."""
    raw = self.source.encode()
    start, stop = (len(raw[:n].decode(errors="ignore")) for n in (self.column, self.end or None))
    start = max(start, len(self.source) - len(self.source.lstrip()))
    return start, max(stop, start + 1)


@dataclasses.dataclass(frozen=True)
class Diagnostic:
  """An error means that the chip refuses the kernel; a warning, that it may."""

  severity: Severity
  code: str
  message: str
  place: Place
  hint: str
  related: tuple[Place, ...] = ()  # The other lines at fault.
  kernel: str | None = None
  chip: str | None = None

  @property
  def file(self) -> str:
    return self.place.file

  @property
  def line(self) -> int:
    return self.place.line

  @property
  def rule(self) -> str:
    return RULES[self.code]


def severity(certain: bool) -> Severity:
  return "error" if certain else "warning"
