"""The time that a GPU takes for each task of a skeleton, and how much of the chip is simulated."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping

import numpy as np

from smalti.mosaic.ir import errors
from smalti.pallas.chips import Chip
from smalti.pallas.frontend.semantics import Target
from smalti.pallas.profile import (
  gpu_chips,
  gpu_losses,
  gpu_memory,
  gpu_skeleton,
  kernels,
  model,
  simulation,
  xla,
)
from smalti.pallas.profile.model import Rate
from smalti.pallas.profile.tasks import Cost, Hold, Run, Skeleton, Task
from smalti.pallas.report.profile_report import Loss, Peaks

PILOT_JUMPS = 400_000  # A kernel that needs more on all SMs is timed on a sample of them.
SAMPLED_SMS = 8
_XLA_MATMUL_EFFICIENCY = 0.9  # Against the tensor cores' lasting rate.
_ACCESS_BYTES = 16 * gpu_chips.THREADS  # Of one load or store by each warp.


class Model(model.Model):
  Constants = gpu_chips.Constants
  FIT = "gpu_fit.json"

  def __init__(self, chip: Chip, constants: Mapping[str, float] | None = None) -> None:
    if constants is None:
      constants = model.read(self.FIT).get(gpu_chips.FITTED, {}).get("constants", {})
    super().__init__(chip, constants)
    self.hardware = gpu_chips.HARDWARE[chip.name]
    self.cycle = 1 / self.hardware.clock(chip)

  def skeleton(self, kernel: kernels.Kernel) -> Skeleton:
    if kernel.target is Target.TRITON:
      raise errors.UnsupportedError(
        f"Cannot profile kernel `{kernel.name}` at {kernel.place}: it is a Triton kernel, whose "
        "copies and pipeline are the choice of Triton's compiler. Smalti times Mosaic GPU kernels."
      )
    return gpu_skeleton.Compiler(kernel, self.chip, self.hardware).compile()

  def for_launch(self, skeleton: Skeleton, scalars: Mapping[int, np.ndarray]) -> Skeleton:
    """A pilot runs on the whole chip. Unless it ends, it tells a sample how often L2 misses."""
    assert isinstance(skeleton, gpu_skeleton.Skeleton)
    occupancy = skeleton.occupancy
    used, places = min(occupancy.clusters, occupancy.places), SAMPLED_SMS // skeleton.cluster.blocks
    if skeleton.cluster.waits or skeleton.devices > 1 or not 0 < places < used:
      return skeleton
    pilot = simulation.load(skeleton, Model(self.chip, {}).cost, scalars)
    if pilot.advance(PILOT_JUMPS):
      return skeleton
    clusters = -(-occupancy.clusters * places // used)
    scale, registers = occupancy.clusters / clusters, skeleton.registers.copy()
    slots = min(clusters, places * occupancy.resident)
    registers[[r.number for r in skeleton.sample]] = 1, places, slots, clusters
    moved = {task: quantity for task, (_, quantity, _) in zip(skeleton.tasks, pilot.tasks())}
    totals: dict[object, np.ndarray] = {}  # By array, since a pilot may not reach each access.
    for stream in skeleton.streams:
      own = np.array([moved[stream.misses], moved[stream.requests]])
      totals[_array(stream)] = totals.get(_array(stream), 0) + own
    for stream in skeleton.streams:
      missed, asked = totals[_array(stream)]
      rate = missed / asked if asked else 1 / stream.shared_by
      registers[stream.rate.number] = round(rate * gpu_memory.ALWAYS)
    allowed = [(slice(cell, cell + 1), round(size / scale)) for cell, size in skeleton.allowances]
    return dataclasses.replace(
      skeleton,
      registers=registers,
      initial=[*skeleton.initial, *allowed],
      scale=scale,
      crowding=dict.fromkeys(gpu_skeleton.IN_EACH_DEVICE, used / places),
      sampling=f"{places * skeleton.cluster.blocks} of the SMs stand for them all, so its FLOPs "
      "and bytes are estimates",
    )

  @functools.cached_property
  def rates(self) -> Mapping[str, Rate]:
    c, hardware, cycle = self.constants, self.hardware, self.cycle
    return {
      "tensor": Rate("tensor", cycle / c.tensor_efficiency),
      "fma": Rate("cuda", cycle * c.issue_cycles),
      "alu": Rate("cuda", cycle * c.issue_cycles),
      "sfu": Rate("sfu", cycle * hardware.sfu_cycles),
      "smem": Rate("smem", cycle / gpu_chips.SMEM_BYTES),
      "tmem": Rate("smem", cycle / gpu_chips.TMEM_BYTES),
      "port": Rate("tma", cycle / hardware.port_bytes),
      "spill": Rate("tma", cycle / hardware.port_bytes),
      "l2": Rate("l2", cycle / (hardware.port_bytes * self.chip.cores * c.l2_efficiency)),
      "hbm": Rate("hbm", 1 / (hardware.hbm_bytes * c.hbm_efficiency)),
      "nvlink": Rate("nvlink", 1 / hardware.link_bytes),
      # These keep a warpgroup waiting, and no unit busy.
      "sync": Rate("latency", cycle * c.sync_cycles),
      "load latency": Rate("latency", cycle * gpu_chips.L2_CYCLES),
      "block": Rate("latency", c.block_seconds),
    }

  def busy(self, task: Task) -> Mapping[str, float]:
    """Every instruction takes a slot to issue, and some a narrower pipe for longer."""
    found = {unit: seconds for unit, seconds in super().busy(task).items() if unit != "latency"}
    if "cuda" in found:
      fma, alu, sfu, smem = (task.amounts.get(r, 0) for r in ("fma", "alu", "sfu", "smem"))
      slots = max(fma + alu + sfu + smem / _ACCESS_BYTES, 2 * alu, self.hardware.fma_cycles * fma)
      found["cuda"] = slots * self.rates["fma"].seconds
    return found

  def cost(self, task: Task) -> Cost:
    c, busy = self.constants, self.busy(task)
    holds = [Hold(unit, 0, seconds) for unit, seconds in busy.items()]
    if task.track:
      return Cost(0, self._latency(task), holds)
    longest = max(busy.values(), default=0)
    alone = c.stalls * (longest + c.exposed * (sum(busy.values()) - longest))
    return Cost(alone, super().busy(task).get("latency", 0), holds)

  def _latency(self, task: Task) -> float:
    """Of what runs in the background. A write has ended, for its SM, once it has left."""
    c, is_write = self.constants, bool(task.traffic and task.traffic.is_write)
    if task.track == "tensor":
      return c.mma_cycles * self.cycle
    if task.track == "nvlink":
      return gpu_chips.LINK_SECONDS
    if task.track == "hbm":
      return 0 if is_write else c.copy_seconds + gpu_chips.HBM_SECONDS
    return c.copy_seconds / (1 + is_write) if task.track == "tma" else 0

  def width(self, unit: str, skeleton: Skeleton) -> float:
    return self.chip.cores if unit in gpu_skeleton.IN_EACH_SM else 1

  @property
  def launch_seconds(self) -> float:
    return self.constants.launch_seconds

  @property
  def peaks(self) -> Peaks:
    return Peaks(self.hardware.flops, self.hardware.hbm_bytes)

  @functools.cached_property
  def roofline(self) -> xla.Roofline:
    c, hardware = self.constants, self.hardware
    flops = hardware.flops * c.tensor_efficiency * _XLA_MATMUL_EFFICIENCY
    return xla.Roofline(
      flops, hardware.hbm_bytes * c.xla_efficiency, hardware.link_bytes, c.launch_seconds
    )

  def losses(self, kernel: kernels.Kernel, skeleton: Skeleton, run: Run) -> Iterable[Loss]:
    assert isinstance(skeleton, gpu_skeleton.Skeleton)
    return gpu_losses.of(self, kernel, skeleton, run)


def _array(stream: gpu_memory.Stream) -> tuple[str, bool]:
  assert stream.misses.traffic
  return stream.misses.traffic.name, stream.misses.traffic.is_write
