"""The TPUs as the model sees them: their peaks as JAX gives them, and what is fitted."""

import dataclasses

from jax.experimental.pallas import tpu as pltpu

from smalti.pallas.chips import Chip
from smalti.pallas.profile.model import fitted

# By JAX's name for the chip: its clock in GHz, and the GB/s of one direction of one of its links.
# Each clock is the one at which the chip's MXUs reach their peak. The links' speeds are estimates.
_CLOCKS_AND_LINKS = {
  "v2": (0.7, 62),
  "v3": (1.07, 82),
  "v4i": (1.05, 45),
  "v4": (1.05, 45),
  "v5e": (1.5, 45),
  "v5p": (1.75, 90),
  "v6e": (1.75, 90),
  "7": (2.2, 90),
  "7x": (2.2, 90),
  "8i": (2.1, 180),
  "8t": (1.9, 180),
}

XLA_MATMUL_EFFICIENCY = 0.9  # No timing has a large product outside a kernel to fit this to.


@dataclasses.dataclass(frozen=True)
class Hardware:
  """Rates are those of one core, in a second."""

  generation: int
  cores: int
  clock: float
  sublanes: int
  mxu_size: int
  mxus: int
  accumulates: bool  # Whether the MXU adds up a long contraction by itself.
  flops: dict[str, float]  # By the kind of operand: "bf16", and those of "fp8", "int8", "int4".
  hbm_bytes: float
  link_bytes: float
  subcore_lanes: int  # Of a SparseCore.
  # From the start of a copy to its first byte. Tuned kernels hide it, so it cannot be fitted.
  copy_latency: float = 500e-9


def hardware(chip: Chip) -> Hardware:
  version = chip.name.removeprefix("tpu-")
  if version not in _CLOCKS_AND_LINKS:
    raise ValueError(f"Smalti has no model of the time that kernels take on {chip}.")
  if version not in {known.value for known in pltpu.ChipVersion}:
    raise ValueError(f"The model of {chip} needs its peaks, which only a newer JAX knows.")
  info = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(version), chip.cores)
  clock, link = _CLOCKS_AND_LINKS[version]
  peaks = {
    kind: getattr(info, f"{kind}_ops_per_second") for kind in ("bf16", "fp8", "int8", "int4")
  }
  is_new = info.generation >= 6
  return Hardware(
    info.generation,
    chip.cores,
    clock * 1e9,
    info.num_sublanes,
    info.mxu_column_size,
    getattr(info, "num_mxus", 2 if is_new else 4),
    info.generation >= 7,
    {kind: float(peak) for kind, peak in peaks.items() if peak},
    float(info.mem_bw_bytes_per_second),
    link * 1e9,
    getattr(info.sparse_core, "num_lanes", 8),
  )


@dataclasses.dataclass(frozen=True)
class Constants:
  """A chip that has no timings keeps the defaults."""

  hbm_efficiency: float = fitted(0.88, 0.5, 0.95, "the fraction of HBM's peak that copies reach")
  xla_efficiency: float = fitted(
    0.85, 0.3, 1, "the fraction of that speed that XLA's fusions reach"
  )
  mxu_efficiency: float = fitted(0.97, 0.6, 1, "the fraction of the MXUs' peak that is sustained")
  step_cycles: float = fitted(120, 20, 1500, "cycles of the block pipeline's own work in a step")
  launch_seconds: float = fitted(1e-6, 2e-7, 1e-5, "what any kernel or fusion takes")
  latch_rows: float = fitted(
    0.8, 0.1, 3, "rows that an MXU streams while it takes a row of weights"
  )
  drain_cycles: float = fitted(150, 20, 2000, "cycles in which an MXU fills and drains")
  vpu_cycles: float = fitted(0.25, 0.2, 1, "cycles for arithmetic on one register")
  eup_cycles: float = fitted(1, 0.25, 4, "cycles for a transcendental function of one register")
  xlu_cycles: float = fitted(2, 0.5, 16, "cycles to move one register across lanes")
  store_cycles: float = fitted(1, 0.25, 3, "cycles to store one register, or to load three")
  exposed: float = fitted(0.15, 0.01, 1, "the fraction of other units' work that is not hidden")
