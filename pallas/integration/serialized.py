"""Lets a process that has compiled no kernel load a serialized executable that calls some."""

from collections.abc import Callable
from typing import Any

from smalti.jaxlib_ext import call
from smalti.pallas.compat import patches


def install() -> None:
  patches.EXECUTABLE_LOADING.apply(_registering)


def _registering(_: patches.Attribute, load: Callable[..., Any]) -> Callable[..., Any]:
  def register_and_load(*args: Any) -> Any:
    call.register()
    return load(*args)

  return register_and_load
