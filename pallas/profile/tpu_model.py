"""The time that a TPU takes for each task of a skeleton."""

import functools
from collections.abc import Iterable, Mapping

from smalti.pallas.check import tiles
from smalti.pallas.chips import Chip
from smalti.pallas.profile import kernels, model, tpu_chips, tpu_losses, tpu_skeleton, xla
from smalti.pallas.profile.model import Rate
from smalti.pallas.profile.tasks import Cost, Hold, Run, Skeleton, Task
from smalti.pallas.report.profile_report import Loss, Peaks

_SCALAR_SLOTS = 2
_LOAD_SLOTS = 3
_VMEM_COPY_BYTES = 4096  # In a cycle.
_HOP_SECONDS = 1e-6  # From one device to the next.


class Model(model.Model):
  Constants = tpu_chips.Constants
  FIT = "tpu_fit.json"

  def __init__(self, chip: Chip, constants: Mapping[str, float] | None = None) -> None:
    super().__init__(chip, constants)
    self.hardware = tpu_chips.hardware(chip)

  def skeleton(self, kernel: kernels.Kernel) -> Skeleton:
    return tpu_skeleton.Compiler(kernel, self.hardware).compile()

  @functools.cached_property
  def rates(self) -> Mapping[str, Rate]:
    c, hardware, cycle = self.constants, self.hardware, 1 / self.hardware.clock
    row = 2 * hardware.mxu_size**2 / hardware.flops["bf16"] / c.mxu_efficiency
    return {
      "stream": Rate("mxu", row),
      "latch": Rate("mxu", row * c.latch_rows),
      "vpu": Rate("vpu", cycle * c.vpu_cycles),
      "eup": Rate("eup", cycle * c.eup_cycles),
      "xlu": Rate("xlu", cycle * c.xlu_cycles),
      "load": Rate("load", cycle * c.store_cycles / _LOAD_SLOTS),
      "store": Rate("store", cycle * c.store_cycles),
      "scalar": Rate("scalar", cycle / _SCALAR_SLOTS),
      "step": Rate("scalar", cycle * c.step_cycles),
      "subcore": Rate("subcore", cycle),
      "hbm": Rate("hbm", 1 / (self.peaks.hbm_bytes * c.hbm_efficiency)),
      "vmem copy": Rate("load", cycle / _VMEM_COPY_BYTES),
      "ici": Rate("ici", 1 / hardware.link_bytes),
    }

  def busy(self, task: Task) -> Mapping[str, float]:
    """An MXU takes the next weights while it streams rows past the last."""
    found = dict(super().busy(task))
    if "mxu" in found:
      found["mxu"] = max(task.amounts[r] * self.rates[r].seconds for r in ("stream", "latch"))
    return found

  def cost(self, task: Task) -> Cost:
    c, busy = self.constants, self.busy(task)
    if task.track == "ici":
      holds = [Hold("ici", 0, busy["ici"])] if busy else []
      return Cost(0, self.hardware.copy_latency + _HOP_SECONDS, holds)
    if "hbm" in busy:
      return Cost(0, self.hardware.copy_latency, [Hold("hbm", 0, busy["hbm"])])
    if task.track:
      return Cost(busy["load"], self.hardware.copy_latency / 2)
    longest = max(busy.values())
    drain = c.drain_cycles / self.hardware.clock if "mxu" in busy else 0
    return Cost(longest + c.exposed * (sum(busy.values()) - longest) + drain)

  def width(self, unit: str, skeleton: Skeleton) -> float:
    return {"hbm": 1, "ici": tpu_skeleton.LINKS}.get(unit, skeleton.workers)

  @property
  def launch_seconds(self) -> float:
    return self.constants.launch_seconds

  @property
  def peaks(self) -> Peaks:
    hardware = self.hardware
    return Peaks(hardware.flops["bf16"] * hardware.cores, hardware.hbm_bytes * hardware.cores)

  @functools.cached_property
  def roofline(self) -> xla.Roofline:
    c, peaks, links = self.constants, self.peaks, tpu_skeleton.LINKS * self.hardware.link_bytes
    flops = peaks.flops * c.mxu_efficiency * tpu_chips.XLA_MATMUL_EFFICIENCY
    hbm_bytes = c.xla_efficiency / self.rates["hbm"].seconds
    return xla.Roofline(flops, hbm_bytes, links, c.launch_seconds, tiles.LANES)

  def losses(self, kernel: kernels.Kernel, skeleton: Skeleton, run: Run) -> Iterable[Loss]:
    return tpu_losses.of(self, kernel, skeleton, run)

  def caveat(self, kernel: kernels.Kernel) -> str:
    if kernel.on_sparse_core:
      return "no timing of a SparseCore kernel has validated the model"
    return super().caveat(kernel)
