"""Finds the author's own expression in a traceback."""

import os
from typing import Any

import jax

from smalti.pallas.frontend import locations
from smalti.pallas.report.diagnostics import Place

_MOSAIC = os.path.join(os.path.dirname(jax.__file__), "experimental", "mosaic", "")


def of_traceback(traceback: Any) -> Place | None:
  """The innermost expression of a JAX traceback that the author wrote."""
  for code, instruction in zip(*traceback.raw_frames()) if traceback else ():
    if _is_authors(code.co_filename):
      line, column, last_line, end = type(traceback).code_addr2location(code, instruction)
      return Place(code.co_filename, line, column, end if last_line == line else 0)
  return None


def of_error(error: BaseException) -> Place | None:
  """The equation that JAX was lowering, or else the author's line that raised."""
  found, entry = None, error.__traceback__
  while entry:
    frame = entry.tb_frame
    if _is_authors(frame.f_code.co_filename):
      found = Place(frame.f_code.co_filename, entry.tb_lineno)
    elif source := getattr(frame.f_locals.get("eqn"), "source_info", None):
      found = of_traceback(source.traceback) or found
    entry = entry.tb_next
  return found


def _is_authors(file: str) -> bool:
  folder, name = os.path.split(file)
  is_ours = folder == os.path.dirname(__file__) and "_test" not in name
  return not (is_ours or locations.is_library(file) or file.startswith(_MOSAIC))
