"""Smalti: an open compiler stack for Pallas.

The names here are the public interface; every submodule is private. They load on first use,
because JAX imports this package in every process where it is installed.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
  from smalti.mosaic.errors import UnsupportedError as UnsupportedError
  from smalti.pallas.activation import disable as disable
  from smalti.pallas.activation import enable as enable
  from smalti.pallas.activation import enabled as enabled

__version__ = "0.1.0"

# A public name has a line here, and one above for type checkers.
_MODULE_OF = {
  "UnsupportedError": "smalti.mosaic.errors",
  "disable": "smalti.pallas.activation",
  "enable": "smalti.pallas.activation",
  "enabled": "smalti.pallas.activation",
}

# These load under any JAX. The others import its private modules, so the version comes first.
_ANY_JAX = ("smalti.mosaic.errors", "smalti.pallas.activation")

if not TYPE_CHECKING:  # Or a type checker would accept every misspelt name.
  __all__ = sorted(_MODULE_OF)

  def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
      raise AttributeError(f"module 'smalti' has no attribute {name!r}")
    if _MODULE_OF[name] not in _ANY_JAX:
      importlib.import_module("smalti.pallas.jax_version").require_tested()
    globals()[name] = getattr(importlib.import_module(_MODULE_OF[name]), name)
    return globals()[name]

  def __dir__() -> list[str]:
    return [*__all__, "__version__"]
