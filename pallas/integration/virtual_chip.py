"""Makes CPU devices answer as a TPU or GPU would, so that libraries choose their kernels."""

import collections
import functools
import math
from typing import Any

import jax

from smalti.pallas.chips import Chip
from smalti.pallas.compat import devices, host_devices, patches
from smalti.pallas.compat.devices import real_platform as real_platform

CUDA_RUNTIME_VERSION = 13000

_peak_bytes: dict[int, int] = collections.defaultdict(int)  # By the device's id.


def show(chip: Chip | None) -> None:
  """Makes CPU devices appear to be `chip`; None restores JAX. Touches no backend."""
  patches.undo(patches.OF_A_CHIP)
  if chip is None:
    return
  answers: dict[str, devices.Answer] = {
    "platform": lambda _: chip.platform,
    "device_kind": lambda _: chip.device_kind,
    "num_cores": lambda _: chip.cores,
    "core_count": lambda _: chip.cores,
    "memory_stats": lambda device: functools.partial(_memory_stats, device, chip),
  }
  if chip.platform == "tpu":
    answers |= {
      "coords": lambda device: [device.id // chip.devices_per_chip, 0, 0],
      "core_on_chip": lambda device: device.id % chip.devices_per_chip,
    }
    devices.alias_backend({"tpu"})
  else:
    answers |= {
      "compute_capability": lambda _: f"{chip.generation}.{chip.minor}",
      "shared_memory_per_block_optin": lambda _: chip.smem_bytes,
    }
    devices.alias_backend({"gpu", "cuda"})
    devices.provide_cuda_runtime(CUDA_RUNTIME_VERSION)
  devices.disguise(answers)
  devices.provide_host()


def is_for_host(ctx: Any) -> bool:
  """Whether a lowering rule's module will run on `jax.devices("cpu")`, and not on the chip."""
  return host_devices.is_host(ctx.module_context.backend)


def _memory_stats(device: jax.Device, chip: Chip) -> dict[str, int]:
  """XLA counts nothing on a CPU. So this counts live arrays, and the peak is of its answers."""
  arrays = (x for x in jax.live_arrays("cpu") if device in x.sharding.device_set)
  sizes = [math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays]
  _peak_bytes[device.id] = max(_peak_bytes[device.id], sum(sizes))
  free = max(0, chip.hbm_bytes - sum(sizes))
  return {
    "num_allocs": len(sizes),
    "bytes_in_use": sum(sizes),
    "peak_bytes_in_use": _peak_bytes[device.id],
    "largest_alloc_size": max(sizes, default=0),
    "bytes_limit": chip.hbm_bytes,
    "bytes_reserved": 0,
    "peak_bytes_reserved": 0,
    "bytes_reservable_limit": free,
    "largest_free_block_bytes": free,
  }
