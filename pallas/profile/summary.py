"""Turns a program's runs into the records of its report."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

from smalti.mosaic.ir.errors import Location
from smalti.pallas.profile import simulation, sites, xla
from smalti.pallas.profile.kernels import Kernel
from smalti.pallas.profile.model import Model
from smalti.pallas.profile.program import Program
from smalti.pallas.profile.sites import Launch
from smalti.pallas.profile.tasks import Guess, Run, Skeleton, Task, TooLong
from smalti.pallas.report import profile_report as report
from smalti.pallas.report.diagnostics import Place
from smalti.pallas.report.words import size_text

_WAIT = "wait"


@dataclasses.dataclass(frozen=True)
class _Timed:
  launch: Launch
  skeleton: Skeleton
  run: Run


def of(program: Program, model: Model) -> report.Profile:
  skeletons = functools.cache(model.skeleton)
  by_kernel: dict[Hashable, list[_Timed]] = collections.defaultdict(list)
  assumptions = list(program.assumptions)
  for launch in sites.merged(program.launches):
    timed = _time(launch, skeletons, model)
    assumptions += [_assumption(guess, launch) for guess in timed.run.guesses]
    if sampling := timed.skeleton.sampling:
      assumptions.append(f"{launch.kernel.place}: in `{launch.kernel.name}`, {sampling}.")
    by_kernel[launch.kernel].append(timed)
  return report.Profile(
    model.chip.name,
    [_kernel(timed, model) for timed in by_kernel.values()],
    _outside(program, model),
    list(dict.fromkeys(assumptions)),
    model.peaks,
    model.accuracy,
  )


def _time(launch: Launch, skeletons: Callable[[Kernel], Skeleton], model: Model) -> _Timed:
  kernel = launch.kernel
  try:
    scalars = {**launch.scalars, **kernel.positions}
    skeleton = model.for_launch(skeletons(kernel), scalars)
    run = simulation.run(skeleton, model.cost, scalars)
  except TooLong as reason:
    message = f"Kernel `{kernel.name}` at {kernel.place} {reason}, the most that a profile follows."
    raise ValueError(message) from None
  if run.hangs and not run.guesses:
    wait = run.hangs[0]
    raise ValueError(
      f"Kernel `{kernel.name}` would never end: {wait.place} waits for {wait.what}, which never "
      "comes. Running it under `smalti.enabled` gives the grid position."
    )
  return _Timed(launch, skeleton, run)


def _assumption(guess: Guess, launch: Launch) -> str:
  unknown = [i for i in guess.operands if i in launch.unknown]
  causes = [f"`{launch.kernel.steering[i]}`, which comes from {launch.unknown[i]}" for i in unknown]
  cause = " and from ".join(causes) or "data that the kernel computes"
  return f"{guess.place}: {guess.assumption}, since that follows from {cause}."


def _kernel(timed: Sequence[_Timed], model: Model) -> report.Kernel:
  kernel, skeleton = timed[0].launch.kernel, timed[0].skeleton
  seconds = flops = hbm_bytes = 0.0
  busy: dict[str, float] = collections.defaultdict(float)
  lines: dict[tuple[str, int], collections.Counter[str]] = collections.defaultdict(
    collections.Counter
  )
  losses: dict[Hashable, report.Loss] = {}
  for each in timed:
    count, run = each.launch.count, each.run
    own = count * (run.seconds + model.launch_seconds)
    seconds += own
    for task, tally in run.tasks.items():
      flops += count * tally.quantity * task.flops
      hbm_bytes += count * tally.quantity * task.hbm_bytes
      for unit, spent in model.busy(task).items():
        busy[unit] += count * tally.quantity * spent / model.width(unit, skeleton)
    parts = list(_parts(run, model)) or [(kernel.ir.loc, _WAIT, 1.0)]
    scale = own / sum(spent for *_, spent in parts)  # Agents work side by side.
    for place, unit, spent in parts:
      lines[place.file, place.line][unit] += spent * scale  # type: ignore[assignment]
    for loss in model.losses(kernel, skeleton, run):
      first = losses.get(key := (loss.kind, loss.place, loss.rewrite))
      total = count * loss.seconds + (first.seconds if first else 0)
      losses[key] = dataclasses.replace(first or loss, seconds=total)
  shares = sorted(((unit, spent / seconds) for unit, spent in busy.items()), key=lambda x: -x[1])
  by_line = [
    report.Line(Place(*at), units.total(), max(units, key=units.__getitem__))
    for at, units in lines.items()
  ]
  return report.Kernel(
    kernel.name,
    kernel.place,
    round(sum(each.launch.count for each in timed)),
    seconds,
    round(flops),
    round(hbm_bytes),
    dict(shares) or {"scalar": 0.0},
    sorted(by_line, key=lambda line: -line.seconds),
    sorted(losses.values(), key=lambda loss: -loss.seconds),
    list(_timeline(skeleton, timed[0].run)),
    model.caveat(kernel),
    _traffic(timed),
  )


def _traffic(timed: Sequence[_Timed]) -> list[report.Traffic]:
  moved: dict[tuple[str, bool, int], float] = collections.defaultdict(float)
  for each in timed:
    for task, tally in each.run.tasks.items():
      if (array := task.traffic) and task.hbm_bytes:
        count = each.launch.count * tally.quantity * task.hbm_bytes
        moved[array.name, array.is_write, array.array_bytes] += count
  calls = sum(each.launch.count for each in timed)
  found = [
    report.Traffic(name, is_write, round(count), count / calls / max(1, whole))
    for (name, is_write, whole), count in moved.items()
  ]
  return sorted(found, key=lambda traffic: -traffic.bytes)


def _parts(run: Run, model: Model) -> Iterator[tuple[Location, str, float]]:
  """Where the agents' time goes. A task's is shared out by what each line asks of the units."""
  for wait, tally in run.stalls.items():
    if not wait.is_idle:
      yield wait.place, _WAIT, tally.seconds
  for task, tally in run.tasks.items():
    asked = [
      (c.place, model.rates[c.resource].unit, c.amount * model.rates[c.resource].seconds)
      for c in task.charges
    ]
    if not task.track and tally.seconds and (total := sum(spent for *_, spent in asked)):
      yield from ((place, unit, tally.seconds * spent / total) for place, unit, spent in asked)


def _timeline(skeleton: Skeleton, run: Run) -> Iterator[report.Event]:
  @functools.cache
  def track(agent: int) -> str:
    parent, fork, index = run.agents[agent]
    return "" if parent < 0 else f"{track(parent)}{skeleton.forks[fork]} {index}: "

  for agent, what, start, end, quantity in sorted(run.timeline, key=lambda each: each.start):
    if not what.is_shown if isinstance(what, Task) else what.is_idle:
      continue
    if not isinstance(what, Task):
      unit, kind, name = "compute", "wait", f"wait for {what.what}"
    elif what.track:
      size = f" ({size_text(quantity * what.hbm_bytes)})" if what.hbm_bytes else ""
      unit, kind, name = what.track, "compute" if what.flops else "copy", what.name + size
    else:
      unit, kind, name = "compute", "compute", what.name
    yield report.Event(track(agent) + unit, kind, name, start, end - start, Place.of(what.place))


def _outside(program: Program, model: Model) -> list[report.Operation]:
  alike: dict[tuple[str, Place], list[xla.Fusion]] = collections.defaultdict(list)
  for fusion in xla.fuse(program.operations, model.roofline.lanes):
    alike[fusion.name, Place(fusion.place.file, fusion.place.line)].append(fusion)
  found = [
    report.Operation(
      name,
      place,
      sum(map(model.roofline.seconds, fusions)),
      round(sum(f.count * f.flops for f in fusions)),
      round(sum(f.count * f.hbm_bytes for f in fusions)),
    )
    for (name, place), fusions in alike.items()
  ]
  return sorted(found, key=lambda op: -op.seconds)
