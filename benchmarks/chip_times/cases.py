"""Traced timings, ready to be predicted again under other constants."""

import dataclasses
import functools
import statistics
from collections.abc import Sequence

from smalti.benchmarks.chip_times import timings
from smalti.pallas.profile import simulation, xla
from smalti.pallas.profile.model import Model
from smalti.pallas.profile.program import Program
from smalti.pallas.profile.sites import Launch
from smalti.pallas.profile.tasks import Skeleton
from smalti.pallas.report.profile_report import Accuracy


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
  timing: timings.Timing
  launches: Sequence[tuple[Launch, Skeleton]]
  fusions: Sequence[xla.Fusion]

  @staticmethod
  def of(timing: timings.Timing, program: Program, model: Model) -> "Case":
    skeleton = functools.cache(model.skeleton)
    launches = [
      (each, model.for_launch(skeleton(each.kernel), {**each.scalars, **each.kernel.positions}))
      for each in program.launches
    ]
    return Case(timing, launches, list(xla.fuse(program.operations, model.roofline.lanes)))

  def inside(self, model: Model, jumps: int = simulation.MAX_JUMPS) -> list[float]:
    """The time of each launch's skeleton, as far as it gets in so many jumps."""
    machines = (
      simulation.load(skeleton, model.cost, {**launch.scalars, **launch.kernel.positions})
      for launch, skeleton in self.launches
    )
    return [simulation.seconds(machine, jumps) for machine in machines]

  def seconds(self, model: Model, inside: Sequence[float] | None = None) -> float:
    """What `smalti.profile` would say."""
    times = zip(self.launches, self.inside(model) if inside is None else inside)
    kernels = sum(launch.count * (own + model.launch_seconds) for (launch, _), own in times)
    return kernels + sum(map(model.roofline.seconds, self.fusions))


def sample(model: Model, op: str, size: int | None) -> tuple[list[Case], int]:
  """Those that trace of the op's first `size` timings, and how many do not."""
  chosen = timings.every(model.chip.name, op)[:size]
  programs = ((timing, timings.traced(timing).program) for timing in chosen)
  found = [Case.of(timing, program, model) for timing, program in programs if program]
  return found, len(chosen) - len(found)


def accuracy(ratios: Sequence[float]) -> Accuracy:
  """Of predictions that are these multiples of what was measured."""
  near = sum(1 / 1.5 <= ratio <= 1.5 for ratio in ratios) / len(ratios)
  return Accuracy(
    len(ratios), round(statistics.median(abs(r - 1) for r in ratios), 3), round(near, 3)
  )
