"""Gives a context variable a value for the length of a block."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TypeVar

_Value = TypeVar("_Value")


@contextlib.contextmanager
def bound(variable: contextvars.ContextVar[_Value], value: _Value) -> Iterator[None]:
  token = variable.set(value)
  try:
    yield
  finally:
    variable.reset(token)
