"""Where a Mosaic GPU kernel loses time, and what its author can do about it."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING

from smalti.pallas.profile import gpu_skeleton, kernels
from smalti.pallas.profile.tasks import Charge, Run, Task
from smalti.pallas.report.diagnostics import Place
from smalti.pallas.report.profile_report import Loss
from smalti.pallas.report.words import counted, size_text

if TYPE_CHECKING:
  from smalti.pallas.profile.gpu_model import Model

_NOTICEABLE = 0.02  # Of the kernel's time.
_SATURATED = 0.75  # A unit that is busier than this explains the waits for it.


def of(
  model: Model, kernel: kernels.Kernel, skeleton: gpu_skeleton.Skeleton, run: Run
) -> list[Loss]:
  finder = _Finder(model, kernel, skeleton, run)
  found = [*finder.waves(), *finder.copies(), *finder.waste(), *finder.overlap(), *finder.starts()]
  return [loss for loss in found if loss.seconds >= _NOTICEABLE * run.seconds > 0]


class _Finder:
  def __init__(
    self, model: Model, kernel: kernels.Kernel, skeleton: gpu_skeleton.Skeleton, run: Run
  ) -> None:
    self._model, self._kernel, self._run = model, kernel, run
    self._cluster, self._occupancy = skeleton.cluster, skeleton.occupancy
    self._busy: dict[str, float] = collections.defaultdict(float)
    for task, tally in run.tasks.items():
      for unit, seconds in model.busy(task).items():
        self._busy[unit] += tally.quantity * seconds / model.width(unit, skeleton)
    self._stalls = {wait: tally.seconds for wait, tally in run.stalls.items() if not wait.is_idle}
    working = sum(tally.seconds for task, tally in run.tasks.items() if not task.track)
    # What a second of one warpgroup is of the kernel's time, and the most that can be won.
    self._weight = run.seconds / (working + sum(self._stalls.values()) or 1)
    computing = max(self._busy[unit] for unit in ("tensor", "cuda", "sfu", "smem"))
    self._slack = max(0, run.seconds - computing)
    self._spare = max(0, run.seconds - max(self._busy.values()))

  def waves(self) -> Iterator[Loss]:
    clusters, places = self._occupancy.clusters, self._occupancy.places
    waves, sms = -(-clusters // places), self._model.chip.cores
    if not clusters:
      return
    noun, lost = (
      "block" if self._cluster.blocks == 1 else "cluster",
      1 - clusters / (waves * places),
    )
    if waves == 1:
      message = (
        f"{counted(clusters, noun)} can use only {clusters * self._cluster.blocks} of {sms} SMs."
      )
      rewrite = f"Make the grid {places} or more: use smaller tiles, or split the reduction."
    else:
      last = clusters - (waves - 1) * places
      message = f"The last of {waves} waves has {counted(last, noun)}, where {places} would fit."
      rewrite = f"Choose tiles that make the grid a multiple of {places}, or just under one."
    yield Loss(
      "waves", min(self._spare, lost * self._run.seconds), self._kernel.place, message, rewrite
    )

  def copies(self) -> Iterator[Loss]:
    waits = {wait: seconds for wait, seconds in self._stalls.items() if wait.copies}
    if not waits:
      return
    wait, unit = max(waits, key=waits.__getitem__), max("hbm", "l2", key=self._busy.__getitem__)
    if self._busy[unit] > _SATURATED * self._run.seconds:
      yield from self._refetches(unit)
      return
    spare = self._model.chip.smem_bytes // self._occupancy.resident - self._cluster.smem_bytes
    yield Loss(
      "wait",
      min(self._spare, sum(waits.values()) * self._weight),
      Place.of(wait.place),
      f"Too little is in flight to hide {wait.what}.",
      "Start copies earlier: raise `max_concurrent_steps`, or add a stage. "
      f"{size_text(max(0, spare))} of SMEM is spare; for more, make each stage shallower.",
    )

  def _refetches(self, unit: str) -> Iterator[Loss]:
    by_array: dict[str, list[Task]] = collections.defaultdict(list)
    for task in self._run.tasks:
      if task.traffic and task.track == unit and not task.traffic.is_write:
        by_array[task.traffic.name].append(task)
    for name, own in by_array.items():
      assert own[0].traffic
      moved = sum(self._run.tasks[task].quantity * task.amounts[unit] for task in own)
      if (times := moved / max(1, whole := own[0].traffic.array_bytes)) < 1.5:
        continue
      rewrite = (
        "Order the blocks so that those that run together share it, as `plgpu.planar_snake` does."
        if unit == "hbm"
        else "Double the tile along the axis that it does not depend on, or pair the blocks along "
        "that axis in a cluster and fetch it with `collective_axes`. Either halves this."
      )
      yield Loss(
        "refetch",
        min(self._slack, (moved - whole) * self._model.rates[unit].seconds),
        Place.of(own[0].place),
        f"`{name}` is read from {unit.upper()} {times:.3g} times over: {size_text(moved)} in all.",
        rewrite,
      )

  def _charges(self) -> Iterator[tuple[Charge, float]]:
    """Each with the time that it takes of an average SM."""
    for task, tally in self._run.tasks.items():
      for charge in task.charges:
        seconds = charge.amount * self._model.rates[charge.resource].seconds
        yield charge, tally.quantity * seconds / self._model.chip.cores

  def waste(self) -> Iterator[Loss]:
    for charge, seconds in self._charges():
      if charge.resource == "spill":
        message = f"A thread needs about {charge.note}, so it spills."
        rewrite = "Halve the accumulator's tile, or share its rows among more warpgroups."
        yield Loss("spills", seconds, Place.of(charge.place), message, rewrite)
      elif charge.wasted:
        message = f"{charge.note} leaves the tensor cores idle for {charge.wasted:.0%} of its time."
        rewrite = (
          "Give each instruction 128 columns or more, and for `tcgen05_mma` 128 rows, so that "
          "SMEM can feed it."
        )
        yield Loss("padding", seconds * charge.wasted, Place.of(charge.place), message, rewrite)

  def overlap(self) -> Iterator[Loss]:
    vectors = [x for x in self._charges() if x[0].resource in ("fma", "alu", "sfu")]
    if not vectors or not self._busy["tensor"]:
      return
    others = max(self._busy[unit] for unit in ("tensor", "l2", "hbm"))
    lost = min(max(self._busy["cuda"], self._busy["sfu"]), self._run.seconds - others)
    if self._cluster.warpgroups * self._occupancy.resident > 2:
      rewrite = "Do less for each element: scale an operand, and mask only the tiles that need it."
    else:
      rewrite = (
        "Let two warpgroups take turns, as `plgpu.emit_pipeline_warp_specialized` does, or use "
        f"less {self._occupancy.limit}, so that another block fits on each SM."
      )
    place = Place.of(max(vectors, key=lambda x: x[1])[0].place)
    message = "The tensor cores wait for arithmetic on vectors, most of all on this line."
    yield Loss("overlap", lost, place, message, rewrite)

  def starts(self) -> Iterator[Loss]:
    occupancy = self._occupancy
    turns = occupancy.clusters // (occupancy.places * occupancy.resident)
    yield Loss(
      "steps",
      min(self._spare, max(0, turns - 1) * self._model.constants.block_seconds),
      self._kernel.place,
      f"Each SM starts blocks {turns:,} times, and their pipelines begin empty.",
      "Use larger tiles, or launch one block for each SM and loop with `plgpu.nd_loop`.",
    )
