"""Smalti: an open compiler stack for Pallas.

The names here are the public interface; every submodule is private. They load on first use,
because JAX imports this package in every process where it is installed.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
  from smalti.jaxlib_ext.arrays.creation import device_put as device_put
  from smalti.jaxlib_ext.arrays.creation import make_array_from_callback as make_array_from_callback
  from smalti.jaxlib_ext.arrays.creation import (
    make_array_from_single_device_arrays as make_array_from_single_device_arrays,
  )
  from smalti.jaxlib_ext.arrays.uneven import UnevenArray as UnevenArray
  from smalti.mosaic.ir.errors import UnsupportedError as UnsupportedError
  from smalti.pallas.check.api import check as check
  from smalti.pallas.integration.activation import disable as disable
  from smalti.pallas.integration.activation import enable as enable
  from smalti.pallas.integration.activation import enabled as enabled
  from smalti.pallas.profile.api import profile as profile
  from smalti.pallas.profile.tuning import tune as tune
  from smalti.partitioning import partition as partition

__version__ = "0.1.0"

# A public name has a line here, and one above for type checkers.
_MODULE_OF = {
  "UnevenArray": "smalti.partitioning",
  "UnsupportedError": "smalti.mosaic.ir.errors",
  "check": "smalti.pallas.check.api",
  "device_put": "smalti.partitioning",
  "disable": "smalti.pallas.integration.activation",
  "enable": "smalti.pallas.integration.activation",
  "enabled": "smalti.pallas.integration.activation",
  "make_array_from_callback": "smalti.partitioning",
  "make_array_from_single_device_arrays": "smalti.partitioning",
  "partition": "smalti.partitioning",
  "profile": "smalti.pallas.profile.api",
  "tune": "smalti.pallas.profile.tuning",
}

if not TYPE_CHECKING:  # Or a type checker would accept every misspelt name.
  __all__ = sorted(_MODULE_OF)

  def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
      raise AttributeError(f"module 'smalti' has no attribute {name!r}")
    if name != "UnsupportedError":  # The others need parts of JAX that not every release has.
      importlib.import_module("smalti.pallas.compat.jax_version").require_supported()
    globals()[name] = getattr(importlib.import_module(_MODULE_OF[name]), name)
    return globals()[name]

  def __dir__() -> list[str]:
    return [*__all__, "__version__"]
