"""Makes CPU devices answer as a TPU or GPU would, so that libraries choose their kernels."""

from smalti.pallas.chips import Chip
from smalti.pallas.compat import devices, patches
from smalti.pallas.compat.devices import real_platform as real_platform

CUDA_RUNTIME_VERSION = 13000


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
  }
  if chip.platform == "tpu":
    answers |= {"coords": lambda device: [device.id, 0, 0], "core_on_chip": lambda _: 0}
    devices.alias_backend({"tpu"})
  else:
    answers |= {"compute_capability": lambda _: f"{chip.generation}.0"}
    devices.alias_backend({"gpu", "cuda"})
    devices.provide_cuda_runtime(CUDA_RUNTIME_VERSION)
  devices.disguise(answers)
