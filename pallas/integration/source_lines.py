"""Keeps the author's lines on the equations of a function that is traced during a transformation.

While JAX transforms an equation, it gives that equation's traceback to all that it traces. A kernel
that is first traced then, as in the backward pass of a `custom_vjp`, would have one line on every
equation. So the traceback is dropped when a jaxpr starts, and when a backward rule does, which
gives the call of the kernel its own line too.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from smalti.pallas.compat.jax_internals import custom_derivatives, linear_util, source_info_util
from smalti.pallas.integration import settings


def install() -> None:
  reset_name_stack = source_info_util.reset_name_stack  # JAX enters it at the start of each jaxpr.
  flatten_bwd = custom_derivatives._flatten_bwd

  @contextlib.contextmanager
  def reset_source_info() -> Iterator[None]:
    with reset_name_stack(), _own_lines():
      yield

  def flatten_bwd_with_own_lines(bwd: Any, *args: Any) -> Any:
    return flatten_bwd(_with_own_lines(bwd), *args)

  source_info_util.reset_name_stack = reset_source_info
  custom_derivatives._flatten_bwd = flatten_bwd_with_own_lines


@contextlib.contextmanager
def _own_lines() -> Iterator[None]:
  state = source_info_util._source_info_context
  outer = state.context
  if settings.is_on():
    state.context = source_info_util.SourceInfo(None, outer.name_stack)
  try:
    yield
  finally:
    state.context = outer


@linear_util.transformation2
def _with_own_lines(f: Callable[..., Any], *args: Any) -> Any:
  with _own_lines():
    return f(*args)
