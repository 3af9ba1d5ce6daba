"""Lets a CPU device give one answer to a kernel library, and another to JAX.

The same `Device` object must be a TPU to a kernel library and a CPU to JAX, which lowers for it,
lays out meshes on it and copies to it. So the answer depends on the module that asks: JAX's own
modules get the truth, apart from those that exist to serve kernels. Nothing that JAX caches (a
mesh, an aval, a compilation key) then depends on the chip, and all of it outlives a change of chip.
"""

import functools
import sys
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from jax._src import lib, xla_bridge

from smalti.pallas.compat import host_devices, patches, probe

Answer = Callable[[Any], Any]  # Takes the device.

# The modules of JAX that ask a device what it is, in any supported release, with their submodules.
# A test fails for one that is on neither list. Until it has a place, it sees the CPU.
SEE_THE_CHIP = (
  *(f"jax._src.{name}" for name in ("gpu_info", "pallas", "test_util", "tpu_info")),
  *("jax.experimental.mosaic", "jax.experimental.pallas", "jax.pallas"),
)
SEE_THE_CPU = (
  *(
    f"jax._src.{name}"
    for name in """
    api array cache_key compilation_cache compiler cudnn debugging dispatch environment_info export
    internal_test_util interpreters.mlir interpreters.pxla lax.lax layout mesh mesh_utils
    numpy.array_constructors profiler random.core sharding_impls stages test_multiprocess
    xla_bridge xla_transform
    """.split()
  ),
  *(
    f"jax.experimental.{name}"
    for name in "array_serialization colocated_python jax2tf serialize_executable".split()
  ),
)

_TPU_INFO = probe.require("jax._src.tpu_info", "jax._src.pallas.mosaic.tpu_info")
_ASK_FOR_THEIR_CALLER = tuple(
  function.__code__
  for function in (xla_bridge.default_backend, _TPU_INFO.is_tpu_device, _TPU_INFO.get_device_kind)
)
# The descriptors that give the real platform of each kind of object.
_PLATFORM = {
  cls: vars(cls)["platform"]
  for cls in (jax.Device, jax.sharding.AbstractDevice, lib.xla_client.Client)
}


def real_platform(device: Any) -> str:
  """The platform that really runs a `jax.Device`'s programs."""
  return str(_PLATFORM[jax.Device].__get__(device))


def is_within(module: str, packages: Collection[str]) -> bool:
  return any(f"{module}.".startswith(f"{package}.") for package in packages)


@functools.cache
def sees_chip(module: str) -> bool:
  # `dataclasses` reads an AbstractDevice's fields to copy and pickle it.
  return is_within(module, SEE_THE_CHIP) or not is_within(module, ("jax", "jaxlib", "dataclasses"))


def _asker_sees_chip(frame: types.FrameType) -> bool:
  while frame.f_code in _ASK_FOR_THEIR_CALLER and frame.f_back is not None:
    frame = frame.f_back
  return sees_chip(frame.f_globals.get("__name__", ""))


class _Disguised:
  """An attribute that gives `answer(obj)` for a CPU object, to those who see the chip."""

  def __init__(self, place: patches.Attribute, original: Any, answer: Answer):
    self._name = place.key
    self._platform = _PLATFORM[place.owner]
    self._original = original  # A descriptor, or None if the class has no such attribute.
    self._answer = answer

  def __get__(self, obj: Any, owner: type | None = None) -> Any:
    if obj is None:
      return self
    if self._platform.__get__(obj) == "cpu" and _asker_sees_chip(sys._getframe(1)):
      if not host_devices.is_host(getattr(obj, "client", obj)):
        return self._answer(obj)
    if self._original is None:
      raise AttributeError(self._name)  # A real device's `__getattr__` then answers.
    return self._original.__get__(obj)

  def __set__(self, obj: Any, value: Any) -> None:
    if self._original is None:
      raise AttributeError(f"{self._name} is read-only")
    self._original.__set__(obj, value)


def disguise(answers: Mapping[str, Answer]) -> None:
  """Gives CPU devices these attributes, and their backend and abstract devices those they have."""
  patches.DEVICE_ANSWERS.apply(
    lambda place, original: (
      _Disguised(place, original, answers[place.key]) if place.key in answers else original
    )
  )


def alias_backend(names: Collection[str]) -> None:
  """Makes `jax.devices(name)` and its kin find the CPU, unless that hardware is present."""

  # This is the seam because it is looked up after plugins start, even within the first call of
  # `jax.devices`. Its other callers name a platform to lower for, which must stay what it is.
  def canonicalize_platform(original: Callable[[str], str], platform: str) -> str:
    finds_backend = sys._getframe(1).f_code is xla_bridge._get_backend_uncached.__code__
    if finds_backend and platform in names and xla_bridge.backends().keys().isdisjoint(names):
      return "cpu"
    return original(platform)

  patches.BACKEND_NAMES.wrap(canonicalize_platform)


def provide_host() -> None:
  """Smalti's own modules name the CPU to find the chip's devices, so they do not get the host."""
  host_devices.provide(lambda module: sees_chip(module) and not is_within(module, ["smalti"]))


def provide_cuda_runtime(version: int) -> None:
  """Stands in for CUDA's version module, which kernels import by name, before or after this."""
  if lib.cuda_versions is None:
    stand_in = types.SimpleNamespace(cuda_runtime_get_version=lambda: version)
    patches.CUDA_VERSIONS.apply(
      lambda place, _: stand_in if place.owner is lib or sees_chip(place.owner.__name__) else None
    )
