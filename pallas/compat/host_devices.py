"""Gives a program that asks for the CPU by name other devices than those of the virtual chip.

Beside a real chip, `jax.devices("cpu")` is the host: libraries choose no kernel for it, and tests
compute exact references on it. Here it is a second CPU client, which is made when first asked for.
"""

import functools
import inspect
import sys
import threading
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

  def listing(_: patches.Attribute, original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def devices(*args: Any, **kwargs: Any) -> Any:
      call = signature.bind(*args, **kwargs)
      asker = sys._getframe(1).f_globals.get("__name__", "")
      if call.arguments.get("backend") == "cpu" and is_program(asker):
        call.arguments["backend"] = _host()
      return original(*call.args, **call.kwargs)

    return devices

  def default_device(original: Callable[[], Any]) -> Any:
    return _host().local_devices()[0] if jax.default_device.value == "cpu" else original()

  patches.DEVICE_LISTS.apply(listing)
  patches.DEFAULT_DEVICE.wrap(default_device)


def _host() -> Any:
  global _client
  chip = xla_bridge.get_backend("cpu")
  if jax.distributed.is_initialized():  # A second client would wait for each process to make one.
    return chip
  with _lock:
    _client = _client or xla_bridge.make_cpu_client()
    return _client
