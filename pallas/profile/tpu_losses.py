"""Where a TPU kernel loses time, and what its author can do about it."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from smalti.mosaic.ir.errors import Location
from smalti.pallas.profile import kernels, tpu_skeleton
from smalti.pallas.profile.tasks import Charge, Run, Skeleton, Task, Traffic, Wait
from smalti.pallas.report.diagnostics import Place
from smalti.pallas.report.profile_report import Loss
from smalti.pallas.report.words import size_text, time_text

if TYPE_CHECKING:
  from smalti.pallas.profile.tpu_model import Model

_NOTICEABLE = 0.02  # Of the kernel's time.
_GOOD_STEP = 4e-6  # Seconds, against which a copy's latency and a step's own cost are small.
_VMEM_FOR_BLOCKS = 8 << 20  # Half of the least default limit, since scratch grows with them.

_BESIDE_THE_MXU = {
  "vpu": "Scale the smaller operand and not the product, and mask only the blocks that need it.",
  "eup": "Take functions of rows or columns before they are broadcast, and use `exp2` for `exp`.",
  "xlu": "Reduce across lanes once, after the loop, and pass an operand already transposed.",
  "load": "Lengthen the contraction of each step, so that the accumulator is read less often.",
  "store": "Lengthen the contraction of each step, so that the accumulator is written less often.",
}


def of(model: Model, kernel: kernels.Kernel, skeleton: Skeleton, run: Run) -> list[Loss]:
  finder = _Finder(model, kernel, skeleton, run)
  found = [*finder.copies(), *finder.steps(), *finder.padding(), *finder.idle_units()]
  return [loss for loss in found if loss.seconds >= _NOTICEABLE * run.seconds]


class _Finder:
  """Its times are those of one core."""

  def __init__(self, model: Model, kernel: kernels.Kernel, skeleton: Skeleton, run: Run) -> None:
    self._model, self._kernel, self._run, self._workers = model, kernel, run, skeleton.workers
    self._work = {t: tally for t, tally in run.tasks.items() if not t.track}
    self._copies = {t: tally for t, tally in run.tasks.items() if t.traffic}
    self._computing = sum(tally.seconds for tally in self._work.values()) / self._workers
    self._moved: collections.Counter[Traffic] = collections.Counter()
    for task, tally in self._copies.items():
      assert task.traffic
      self._moved[task.traffic] += round(tally.quantity * task.hbm_bytes)
    # The steps are counted by what is done most often.
    longest = max(self._work.values(), key=lambda tally: tally.seconds, default=None)
    self._steps = longest.times / self._workers if longest else 1

  def _stall(self, waits: Sequence[Wait]) -> float:
    return sum(self._run.stalls[wait].seconds for wait in waits) / self._workers

  def _longest(self, waits: Sequence[Wait]) -> Wait:
    return max(waits, key=lambda wait: self._run.stalls[wait].seconds)

  def copies(self) -> Iterator[Loss]:
    """Waits for HBM are put down to its bandwidth as far as that explains them."""
    waits = [wait for wait in self._run.stalls if wait.copies]
    byte = self._model.rates["hbm"].seconds
    for_bytes = min(self._stall(waits), max(0, self._moved.total() * byte - self._computing))
    yield from self._refetches(for_bytes, byte)
    if waits:
      message, rewrite = self._exposure(wait := self._longest(waits))
      yield Loss("wait", self._stall(waits) - for_bytes, Place.of(wait.place), message, rewrite)
    if others := [wait for wait in self._run.stalls if not wait.copies]:
      wait = self._longest(others)
      sent = sum(n.quantity * t.amounts.get("ici", 0) for t, n in self._run.tasks.items())
      for_links = sent * self._model.rates["ici"].seconds / tpu_skeleton.LINKS - self._computing
      yield Loss(
        "wait",
        self._stall(others) - max(0, for_links),
        Place.of(wait.place),
        f"Nothing overlaps the wait for {wait.what}.",
        "Send in pieces, and compute on each piece while the next is on its way.",
      )

  def _refetches(self, stalled: float, byte: float) -> Iterator[Loss]:
    by_array = collections.defaultdict(list)
    for traffic in self._moved:
      by_array[traffic.name, traffic.is_write].append(traffic)
    for traffic, *rest in by_array.values():
      moved = sum(self._moved[each] for each in (traffic, *rest))
      times = moved / max(1, traffic.array_bytes)
      if times < 1.5:
        continue
      verb = "written" if traffic.is_write else "fetched"
      message = f"`{traffic.name}` is {verb} {times:.3g} times over: {size_text(moved)} in all."
      if traffic.repeated_axes:
        axis = traffic.repeated_axes[-1]
        rewrite = (
          f"Its block does not depend on grid axis {axis}. Double the blocks along that axis, "
          "which halves this, or make that axis the last, so that the block stays in VMEM."
        )
      else:
        rewrite = "Enlarge the other operands' blocks, so that each of its own does more work."
      if traffic.array_bytes < _VMEM_FOR_BLOCKS / 2:
        rewrite += f" All of it is {size_text(traffic.array_bytes)}, and would fit in VMEM at once."
      place = next(task.place for task in self._copies if task.traffic == traffic)
      extra = (moved - traffic.array_bytes) * byte
      yield Loss("refetch", min(extra, stalled), Place.of(place), message, rewrite)

  def _exposure(self, wait: Wait) -> tuple[str, str]:
    """Why the kernel waits although HBM has time to spare, and the cure."""
    stall, name = self._run.stalls[wait], wait.copies[0].name
    own = [tally for task, tally in self._copies.items() if task.traffic in wait.copies]
    count, in_flight = sum(t.times for t in own), sum(t.seconds for t in own)
    message = f"Nothing overlaps {wait.what}"
    if wait.is_single:
      return (
        f"{message}, which has one buffer.",
        f"Drop `pl.Buffered(1)` from the spec of `{name}`.",
      )
    if stall.times <= 2 * self._workers:
      return (
        f"{message} at the start or the end of the kernel.",
        "Use smaller blocks, in 16 steps or more, to shorten the first fetch and last write.",
      )
    if stall.seconds > 0.8 * in_flight:
      return (
        f"{message}: it is waited for as soon as it starts.",
        "Keep two buffers, and start the next copy before computing on this one, as "
        "`pltpu.emit_pipeline` does.",
      )
    if self._run.seconds < _GOOD_STEP * self._steps and count > self._steps / 2:
      latency = time_text(self._model.hardware.copy_latency)
      return (
        f"The steps are too short to hide the {latency} latency of {wait.what}.",
        self._larger(),
      )
    return (
      f"One step is too short to hide {wait.what}, which comes only every few steps.",
      f"Give `{name}` smaller blocks, or more buffers: `pl.Buffered(3, use_lookahead=True)` in "
      "`pltpu.emit_pipeline`.",
    )

  def _larger(self) -> str:
    """Blocks that make a step long enough, by doubling their last two sizes while they fit."""
    each_step = self._steps * self._workers
    counts = [(task.traffic, tally.times) for task, tally in self._copies.items() if task.traffic]
    if any(
      sum(n for t, n in counts if t.name == name) > 2 * each_step
      for name in {t.name for t, _ in counts}
    ):
      return "Copy more for each step, so that there are fewer steps, and in longer pieces."
    blocks = {t.name: t for t, _ in counts if t.block and len(t.extent) == len(t.block)}

    def grown(traffic: Traffic, factor: int) -> list[int]:
      sizes = list(traffic.block)
      sizes[-2:] = (min(n * factor, most) for n, most in zip(sizes[-2:], traffic.extent[-2:]))
      return sizes

    def vmem(factor: int) -> float:
      return 2 * sum(math.prod(grown(t, factor)) * t.element_bytes for t in blocks.values())

    factor, step = 1, self._run.seconds / max(1, self._steps)
    while vmem(factor) < vmem(2 * factor) <= _VMEM_FOR_BLOCKS:
      if step * vmem(factor) / vmem(1) > 2 * _GOOD_STEP:
        break
      factor *= 2
    changed = [
      f"`{n}` {grown(t, factor)}" for n, t in blocks.items() if grown(t, factor) != list(t.block)
    ]
    if not changed:
      return "Do more in each step: take several rows of the leading dimensions in one block."
    return f"Use larger blocks, such as {', '.join(changed[:4])}."

  def steps(self) -> Iterator[Loss]:
    """What each step costs, however little it does."""
    drain = self._model.constants.drain_cycles / self._model.hardware.clock
    fixed = 0.0
    for task, tally in self._work.items():
      is_scalar = self._model.busy(task).keys() == {"scalar"}
      fixed += tally.seconds if is_scalar else tally.times * drain * bool(task.flops)
    if self._steps > 8:
      each = time_text(fixed / self._workers / self._steps)
      message = f"Each of {self._steps:,.0f} steps has a fixed cost of {each}."
      yield Loss("steps", fixed / self._workers, self._kernel.place, message, self._larger())

  def _exposed(self, task: Task, unit: str) -> float:
    """The kernel's seconds for each second that `unit` spends on one of the task's quantity."""
    busy, quantity = self._model.busy(task), self._run.tasks[task].quantity
    if task.track:
      return quantity * (self._moved.total() * self._model.rates["hbm"].seconds > self._computing)
    share = 1 if busy[unit] == max(busy.values()) else self._model.constants.exposed
    return share * quantity / self._workers

  def padding(self) -> Iterator[Loss]:
    size, rates = self._model.hardware.mxu_size, self._model.rates
    spent: dict[tuple[Location, str, str], float] = collections.defaultdict(float)
    for task in self._run.tasks:
      stream, latch = (task.amounts.get(r, 0) * rates[r].seconds for r in ("stream", "latch"))
      if latch > stream:
        rows = task.amounts["stream"] / task.amounts["latch"] * size
        place = next(charge.place for charge in task.charges if charge.resource == "latch")
        message = f"The MXU waits for weights: only {rows:.0f} rows pass each {size}x{size} tile."
        rewrite = f"Give the left side {size} rows or more, by a taller block or by stacking heads."
        spent[place, message, rewrite] += (latch - stream) * self._exposed(task, "mxu")
      for charge in task.charges:
        if charge.wasted > 0.05:
          unit, seconds = rates[charge.resource]
          lost = charge.amount * seconds * charge.wasted * self._exposed(task, unit)
          spent[(charge.place, *_padding_words(charge, size))] += lost
    for (place, message, rewrite), seconds in spent.items():
      yield Loss("padding", min(seconds, self._run.seconds), Place.of(place), message, rewrite)

  def idle_units(self) -> Iterator[Loss]:
    model = self._model
    if self._workers < model.hardware.cores and not self._kernel.on_sparse_core:
      yield Loss(
        "idle core",
        max(
          0,
          self._computing
          - max(self._computing / 2, self._moved.total() * model.rates["hbm"].seconds),
        ),
        self._kernel.place,
        f"It runs on one of the {model.hardware.cores} cores.",
        'Declare a grid axis "parallel" in `pltpu.CompilerParams(dimension_semantics=...)`, or '
        "give `emit_pipeline` a `core_axis`.",
      )
    if not any(task.flops for task in self._work):
      return
    spent: dict[tuple[Location, str], float] = collections.defaultdict(float)
    for task in self._work:
      products = {charge.place.line for charge in task.charges if charge.resource == "stream"}
      for charge in task.charges:
        unit, seconds = model.rates[charge.resource]
        if unit in _BESIDE_THE_MXU and charge.place.line not in products:
          spent[charge.place, unit] += charge.amount * seconds * self._exposed(task, unit)
    if spent:
      place, unit = max(spent, key=spent.__getitem__)
      message = f"The MXU waits for other units, most of all for `{unit}` on this line."
      idle = (n.seconds - n.quantity * model.busy(t).get("mxu", 0) for t, n in self._work.items())
      yield Loss(
        "vector",
        min(sum(spent.values()), sum(idle) / self._workers),
        Place.of(place),
        message,
        _BESIDE_THE_MXU[unit],
      )


def _padding_words(charge: Charge, mxu_size: int) -> tuple[str, str]:
  used = f"{1 - charge.wasted:.0%}"
  if charge.resource == "stream":
    return (
      f"The product {charge.note} fills {used} of the {mxu_size}x{mxu_size} MXU.",
      f"Make its contraction and its columns multiples of {mxu_size}, by wider blocks or by "
      "laying several heads side by side.",
    )
  what = "tiles that it is copied in" if charge.resource == "hbm" else "lanes of its registers"
  return (
    f"{charge.note} fills {used} of the {what}.",
    "Put a dimension that is a multiple of 128 last, and a multiple of 8 before it.",
  )
