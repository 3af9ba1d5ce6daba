"""Makes CPU devices answer as a TPU or GPU would, so that libraries choose their kernels.

The same `Device` object must be a TPU to a kernel library and a CPU to JAX, which lowers for it,
lays out meshes on it and copies to it. So the answer depends on the module that asks: JAX's own
modules get the truth, apart from those that exist to serve kernels. Nothing that JAX caches (a
mesh, an aval, a compilation key) then depends on the chip, and all of it outlives a change of chip.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import jax

from smalti.pallas.chips import Chip
from smalti.pallas.compat.jax_internals import jax_lib, tpu_info, xla_bridge

CUDA_RUNTIME_VERSION = 13000

# `dataclasses` reads an AbstractDevice's fields to copy and pickle it.
_SEE_THE_CPU = ("jax.", "jaxlib.", "dataclasses.")
_SEE_THE_CHIP = (
  "jax._src.gpu_info.",
  "jax._src.pallas.",
  "jax._src.test_util.",
  "jax._src.tpu_info.",
  "jax.experimental.mosaic.",
  "jax.experimental.pallas.",
  "jax.pallas.",
)
_ASK_FOR_THEIR_CALLER = tuple(
  f.__code__ for f in (xla_bridge.default_backend, tpu_info.is_tpu_device, tpu_info.get_device_kind)
)

_CLIENT_PLATFORM = vars(jax_lib.xla_client.Client)["platform"]
_DEVICE_PLATFORM = vars(jax.Device)["platform"]
_ABSTRACT_PLATFORM = vars(jax.sharding.AbstractDevice)["platform"]

_undo = contextlib.ExitStack()


def show(chip: Chip | None) -> None:
  """Makes CPU devices appear to be `chip`; None restores JAX. Touches no backend."""
  _undo.close()
  if chip is None:
    return
  _disguise_devices(chip)
  _alias_backend(chip)
  if chip.platform == "gpu" and jax_lib.cuda_versions is None:
    _provide_cuda_versions()


def real_platform(device: Any) -> str:
  """The platform that really runs a `jax.Device`'s programs."""
  return str(_DEVICE_PLATFORM.__get__(device))


@functools.cache
def _sees_chip(module: str) -> bool:
  prefix = module + "."
  return prefix.startswith(_SEE_THE_CHIP) or not prefix.startswith(_SEE_THE_CPU)


def _asker_sees_chip(frame: types.FrameType) -> bool:
  while frame.f_code in _ASK_FOR_THEIR_CALLER and frame.f_back is not None:
    frame = frame.f_back
  return _sees_chip(frame.f_globals.get("__name__", ""))


class _Disguised:
  """An attribute that gives `answer(obj)` for a CPU object, to those who see the chip."""

  def __init__(self, name: str, original: Any, platform: Any, answer: Callable[[Any], Any]):
    self._name = name
    self._original = original  # A descriptor, or None if the class has no such attribute.
    self._platform = platform  # The descriptor that gives an object's real platform.
    self._answer = answer

  def __get__(self, obj: Any, owner: type | None = None) -> Any:
    if obj is None:
      return self
    if self._platform.__get__(obj) == "cpu" and _asker_sees_chip(sys._getframe(1)):
      return self._answer(obj)
    if self._original is None:
      raise AttributeError(self._name)  # A real device's `__getattr__` then answers.
    return self._original.__get__(obj)

  def __set__(self, obj: Any, value: Any) -> None:
    if self._original is None:
      raise AttributeError(f"{self._name} is read-only")
    self._original.__set__(obj, value)


def _patch(owner: Any, name: str, value: Any) -> None:
  if name in vars(owner):
    _undo.callback(setattr, owner, name, vars(owner)[name])
  else:
    _undo.callback(delattr, owner, name)
  setattr(owner, name, value)


def _disguise(cls: type, platform: Any, /, **answers: Callable[[Any], Any]) -> None:
  for name, answer in answers.items():
    _patch(cls, name, _Disguised(name, vars(cls).get(name), platform, answer))


def _disguise_devices(chip: Chip) -> None:
  common = {
    "platform": lambda _: chip.platform,
    "device_kind": lambda _: chip.device_kind,
    "num_cores": lambda _: chip.cores,
  }
  specific: dict[str, Callable[[Any], Any]]
  if chip.platform == "tpu":
    specific = {"coords": lambda device: [device.id, 0, 0], "core_on_chip": lambda _: 0}
  else:
    specific = {"compute_capability": lambda _: f"{chip.generation}.0"}
  _disguise(jax.Device, _DEVICE_PLATFORM, core_count=lambda _: chip.cores, **common, **specific)
  # Inside `shard_map` or `set_mesh`, Pallas asks the mesh's abstract device instead.
  _disguise(jax.sharding.AbstractDevice, _ABSTRACT_PLATFORM, **common)
  _disguise(jax_lib.xla_client.Client, _CLIENT_PLATFORM, platform=common["platform"])


def _alias_backend(chip: Chip) -> None:
  """Makes `jax.devices("tpu")` and its kin find the CPU, unless that hardware is present."""
  names = {"tpu"} if chip.platform == "tpu" else {"gpu", "cuda"}
  canonicalize = xla_bridge.canonicalize_platform

  # This is the seam because it is looked up after plugins start, even within the first call of
  # `jax.devices`. Its other callers name a platform to lower for, which must stay what it is.
  def canonicalize_platform(platform: str) -> str:
    finds_backend = sys._getframe(1).f_code is xla_bridge._get_backend_uncached.__code__
    if finds_backend and platform in names and names.isdisjoint(xla_bridge.backends()):
      return "cpu"
    return canonicalize(platform)

  for cached in (xla_bridge.get_backend, xla_bridge.local_devices, xla_bridge.process_count):
    _undo.callback(cached.cache_clear)  # type: ignore[attr-defined]
  _patch(xla_bridge, "canonicalize_platform", canonicalize_platform)


def _provide_cuda_versions() -> None:
  """Stands in for CUDA's version module, which kernels import by name, before or after this."""
  stand_in = types.SimpleNamespace(cuda_runtime_get_version=lambda: CUDA_RUNTIME_VERSION)

  def rebind(old: Any, new: Any, where: Callable[[str], bool]) -> None:
    for name, module in list(sys.modules.items()):
      # The exact type, because reading from a lazy module would load it.
      if type(module) is types.ModuleType and vars(module).get("cuda_versions", ...) is old:
        if where(name):
          vars(module)["cuda_versions"] = new

  _undo.callback(rebind, stand_in, None, lambda _: True)
  rebind(None, stand_in, lambda name: name == jax_lib.__name__ or _sees_chip(name))
