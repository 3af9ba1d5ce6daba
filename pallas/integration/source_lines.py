"""Keeps the author's lines on the equations of a function that is traced during a transformation.

While JAX transforms an equation, it gives that equation's traceback to all that it traces. A kernel
that is first traced then, as in the backward pass of a `custom_vjp`, would have one line on every
equation. So the traceback is dropped when a jaxpr starts, and when a backward rule does, which
gives the call of the kernel its own line too.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend import linear_util

from smalti.pallas.compat import jaxprs, patches
from smalti.pallas.integration import settings


def install() -> None:
  patches.NEW_JAXPR.wrap(_start_jaxpr)
  patches.BACKWARD_RULE.wrap(_flatten_backward_rule)


def _own_lines() -> contextlib.AbstractContextManager[None]:
  return jaxprs.without_inherited_traceback() if settings.is_on() else contextlib.nullcontext()


@contextlib.contextmanager
def _start_jaxpr(reset_name_stack: Callable[[], Any]) -> Iterator[None]:
  with reset_name_stack(), _own_lines():
    yield


def _flatten_backward_rule(flatten: Callable[..., Any], rule: Any, *args: Any) -> Any:
  return flatten(_with_own_lines(rule), *args)


@linear_util.transformation2
def _with_own_lines(f: Callable[..., Any], *args: Any) -> Any:
  with _own_lines():
    return f(*args)
