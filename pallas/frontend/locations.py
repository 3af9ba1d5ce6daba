"""Finds the line of the kernel's author behind a JAX equation."""

import contextlib
import contextvars
import dataclasses
import functools
import os
import re
import types
from collections.abc import Iterator
from typing import Any

import jax

from smalti.mosaic.ir import errors

# The kernels that JAX ships are outside `_src`, and so count as their authors' code.
_LIBRARY = (os.path.join(os.path.dirname(jax.__file__), "_src", ""), contextlib.__file__)

_with_callers = contextvars.ContextVar("with_callers", default=False)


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


@contextlib.contextmanager
def with_callers() -> Iterator[None]:
  """Meanwhile `of_equation` walks the whole stack, for which compiling has no use."""
  token = _with_callers.set(True)
  try:
    yield
  finally:
    _with_callers.reset(token)


def of_equation(traceback: Any, outer: errors.Location) -> errors.Location:
  """`outer` is the location of the equation that holds this one's jaxpr."""
  if not _with_callers.get():
    return of_traceback(traceback) or outer
  stack: list[errors.Location] = []
  for code, instruction in zip(*traceback.raw_frames()) if traceback else ():
    if not is_library(code.co_filename):
      stack.append(_location(code, instruction, type(traceback)))  # type: ignore[arg-type]
    elif stack and code.co_name.startswith("trace_to_jaxpr"):
      break  # JAX traces a function once, so the rest may be the stack of another call.
  if not stack:
    return outer
  return dataclasses.replace(stack[0], callers=(*stack[1:], outer, *outer.callers))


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
