"""What a skeleton is made of, and what comes of running one."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from smalti.mosaic.ir.errors import Location


class TooLong(Exception):
  """Says in what way a kernel is more than a profile follows."""


@dataclasses.dataclass(frozen=True)
class Charge:
  """What one line of a kernel asks of the chip. The chip's model gives the resource its price."""

  place: Location
  resource: str
  amount: float
  wasted: float = 0  # The fraction of it that goes on padding.
  note: str = ""  # What is padded, for the report.


@dataclasses.dataclass(frozen=True)
class Traffic:
  """The array in HBM that a copy reads or writes."""

  name: str
  elements: int
  element_bytes: float  # With their share of any padding.
  is_write: bool
  block: tuple[int, ...] = ()  # The most that one copy takes.
  extent: tuple[int, ...] = ()  # The array's size along each dimension of the block.
  repeated_axes: tuple[int, ...] = ()  # Of the grid: each step of these copies it all again.

  @property
  def array_bytes(self) -> int:
    return round(self.elements * self.element_bytes)

  @property
  def label(self) -> str:
    return f"{'write' if self.is_write else 'fetch'} of `{self.name}`"


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
  """Straight-line arithmetic, or one asynchronous operation.

  The skeleton runs it with a quantity, such as the bytes of a copy. Figures are for one of that.
  """

  name: str
  place: Location
  charges: Sequence[Charge]
  flops: float = 0  # Of matrix products.
  hbm_bytes: float = 0
  traffic: Traffic | None = None
  track: str = ""  # The unit that does it in the background, if one does.
  is_shown: bool = True  # On the timeline.

  @functools.cached_property
  def amounts(self) -> Mapping[str, float]:
    """By resource, and zero for those that it does not use."""
    found: dict[str, float] = collections.defaultdict(float)
    for charge in self.charges:
      found[charge.resource] += charge.amount
    return found


@dataclasses.dataclass(frozen=True, eq=False)
class Wait:
  what: str
  place: Location
  copies: tuple[Traffic, ...] = ()  # If those are what it waits for.
  is_single: bool = False  # Whether they have one buffer.
  is_idle: bool = False  # Whether its agent is only ahead of the others, so that it costs nothing.


@dataclasses.dataclass(frozen=True, eq=False)
class Guess:
  """What is assumed where control follows from something unknown."""

  assumption: str
  place: Location
  operands: tuple[int, ...]  # Those of the call that it follows from.


class Hold(NamedTuple):
  """Takes one of the skeleton's `shared` units, after the tasks that asked for it before."""

  unit: str
  fixed: float = 0
  each: float = 0  # For one of the task's quantity.


class Cost(NamedTuple):
  """In seconds. A task ends `latency` after its holds, and after `each` times its quantity."""

  each: float = 0
  latency: float = 0
  holds: Sequence[Hold] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
  """It depends on no fitted constant."""

  code: np.ndarray
  registers: np.ndarray
  cells: int
  initial: Sequence[tuple[slice, np.ndarray | int]]
  operands: Mapping[int, slice]  # The cells of each that steers the kernel, on all devices.
  tasks: Sequence[Task]
  sites: Sequence[Wait | Guess]
  shared: Mapping[str, int]  # How many there are of each unit that agents queue for.
  forks: Mapping[int, str]  # What the agents are called, by the first instruction that they run.
  devices: int
  workers: int  # The most agents that one device has at a time.
  # If only a sample of a device's cores is run:
  scale: float = 1  # What tallies are multiplied by.
  crowding: Mapping[str, float] = dataclasses.field(default_factory=dict)  # And holds, by unit.
  sampling: str = ""  # What the report says of it.


class Tally(NamedTuple):
  times: float
  quantity: float
  seconds: float  # From when it was asked for, added over all agents.


class Occurrence(NamedTuple):
  agent: int
  what: Task | Wait
  start: float
  end: float
  quantity: int


@dataclasses.dataclass(frozen=True)
class Run:
  """Tallies are for one device, and leave out what never happened."""

  seconds: float
  tasks: Mapping[Task, Tally]
  stalls: Mapping[Wait, Tally]
  guesses: Sequence[Guess]
  hangs: Sequence[Wait]  # Those that nothing would have ended.
  timeline: Sequence[Occurrence]  # The first few thousand.
  agents: Sequence[tuple[int, int, int]]  # For each: its parent or -1, its fork, and its index.
