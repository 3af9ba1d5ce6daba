"""Keeps Python's cycle collector out of work that makes many objects and drops few."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
  """Importing the compiler and running it would each set off full collections, which walk all of
  JAX's objects for 50 ms and free nothing. Where blocks overlap, the first to start ends the pause.
  """
  was_on = gc.isenabled()
  gc.disable()
  try:
    yield
  finally:
    if was_on:
      gc.enable()
