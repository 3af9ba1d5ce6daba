"""The time that a TPU takes for each task of a skeleton."""

import functools
from collections.abc import Iterable, Mapping

from smalti.pallas.check import tiles
from smalti.pallas.chips import Chip
from smalti.pallas.profile import kernels, model, tpu_chips, tpu_skeleton, xla
from smalti.pallas.profile.model import Rate
from smalti.pallas.profile.tasks import Cost, Hold, Run, Skeleton, Task
from smalti.pallas.report.profile_report import Loss, Peaks

_SCALAR_SLOTS = 2
_LOAD_SLOTS = 3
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
    row = 2 * hardware.mxu_size**2 / hardware.flops["bf16"]
    hbm_byte = 1 / (self.peaks.hbm_bytes * c.hbm_efficiency)
    return {
      "stream": Rate("mxu", row),
      "latch": Rate("mxu", row * c.latch_rows),
      "vpu": Rate("vpu", cycle * c.vpu_cycles),
      "pack": Rate("vpu", cycle * c.vpu_cycles / 2),
      "eup": Rate("eup", cycle * c.eup_cycles),
      "xlu": Rate("xlu", cycle * c.xlu_cycles),
      "load": Rate("load", cycle * c.store_cycles / _LOAD_SLOTS),
      "store": Rate("store", cycle * c.store_cycles),
      "scalar": Rate("scalar", cycle / _SCALAR_SLOTS),
      "step": Rate("scalar", cycle * c.step_cycles),
      "hbm": Rate("hbm", hbm_byte),
      "remote hbm": Rate("hbm", hbm_byte),
      "vmem copy": Rate("load", cycle / 4096),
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
      return Cost(0, c.copy_latency + _HOP_SECONDS, [Hold("ici", 0, busy["ici"])])
    if "hbm" in busy:
      return Cost(0, c.copy_latency, [Hold("hbm", 0, busy["hbm"])])
    if task.track:
      return Cost(busy["load"], c.copy_latency / 2)
    longest = max(busy.values())
    drain = c.drain_cycles / self.hardware.clock if "mxu" in busy else 0
    return Cost(longest + c.exposed * (sum(busy.values()) - longest) + drain)

  def width(self, unit: str, skeleton: Skeleton) -> float:
    if unit in ("hbm", "ici"):
      return 1 + (unit == "ici")
    return self.hardware.cores if "core" in skeleton.forks.values() else 1

  @property
  def launch_seconds(self) -> float:
    return self.constants.launch_seconds

  @property
  def peaks(self) -> Peaks:
    hardware = self.hardware
    return Peaks(hardware.flops["bf16"] * hardware.cores, hardware.hbm_bytes * hardware.cores)

  @property
  def roofline(self) -> xla.Roofline:
    flops, hbm_bytes = (peak * self.constants.xla_efficiency for peak in vars(self.peaks).values())
    links = 2 * self.hardware.link_bytes
    return xla.Roofline(flops, hbm_bytes, links, self.launch_seconds, tiles.LANES)

  def losses(self, kernel: kernels.Kernel, skeleton: Skeleton, run: Run) -> Iterable[Loss]:
    return ()
