"""Where tainted values come from. A shadow holds an origin's number, or zero for a clean value."""

import dataclasses
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import errors

_MOST = 255  # A shadow is a byte.


@dataclasses.dataclass(frozen=True)
class Origin:
  what: str
  hint: str

  def read_at(self, loc: errors.Location) -> "Origin":
    return Origin(f"{self.what}, read at {loc}", self.hint)


_ANY = Origin(
  "a value that is uninitialized or was read out of bounds",
  "The kernel has too many reads to say which. Check them with a smaller, less unrolled one.",
)


def _name(ref: ir.Value) -> str:
  return f"`{memory.buffer(ref).name}`"


def new_memory(root: ir.Value) -> Origin:
  return Origin(
    f"uninitialized value of {_name(root)}",
    "Write it before it is read, at the first grid step if it accumulates, or discard the value "
    "with `jnp.where`.",
  )


def new_to_a_core(root: ir.Value) -> Origin:
  origin = new_memory(root)
  split = (
    "This chip's cores each run a part of the first parallel axis, with scratch of their own. If "
    "the value comes from an earlier step of that axis, mark the axis 'arbitrary'."
  )
  return dataclasses.replace(origin, hint=f"{origin.hint} {split}")


def unfetched(block: ir.Value) -> Origin:
  return Origin(
    f"uninitialized value of a block of {_name(block)}",
    "The chip does not fetch an output's block, even if an input is aliased to it. Write the whole "
    "block, and read the old values from the input's ref.",
  )


def padding(block: ir.Value) -> Origin:
  return Origin(
    f"uninitialized padding of a block of {_name(block)} that overhangs its array",
    "Discard the padding with `jnp.where`, since a product with zero keeps a NaN, or choose a "
    "block shape that divides the array's.",
  )


def carried(root: ir.Value, axes: Sequence[int], writes: Sequence[errors.Location]) -> Origin:
  named = f"{'axes' if axes[1:] else 'axis'} {', '.join(map(str, axes))}"
  return Origin(
    f"race: {_name(root)}, written at {' or '.join(map(str, writes))}, carries a value between "
    f"steps of grid {named}, marked parallel",
    "A chip may run those steps on different cores, each with its own scratch. Mark the axis "
    "'arbitrary', or write the scratch anew in each of its steps.",
  )


def out_of_bounds(root: ir.Value, loc: errors.Location) -> Origin:
  return Origin(
    f"out of bounds read of {_name(root)} at {loc}",
    "Keep the index in range, or discard what is read beyond it with `jnp.where`.",
  )


class Table:
  def __init__(self) -> None:
    self._numbers: dict[Origin, int] = {}

  @property
  def is_filling_up(self) -> bool:
    """Whether what is left should be kept for origins that no other can stand for."""
    return len(self._numbers) > _MOST * 2 // 3

  def number(self, origin: Origin) -> int:
    if origin not in self._numbers and len(self._numbers) >= _MOST - 1:
      origin = _ANY
    return self._numbers.setdefault(origin, len(self._numbers) + 1)

  def to_bytes(self) -> bytes:
    """As `runtime/sanitizer/provenance_log.h` reads it."""
    return "".join(f"{o.what}\0{o.hint}\0" for o in self._numbers).encode(errors="replace") + b"\0"
