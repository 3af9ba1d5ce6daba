"""Runs a skeleton on the machine, with a model's costs and a call's scalars."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np

from smalti.pallas.profile import _machine
from smalti.pallas.profile.tasks import (
  Cost,
  Guess,
  Occurrence,
  Run,
  Skeleton,
  Tally,
  Task,
  TooLong,
  Wait,
)

_TICK = 1e-12  # Of the machine's clock, in seconds.
_JUMPS_AT_A_TIME = 1 << 20  # So that an interrupt is heard.
MAX_JUMPS = 1 << 28
MAX_EVENTS = 4000


def load(
  skeleton: Skeleton,
  cost: Callable[[Task], Cost],
  scalars: Mapping[int, np.ndarray],
  events: int = 0,
) -> _machine.Machine:
  """`scalars` has the operands that are known: once for all devices, or once for each."""
  memory = np.full(skeleton.cells, _machine.UNKNOWN, np.int64)
  given = [(cells, scalars[i]) for i, cells in skeleton.operands.items() if i in scalars]
  for cells, contents in (*skeleton.initial, *given):
    if size := np.size(contents):
      memory[cells].reshape(-1, size)[:] = np.ravel(contents)
  first = dict(zip(skeleton.shared, itertools.accumulate(skeleton.shared.values(), initial=0)))
  crowding = skeleton.crowding.get
  costs = [
    (
      each / _TICK,
      latency / _TICK,
      [(first[u], fixed / _TICK, per * crowding(u, 1) / _TICK) for u, fixed, per in holds],
    )
    for each, latency, holds in map(cost, skeleton.tasks)
  ]
  units, sites = sum(skeleton.shared.values()), len(skeleton.sites)
  return _machine.Machine(skeleton.code, skeleton.registers, memory, costs, units, sites, events)


def seconds(machine: _machine.Machine, jumps: int = MAX_JUMPS) -> float:
  """How far the clock has come once the skeleton ends, or has made so many jumps."""
  machine.advance(jumps)
  return machine.time() * _TICK


def run(skeleton: Skeleton, cost: Callable[[Task], Cost], scalars: Mapping[int, np.ndarray]) -> Run:
  machine = load(skeleton, cost, scalars, MAX_EVENTS)
  if not any(machine.advance(_JUMPS_AT_A_TIME) for _ in range(MAX_JUMPS // _JUMPS_AT_A_TIME)):
    raise TooLong(f"has not ended after {MAX_JUMPS:,} steps and iterations")

  def tally(count: int, quantity: float, time: float) -> Tally:
    return Tally(*(x * skeleton.scale / skeleton.devices for x in (count, quantity, time * _TICK)))

  sites = list(zip(skeleton.sites, machine.sites()))
  timeline = []
  for agent, number, start, end, quantity in machine.events():
    what = skeleton.tasks[number] if number >= 0 else skeleton.sites[~number]
    assert not isinstance(what, Guess)
    timeline.append(Occurrence(agent, what, start * _TICK, end * _TICK, quantity))
  return Run(
    machine.time() * _TICK,
    {task: tally(*found) for task, found in zip(skeleton.tasks, machine.tasks()) if found[0]},
    {site: tally(*found) for site, found in sites if found[0] and isinstance(site, Wait)},
    [site for site, (count, _, _) in sites if count and isinstance(site, Guess)],
    [site for site, (_, hung, _) in sites if hung and isinstance(site, Wait)],
    timeline,
    machine.agents(),
  )
