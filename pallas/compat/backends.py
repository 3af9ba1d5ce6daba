"""Tells which of JAX's backends a call is written for, and which interpreter it asks for."""

import enum
from collections.abc import Mapping
from typing import Any, Literal


class Backend(enum.Enum):
  """Each value is the backend's package within JAX's Pallas."""

  MOSAIC_TPU = "mosaic"
  MOSAIC_GPU = "mosaic_gpu"
  TRITON = "triton"

  @property
  def platform(self) -> Literal["tpu", "gpu"]:
    return "tpu" if self is Backend.MOSAIC_TPU else "gpu"


def _owner(thing: object) -> Backend | None:
  """The backend that defines the class of `thing`. By name, since importing one takes long."""
  for kind in type(thing).__mro__:
    for backend in Backend:
      if f"{kind.__module__}.".startswith(f"jax._src.pallas.{backend.value}."):
        return backend
  return None


def backend_of(params: Mapping[str, Any], platform: str | None = None) -> Backend | None:
  """The backend of a `pallas_call` or `pl.kernel` with these parameters.

  Its mesh or its compiler parameters decide. A call with neither gets the backend that JAX gives
  it on `platform`, and None if that is no accelerator.
  """
  meshes = params.get("meshes") or [params.get("mesh")]
  for thing in (*meshes, params.get("compiler_params")):
    if backend := _owner(thing):
      return backend
  if platform == "tpu":
    return Backend.MOSAIC_TPU
  return Backend.TRITON if platform in ("gpu", "cuda", "rocm") else None


def simulated_by(interpret: object) -> Backend | None:
  """The backend whose interpreter takes `interpret` as its parameters; None for a bool."""
  return _owner(interpret)
