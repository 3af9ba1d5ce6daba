"""The chips that Smalti can stand in for."""

import dataclasses
import difflib
import re
from typing import Literal

_KIB, _MIB = 1 << 10, 1 << 20

HOST = "host"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chip:
  """One JAX device of an accelerator. Memory sizes are per core; 0 means that it has none."""

  name: str
  platform: Literal["tpu", "gpu"]
  device_kind: str  # As the real device reports it: libraries parse this string.
  generation: int  # For a GPU, the major compute capability.
  cores: int  # TensorCores of a TPU, streaming multiprocessors of a GPU.
  smem_bytes: int  # Scalar memory of a TPU, shared memory of one GPU block.
  vmem_bytes: int = 0
  tmem_bytes: int = 0

  def __str__(self) -> str:
    return self.name


def _tpu(name: str, kind: str, generation: int, *, cores: int, vmem_mib: int) -> Chip:
  return Chip(
    name=name,
    platform="tpu",
    device_kind=kind,
    generation=generation,
    cores=cores,
    smem_bytes=_MIB,
    vmem_bytes=vmem_mib * _MIB,
  )


def _gpu(name: str, kind: str, generation: int, *, cores: int, tmem_kib: int) -> Chip:
  return Chip(
    name=name,
    platform="gpu",
    device_kind=kind,
    generation=generation,
    cores=cores,
    smem_bytes=227 * _KIB,
    tmem_bytes=tmem_kib * _KIB,
  )


CHIPS: dict[str, Chip] = {
  chip.name: chip
  for chip in (
    _tpu("tpu-v4", "TPU v4", 4, cores=2, vmem_mib=16),
    _tpu("tpu-v5e", "TPU v5 lite", 5, cores=1, vmem_mib=128),
    _tpu("tpu-v5p", "TPU v5", 5, cores=2, vmem_mib=64),
    _tpu("tpu-v6e", "TPU v6 lite", 6, cores=1, vmem_mib=128),
    _tpu("tpu-7x", "TPU7x", 7, cores=1, vmem_mib=64),
    _gpu("h100", "NVIDIA H100 80GB HBM3", 9, cores=132, tmem_kib=0),
    _gpu("b200", "NVIDIA B200", 10, cores=148, tmem_kib=256),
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
