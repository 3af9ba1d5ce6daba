"""Finds the author's own expression in a traceback."""

import os
import re
import sysconfig
import types
from typing import Any

import jax
import jaxlib
from jaxlib.mlir import ir

from smalti.pallas.compat import launches
from smalti.pallas.frontend import locations
from smalti.pallas.report.diagnostics import Place

_JAX, _OURS = os.path.dirname(jax.__file__), os.path.dirname(os.path.dirname(locations.__file__))
_BETWEEN = (  # What stands on the stack between JAX's lowering and its caller.
  os.path.join(_JAX, "experimental", "mosaic", ""),
  os.path.join(os.path.dirname(jaxlib.__file__), ""),
  os.path.join(sysconfig.get_path("stdlib"), "concurrent", ""),
  *(os.path.join(sysconfig.get_path("stdlib"), name) for name in ("functools.py", "threading.py")),
)


def of_traceback(traceback: Any) -> Place | None:
  """The innermost expression of a JAX traceback that the author wrote."""
  for code, instruction in zip(*traceback.raw_frames()) if traceback else ():
    if _is_authors(code.co_filename):
      line, column, last_line, end = type(traceback).code_addr2location(code, instruction)
      return Place(code.co_filename, line, column, end if last_line == line else 0)
  return None


def of_text(text: str) -> Place | None:
  """The first of the author's lines among MLIR's locations in `text`."""
  found = re.findall(r'"([^"]+)":(\d+):(\d+)', text)
  return next((Place(file, int(n), int(c)) for file, n, c in found if _is_authors(file)), None)


def of_error(error: BaseException) -> Place | None:
  """The equation or operation that JAX was lowering, or else the author's line that raised."""
  found, entry = None, error.__traceback__
  while entry:
    frame = entry.tb_frame
    eqn: Any = frame.f_locals.get("eqn")
    if _is_authors(frame.f_code.co_filename):
      found = Place(frame.f_code.co_filename, entry.tb_lineno)
    elif source := getattr(eqn, "source_info", None):
      # What is lowered around a kernel has the lines of `check`'s own caller.
      is_launch = eqn.primitive in (launches.GRID_CALL, launches.MESH_CALL)
      found = None if is_launch else of_traceback(source.traceback) or found
    else:
      found = _of_operation(frame) or found
    entry = entry.tb_next
  causes = " ".join(str(cause.location) for cause in getattr(error, "error_diagnostics", ()))
  return found or of_text(f"{causes} {error}")


def _of_operation(frame: types.FrameType) -> Place | None:
  """Mosaic GPU infers layouts and lowers its dialect in Python, by functions that take an `op`."""
  code = frame.f_code
  op = frame.f_locals.get("op") if "op" in code.co_varnames[: code.co_argcount] else None
  return of_text(str(op.location)) if isinstance(op, ir.OpView) and not op.regions else None


def _is_authors(file: str) -> bool:
  is_ours = file.startswith(_OURS + os.sep) and "_test" not in os.path.basename(file)
  return not (is_ours or locations.is_library(file) or file.startswith(_BETWEEN))
