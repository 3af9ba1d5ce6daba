"""Finds the scratch buffers that may carry data across a grid axis.

Scratch carries nothing across an axis if each run of the axes inside it writes every element before
it reads it.
"""

from collections.abc import Collection

from smalti.mosaic import ir
from smalti.mosaic.analysis.must_write import Facts, Scan


def carriers(step: ir.Region, axis: int, scratch: Collection[ir.Value]) -> list[ir.Value]:
  """Those of `scratch` that a step may read before this run of the inner axes wrote it."""
  scan = Scan(step, scratch)
  scan.first_and_later_steps(step, axis + 1, Facts())
  stale = {held if isinstance(held, ir.Value) else held.ref for held in scan.stale}
  return [ref for ref in scratch if ref in stale]
