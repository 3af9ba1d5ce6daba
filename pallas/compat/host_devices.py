"""Gives a program that asks for the CPU by name other devices than those of the virtual chip.

Beside a real chip, `jax.devices("cpu")` is the host: libraries choose no kernel for it, and tests
compute exact references on it. Here it is a second CPU client, which is made when first asked for.
"""

import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import jax
from jax._src import xla_bridge

from smalti.pallas.compat import patches

_lock = threading.Lock()
_client: Any = None


def is_host(client: Any) -> bool:
  return client is not None and client is _client


def provide(is_program: Callable[[str], bool]) -> None:
  """`is_program` tells by its name whether a module that lists devices is to get the host."""

  def is_asked_by_program(frame: types.FrameType) -> bool:
    while frame.f_globals is vars(xla_bridge) and frame.f_back is not None:
      frame = frame.f_back
    return is_program(frame.f_globals.get("__name__", ""))

  # The client is the seam because `SMALTI_CHIP` takes effect within the first call for devices.
  def listing(_: patches.Attribute, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def devices(client: Any) -> Any:
      frame = sys._getframe(1)
      is_named = frame.f_code is xla_bridge.devices.__code__ and frame.f_locals["backend"] == "cpu"
      return original(_host() if is_named and is_asked_by_program(frame) else client)

    return devices

  def local_devices(
    original: Any, process_index: int | None = None, backend: Any = None, **rest: Any
  ) -> Any:
    if backend == "cpu":  # JAX caches the answer by its arguments, so they must tell the two apart.
      backend = _host() if is_asked_by_program(sys._getframe(1)) else xla_bridge.get_backend("cpu")
    return original(process_index, backend, **rest)

  def default_device(original: Callable[[], Any]) -> Any:
    return _host().local_devices()[0] if jax.default_device.value == "cpu" else original()

  patches.DEVICE_LIST.apply(listing)
  patches.LOCAL_DEVICES.wrap(local_devices)
  patches.DEFAULT_DEVICE.wrap(default_device)


def _host() -> Any:
  global _client
  chip = xla_bridge.get_backend("cpu")
  if jax.distributed.is_initialized():  # A second client would wait for each process to make one.
    return chip
  with _lock:
    _client = _client or xla_bridge.make_cpu_client()
    return _client
