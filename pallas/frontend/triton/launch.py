"""Lets the programs of a `pallas_call` wait on each other, as a GPU's blocks can."""

from typing import Any

from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import spinning
from smalti.pallas.frontend.gpu import scheduling
from smalti.pallas.frontend.gpu.threads import LANES
from smalti.pallas.frontend.semantics import Semantics, Target

_DEFAULT_WARPS = 4


def schedule(b: Builder, semantics: Semantics, compiler_params: Any) -> None:
  """Replaces the grid that `b` has just appended, if its steps spin."""
  grid = b.region.ops[-1]
  if not (isinstance(grid, ops.Grid) and spinning.find(grid.step)):
    return
  resident = None
  has_scratch = any(x.made_by(ops.Alloc) for x in grid.step.captures())
  if semantics.target is Target.TRITON and not has_scratch:
    warps = getattr(compiler_params, "num_warps", None) or _DEFAULT_WARPS
    resident = scheduling.resident_blocks(semantics.chip, warps * LANES)
  b.region.ops.pop()
  scheduling.schedule(b, grid, resident, "block")
