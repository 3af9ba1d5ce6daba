"""The chips that Smalti can stand in for."""

import dataclasses
import difflib
import re
from typing import Literal

_KIB, _MIB, _GB = 1 << 10, 1 << 20, 10**9

HOST = "host"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chip:
  """One JAX device of an accelerator. On-chip memory is per core; 0 means that it has none."""

  name: str
  platform: Literal["tpu", "gpu"]
  device_kind: str  # As the real device reports it: libraries parse this string.
  generation: int  # For a GPU, the major compute capability.
  minor: int = 0  # Of a GPU's compute capability.
  cores: int  # TensorCores of a TPU, streaming multiprocessors of a GPU.
  devices_per_chip: int = 1  # Two, where each of a TPU's cores is a device of its own.
  sublanes: int = 8  # The rows of a TPU's vector register, and of a tile of its memory.
  hbm_bytes: int
  smem_bytes: int  # Scalar memory of a TPU, shared memory of one GPU block.
  vmem_bytes: int = 0
  tmem_bytes: int = 0

  def __str__(self) -> str:
    return self.name


def _tpu(
  name: str,
  kind: str,
  generation: int,
  *,
  vmem_mib: int,
  hbm_gb: float,
  cores: int = 1,
  **rest: int,
) -> Chip:
  return Chip(
    name=name,
    platform="tpu",
    device_kind=kind,
    generation=generation,
    cores=cores,
    hbm_bytes=round(hbm_gb * _GB),
    smem_bytes=_MIB if generation >= 4 else 16 * _KIB,
    vmem_bytes=vmem_mib * _MIB,
    **rest,
  )


def _gpu(name: str, kind: str, capability: tuple[int, int], *, cores: int, hbm_gb: int) -> Chip:
  generation, minor = capability
  return Chip(
    name=name,
    platform="gpu",
    device_kind=kind,
    generation=generation,
    minor=minor,
    cores=cores,
    hbm_bytes=hbm_gb * _GB,
    smem_bytes=(227 if generation >= 9 else 163) * _KIB,
    tmem_bytes=256 * _KIB if generation >= 10 else 0,
  )


# The TPUs' figures are those of `pltpu.get_tpu_info`, and a test holds them to it. They are copied
# here because the command line and the pytest plugin list the chips before JAX may be imported.
CHIPS: dict[str, Chip] = {
  chip.name: chip
  for chip in (
    _tpu("tpu-v2", "TPU v2", 2, vmem_mib=16, hbm_gb=8, devices_per_chip=2),
    _tpu("tpu-v3", "TPU v3", 3, vmem_mib=16, hbm_gb=17.2, devices_per_chip=2),
    _tpu("tpu-v4i", "TPU v4 lite", 4, vmem_mib=16, hbm_gb=8.59),
    _tpu("tpu-v4", "TPU v4", 4, vmem_mib=16, hbm_gb=34.4, cores=2),
    _tpu("tpu-v5e", "TPU v5 lite", 5, vmem_mib=128, hbm_gb=17.2),
    _tpu("tpu-v5p", "TPU v5", 5, vmem_mib=64, hbm_gb=103, cores=2),
    _tpu("tpu-v6e", "TPU v6 lite", 6, vmem_mib=128, hbm_gb=34.4),
    _tpu("tpu-7", "TPU7", 7, vmem_mib=64, hbm_gb=103, devices_per_chip=2),
    _tpu("tpu-7x", "TPU7x", 7, vmem_mib=64, hbm_gb=103, devices_per_chip=2),
    _tpu("tpu-8i", "TPU8i", 8, vmem_mib=192, hbm_gb=154.5, devices_per_chip=2),
    _tpu("tpu-8t", "TPU8t", 8, vmem_mib=128, hbm_gb=231, sublanes=16),
    _gpu("a100", "NVIDIA A100-SXM4-80GB", (8, 0), cores=108, hbm_gb=80),
    _gpu("h100", "NVIDIA H100 80GB HBM3", (9, 0), cores=132, hbm_gb=80),
    _gpu("h200", "NVIDIA H200", (9, 0), cores=132, hbm_gb=141),
    _gpu("b200", "NVIDIA B200", (10, 0), cores=148, hbm_gb=180),
    _gpu("b300", "NVIDIA B300 SXM6 AC", (10, 3), cores=148, hbm_gb=270),
  )
}


def _model(name: str) -> str:
  """What is left of a name without case, punctuation and vendor: `TPU_v5e` gives `5e`."""
  return re.sub(r"^(tpu|gpu|nvidia)?v?", "", re.sub(r"[\s_-]", "", name.lower()))


_BY_MODEL = {_model(name): chip for name, chip in CHIPS.items()}


def lookup(name: str | Chip | None) -> Chip | None:
  """The chip of that name, or None for the host itself (`None` or `"host"`)."""
  if name is None or isinstance(name, Chip):
    return name
  choices = f"Choose one of {', '.join(CHIPS)}, or {HOST} for no virtual chip."
  if not isinstance(name, str):
    raise TypeError(f"A chip is named by a string, not {name!r}. {choices}")
  model = _model(name)
  if model == HOST:
    return None
  if model in _BY_MODEL:
    return _BY_MODEL[model]
  close = difflib.get_close_matches(model, _BY_MODEL, n=1, cutoff=0.5)
  hint = f" Did you mean {_BY_MODEL[close[0]].name!r}?" if close else ""
  raise ValueError(f"Unknown chip {name!r}.{hint} {choices}")
