"""Finds the line of the kernel's author behind a JAX equation."""

import contextlib
import functools
import os
import re
import types
from typing import Any

import jax

from smalti.mosaic.ir import errors

# The kernels that JAX ships are outside `_src`, and so count as their authors' code.
_LIBRARY = (os.path.join(os.path.dirname(jax.__file__), "_src", ""), contextlib.__file__)


def is_library(file: str) -> bool:
  return file.startswith(_LIBRARY) or file == errors.UNKNOWN.file


@functools.lru_cache(maxsize=4096)
def _location(code: types.CodeType, instruction: int, traceback_type: Any) -> errors.Location:
  line, column, *_ = traceback_type.code_addr2location(code, instruction)
  return errors.Location(code.co_filename, line, column)


def of_traceback(traceback: Any) -> errors.Location | None:
  kind: Any = type(traceback)
  for code, instruction in zip(*traceback.raw_frames()) if traceback else ():
    if not is_library(code.co_filename):
      return _location(code, instruction, kind)
  return None


def of_function(jaxpr: Any) -> errors.Location:
  """Where the function that was traced to `jaxpr` is defined."""
  found = re.search(r" at (.+):(\d+)$", jaxpr.debug_info.func_src_info or "")
  return errors.Location(found[1], int(found[2])) if found else errors.UNKNOWN


def parameters(jaxpr: Any) -> tuple[str, ...]:
  """All positional parameters of the function traced to `jaxpr`, even those bound beforehand."""
  defined = of_function(jaxpr)
  tracebacks = filter(None, (eqn.source_info.traceback for eqn in jaxpr.eqns[:1]))
  for code in (code for traceback in tracebacks for code in traceback.raw_frames()[0]):
    if (code.co_filename, code.co_firstlineno) == (defined.file, defined.line):
      return code.co_varnames[: code.co_argcount]
  return ()
