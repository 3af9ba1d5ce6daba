"""What `smalti.profile` finds. Times are in seconds, and figures are for one device."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from smalti.pallas.report.diagnostics import Place


@dataclasses.dataclass(frozen=True)
class Peaks:
  """A device's rates, as its maker gives them."""

  flops: float  # In bfloat16.
  hbm_bytes: float


@dataclasses.dataclass(frozen=True)
class Accuracy:
  """Of the model, against timings from the chip."""

  timings: int
  median_error: float
  within_half: float  # The fraction of predictions that are within a factor of 1.5.


@dataclasses.dataclass(frozen=True)
class Line:
  """The lines of a kernel share out its time."""

  place: Place
  seconds: float
  unit: str  # That which it keeps busiest, or "wait" if it mostly waits.

  @property
  def file(self) -> str:
    return self.place.file

  @property
  def line(self) -> int:
    return self.place.line


@dataclasses.dataclass(frozen=True)
class Loss:
  """Time that a rewrite could win back. Losses may overlap, so they do not add up."""

  kind: str  # "wait", "refetch", "padding", "steps", ...
  seconds: float
  place: Place
  message: str
  rewrite: str


@dataclasses.dataclass(frozen=True)
class Traffic:
  """What a kernel reads from one array in HBM, or writes to it."""

  name: str
  is_write: bool
  bytes: int
  times: float  # How many times over one call moves the whole array.


@dataclasses.dataclass(frozen=True)
class Event:
  """A stretch of one call, from its start. Copies in flight together overlap on their track."""

  track: str
  kind: str  # "compute", "wait", or "copy" for all that runs in the background.
  name: str
  start: float
  seconds: float
  place: Place


@dataclasses.dataclass(frozen=True)
class Kernel:
  """Seconds, FLOPs and bytes are those of all its calls together."""

  name: str
  place: Place
  calls: int
  seconds: float
  flops: int  # Of its matrix products, without padding.
  hbm_bytes: int
  shares: Mapping[str, float]  # The fraction of its time that each unit is busy, greatest first.
  lines: Sequence[Line]  # The longest first.
  losses: Sequence[Loss]  # The largest first.
  timeline: Sequence[Event] = dataclasses.field(repr=False)  # The beginning of its first call.
  caveat: str = ""  # Why the measured error says nothing of it, if it does not.
  traffic: Sequence[Traffic] = ()  # The largest first.

  @property
  def bound(self) -> str:
    """The unit that limits it."""
    return next(iter(self.shares))


@dataclasses.dataclass(frozen=True)
class Operation:
  """What XLA does for one line outside the kernels, on a roofline."""

  name: str
  place: Place
  seconds: float
  flops: int
  hbm_bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
  chip: str
  kernels: Sequence[Kernel]  # In the order of their first calls.
  outside: Sequence[Operation]  # The longest first.
  assumptions: Sequence[str]
  peaks: Peaks
  accuracy: Accuracy | None  # None if no error was measured for the chip.

  @property
  def seconds(self) -> float:
    return sum(kernel.seconds for kernel in self.kernels) + sum(op.seconds for op in self.outside)

  def __repr__(self) -> str:
    from smalti.pallas.report import profile_text

    return profile_text.render(self)

  def to_json(self) -> str:
    from smalti.pallas.report import profile_json

    return profile_json.render(self)

  def to_html(self) -> str:
    """One page, with charts, that loads nothing and has no scripts."""
    from smalti.pallas.report import profile_page

    return profile_page.document(self)

  def to_trace(self) -> str:
    """The timelines in Chrome's trace format, for Perfetto."""
    from smalti.pallas.report import profile_trace

    return profile_trace.render(self)

  def _repr_html_(self) -> str:
    from smalti.pallas.report import profile_page

    return profile_page.fragment(self)
