"""Limits how deep a kernel's loops, branches, calls and scopes nest.

The driver and the passes recurse once for each level, so Python's stack must have room for them.
"""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from jax.extend.core import jaxprs_in_params

from smalti.mosaic.ir import errors
from smalti.pallas.frontend import locations

MAX_DEPTH = 128
HINT = "Write a loop in place of the recursion."

# The most Python frames that a level takes, and that lowering takes without any.
_FRAMES_PER_LEVEL, _FRAMES = 24, 300


class TooDeep(errors.UnsupportedError):
  def __init__(self, primitive: str, loc: errors.Location) -> None:
    self.loc = loc
    self.reason = (
      f"`{primitive}` lies inside {MAX_DEPTH} loops, branches, calls and scopes, and Smalti's "
      "limit allows no deeper nesting."
    )
    super().__init__(f"Cannot compile the kernel at {loc}: {self.reason} {HINT}")


def admit(params: Mapping[str, Any]) -> None:
  """Raises `TooDeep` for the call with these parameters, or sees that the stack has room for it.

  Python's recursion limit is raised only if need be, and stays so: other threads may count on it.
  """
  needed = _frames_in_use() + _FRAMES + _FRAMES_PER_LEVEL * _depth(params)
  if needed > sys.getrecursionlimit():
    sys.setrecursionlimit(needed)


def _frames_in_use() -> int:
  count, frame = 0, inspect.currentframe()
  while frame:
    count, frame = count + 1, frame.f_back
  return count


def _depth(params: Mapping[str, Any]) -> int:
  """Goes down a level at a time, and visits a jaxpr that equations share once in each."""
  blocks = getattr(params.get("grid_mapping"), "block_mappings", ())
  roots = [*jaxprs_in_params(params), *(block.index_map_jaxpr for block in blocks)]
  level = {id(jaxpr): (jaxpr, locations.of_function(jaxpr)) for jaxpr in roots}
  for depth in range(MAX_DEPTH + 1):
    below = {}
    for jaxpr, around in level.values():
      for eqn in jaxpr.eqns:
        for inner in jaxprs_in_params(eqn.params):
          loc = locations.of_traceback(eqn.source_info.traceback) or around
          if depth == MAX_DEPTH:
            raise TooDeep(eqn.primitive.name, loc)
          below[id(inner)] = inner, loc
    if not below:
      break
    level = below
  return depth
