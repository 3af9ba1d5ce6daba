"""What the profiler needs of a chip."""

from __future__ import annotations

import abc
import dataclasses
import functools
import importlib.resources
import json
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from smalti.pallas.chips import Chip
from smalti.pallas.profile import kernels, xla
from smalti.pallas.profile.tasks import Cost, Run, Skeleton, Task
from smalti.pallas.report.profile_report import Accuracy, Loss, Peaks


def fitted(default: float, low: float, high: float, meaning: str) -> Any:
  """A field of a model's constants. The fit starts at `default`, and stays between the bounds."""
  return dataclasses.field(default=default, metadata={"bounds": (low, high), "meaning": meaning})


class Rate(NamedTuple):
  unit: str  # What the report calls the part of the chip that it keeps busy.
  seconds: float  # For one of the resource.


class Model(abc.ABC):
  """A chip, with a value for each of the constants that are fitted to its timings."""

  Constants: ClassVar[Any]  # A frozen dataclass, all of whose fields are `fitted`.
  FIT: ClassVar[str]  # The file in this package that the benchmark writes them to.

  def __init__(self, chip: Chip, constants: Mapping[str, float] | None = None) -> None:
    fit = read(self.FIT).get(chip.name, {})
    self.chip = chip
    self.constants = self.Constants(
      **(fit.get("constants", {}) if constants is None else constants)
    )
    self.accuracy = Accuracy(**fit["accuracy"]) if "accuracy" in fit else None

  @abc.abstractmethod
  def skeleton(self, kernel: kernels.Kernel) -> Skeleton:
    """It must not depend on the constants, so that a fit can keep it."""

  def for_launch(self, skeleton: Skeleton, scalars: Mapping[int, np.ndarray]) -> Skeleton:
    """What is run for a call with these scalars, which may be a sample of the chip's cores."""
    return skeleton

  @abc.abstractmethod
  def cost(self, task: Task) -> Cost:
    """How long a task takes, and which shared units it holds meanwhile."""

  @property
  @abc.abstractmethod
  def rates(self) -> Mapping[str, Rate]:
    """For each resource that a task may charge."""

  def busy(self, task: Task) -> Mapping[str, float]:
    """The seconds that each unit works, for one of the task's quantity."""
    found: dict[str, float] = {}
    for resource, amount in task.amounts.items():
      unit, seconds = self.rates[resource]
      found[unit] = found.get(unit, 0) + amount * seconds
    return found

  @abc.abstractmethod
  def width(self, unit: str, skeleton: Skeleton) -> float:
    """How many of `unit` a device has at work, over which its busy seconds are spread."""

  @property
  @abc.abstractmethod
  def launch_seconds(self) -> float:
    """What a call of a kernel takes beyond its skeleton."""

  @property
  @abc.abstractmethod
  def peaks(self) -> Peaks:
    """As the chip's maker gives them."""

  @property
  @abc.abstractmethod
  def roofline(self) -> xla.Roofline:
    """For what XLA does."""

  @abc.abstractmethod
  def losses(self, kernel: kernels.Kernel, skeleton: Skeleton, run: Run) -> Iterable[Loss]:
    """Where one call loses time, each with a rewrite that would win it back."""

  def caveat(self, kernel: kernels.Kernel) -> str:
    """Why the measured error says nothing of this kernel, if it does not."""
    return "no timing of a collective kernel has validated the model" * kernel.ir.collective


@functools.cache
def read(file: str) -> Mapping[str, Any]:
  return json.loads((importlib.resources.files(__package__) / file).read_text(encoding="utf-8"))
