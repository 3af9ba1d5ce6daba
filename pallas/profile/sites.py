"""A place in a program: how often it is reached, and with what scalars its kernel is launched."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from smalti.pallas.profile import kernels, xla
from smalti.pallas.profile.loops import MAX_TRIPS, Loop, Scan
from smalti.pallas.profile.values import Value

MAX_SAMPLES = 32  # Of the calls that give one kernel different scalars.


@dataclasses.dataclass(frozen=True)
class Launch:
  kernel: kernels.Kernel
  count: float
  scalars: Mapping[int, np.ndarray]  # By operand.
  unknown: Mapping[int, str]  # What the kernel's other steering operands follow from.


class Stacked(NamedTuple):
  """A value, with a leading axis for each of the loops that it depends on and has left."""

  value: Value
  axes: tuple[Loop, ...] = ()


@dataclasses.dataclass
class Site:
  kernel: kernels.Kernel | None = None
  scalars: dict[int, Stacked] = dataclasses.field(default_factory=dict)
  operations: list[xla.Operation] = dataclasses.field(default_factory=list)
  loops: tuple[Loop, ...] = ()  # Those around it, the outermost first.
  factors: list[Stacked] = dataclasses.field(default_factory=list)  # Conditions and trip counts.

  @property
  def held(self) -> list[Stacked]:
    return [*self.factors, *self.scalars.values()]

  def leave(self, scan: Scan) -> None:
    def stacked(x: Stacked) -> Stacked:
      varies = scan.loop in x.value.parameters
      return Stacked(scan.stacked(x.value), (scan.loop, *x.axes)) if varies else x

    self.loops = (scan.loop, *self.loops)
    self.factors = list(map(stacked, self.factors))
    self.scalars = {index: stacked(x) for index, x in self.scalars.items()}

  def _varying(self) -> list[Loop]:
    used = {loop for x, axes in self.held if not x.unknown for loop in axes}
    return [loop for loop in self.loops if loop in used]

  def counts(self, known: Mapping[Value, np.ndarray]) -> np.ndarray:
    """How often it is reached, in each iteration of the loops that it depends on."""
    varying = self._varying()
    others = math.prod(loop.length for loop in self.loops if loop not in varying)
    counts = np.full([loop.length for loop in varying], float(others))
    for x, axes in self.factors:
      if not x.unknown:
        if (known[x] >= MAX_TRIPS).any():
          raise ValueError(f"A `while_loop` has not ended after {MAX_TRIPS:,} iterations.")
        counts = counts * known[x].reshape([loop.length if loop in axes else 1 for loop in varying])
    return counts

  def launches(
    self, counts: np.ndarray, known: Mapping[Value, np.ndarray]
  ) -> tuple[list[Launch], list[str]]:
    """One for each distinct set of scalars, or for an even sample, with what that assumes."""
    iterations = np.argwhere(counts)
    if self.kernel is None or not len(iterations):
      return [], []
    unknown = {index: x.unknown for index, (x, _) in self.scalars.items() if x.unknown}
    given = {index: x for index, x in self.scalars.items() if index not in unknown}
    launches = []
    for run in np.array_split(iterations, min(len(iterations), MAX_SAMPLES)):
      at = dict(zip(self._varying(), run[len(run) // 2]))
      scalars = {
        i: np.asarray(known[x][tuple(map(at.get, axes))]) for i, (x, axes) in given.items()
      }
      launches.append(Launch(self.kernel, float(counts[tuple(run.T)].sum()), scalars, unknown))
    is_sampled = len(iterations) > MAX_SAMPLES and any(x.axes for x in given.values())
    return merged(launches), [sampling(self.kernel, len(iterations))] * is_sampled


def merged(launches: Sequence[Launch]) -> list[Launch]:
  """With one for all those that have the same kernel and scalars."""
  found: dict[Hashable, Launch] = {}
  for launch in launches:
    key = launch.kernel, *((i, x.tobytes()) for i, x in launch.scalars.items())
    first = found.get(key)
    found[key] = dataclasses.replace(first, count=first.count + launch.count) if first else launch
  return list(found.values())


def sampling(kernel: kernels.Kernel, calls: int) -> str:
  return f"{kernel.place}: a sample of the {calls:,} calls of `{kernel.name}` stands for them all."
