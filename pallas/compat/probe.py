"""Looks up names that only some releases of JAX have, or that moved between them.

A name is written `module:attribute`. Of several, the first that exists is taken.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax


class Absent(NotImplementedError):
  """This release of JAX lacks something that one feature of Smalti needs."""


@functools.cache
def find(*names: str) -> Any:
  """What the first of `names` that exists stands for, or else None."""
  for name in names:
    module, _, path = name.partition(":")
    try:
      found: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
      if not f"{module}.".startswith(f"{error.name}."):
        raise  # It exists, and something that it imports is missing.
      continue
    for attribute in filter(None, path.split(".")):
      found = getattr(found, attribute, None)
    if found is not None:
      return found
  return None


def require(*names: str) -> Any:
  if (found := find(*names)) is None:
    wanted = names[0].replace(":", ".")
    raise Absent(f"Smalti needs `{wanted}` for it, which JAX {jax.__version__} does not have")
  return found


def function(*names: str) -> Callable[..., Any]:
  """A function that is looked up when it is called, and raises `Absent` if there is none."""
  return lambda *args, **kwargs: require(*names)(*args, **kwargs)


def class_(*names: str) -> Any:
  """A class to test for. If the release has none, a class that has no instances."""
  return find(*names) or type(names[0].rpartition(":")[2], (), {})
