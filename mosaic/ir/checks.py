"""What the sanitizer is to look for in one kernel. It is the kernel's attribute `checks`."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Checks:
  # What only `sanitize=True` asks for: tainted values, unwritten outputs, leftover semaphores,
  # missed phases, `multiple_of`, and what is in flight when its memory is read, freed or refilled.
  thorough: bool = False
  races: Literal["raise", "warn"] | None = None
  parallel_steps: bool = False  # Races between grid steps that a chip may run at once.
  every_axis_parallel: bool = False  # As on a GPU, where a block is no copy either.
  revisits: bool = False
  # What a read out of bounds does, as JAX's interpreters have it.
  out_of_bounds_reads: Literal["raise", "fill"] | None = None
