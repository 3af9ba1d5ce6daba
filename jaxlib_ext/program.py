"""A compiled kernel as code generation hands it over, and as the disk cache stores it."""

import dataclasses
import json
from typing import Any

# The scratch of one worker. Real chips have at most 128 MiB on chip.
MAX_ARENA_BYTES = 2 << 30


class ScratchLimitError(ValueError):
  """A kernel needs more scratch memory than the runtime gives."""


def check_scratch(name: str, arena_bytes: int) -> None:
  if arena_bytes > MAX_ARENA_BYTES:
    raise ScratchLimitError(
      f"Kernel {name} needs {arena_bytes / 2**30:,.2f} GiB ({arena_bytes:,} bytes) of scratch "
      f"memory for each thread, over the limit of {MAX_ARENA_BYTES >> 30} GiB. "
      "Use smaller blocks or scratch shapes."
    )


@dataclasses.dataclass(frozen=True)
class Program:
  """Object code that defines `smalti_main` (see runtime/abi.h), and what it needs to run.

  Attributes:
    object_code: a position-independent object file for the host.
    arena_bytes: the size of each worker's arena.
    zeroed: the first and end byte of each part of the arena that is zero at entry.
    max_workers: on how many threads at most `smalti_main` is called.
    name: what the runtime's own errors call the kernel.
    collective: whether it reaches other devices, which then all run it together.
    awaited: the buffers that it touches only by queued copies, or after awaiting those.
    disabled_features: those of the processor that the code does not use.
  """

  object_code: bytes = dataclasses.field(repr=False)
  arena_bytes: int = 0
  zeroed: tuple[tuple[int, int], ...] = ()
  max_workers: int = 1
  name: str = "kernel"
  collective: bool = False
  awaited: tuple[int, ...] = ()
  disabled_features: tuple[str, ...] = ()

  def __post_init__(self) -> None:
    check_scratch(self.name, self.arena_bytes)
    if not all(0 <= first <= end <= self.arena_bytes for first, end in self.zeroed):
      raise ValueError(f"what is zeroed must lie within the arena: {self}")
    if self.max_workers < 1 or (self.max_workers > 1 and (self.collective or self.awaited)):
      raise ValueError(f"max_workers must be positive, and 1 if collective or awaiting: {self}")

  def to_bytes(self) -> bytes:
    fields = dataclasses.asdict(self)
    del fields["object_code"]
    return json.dumps(fields).encode() + b"\n" + self.object_code

  @classmethod
  def from_bytes(cls, data: bytes) -> "Program":
    text, _, object_code = data.partition(b"\n")
    return cls(object_code, **{name: _frozen(x) for name, x in json.loads(text).items()})


def _frozen(x: Any) -> Any:
  return tuple(map(_frozen, x)) if isinstance(x, list) else x
