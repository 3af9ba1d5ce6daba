"""A memory's itemised use against its limit."""

import dataclasses

from smalti.pallas.report.diagnostics import Place
from smalti.pallas.report.words import size_text


@dataclasses.dataclass(frozen=True)
class Buffer:
  name: str
  role: str  # Such as 'input block' or 'scratch'.
  dtype: str
  shape: tuple[int, ...]
  padded_shape: tuple[int, ...]
  data_bytes: int  # Of one copy, less padding.
  padded_bytes: int
  copies: int
  place: Place
  doubt: str = ""  # Why the chip's compiler may do without it.

  @property
  def bytes(self) -> int:
    return self.padded_bytes * self.copies

  @property
  def type(self) -> str:
    return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

  @property
  def accounting(self) -> str:
    """How it comes to its size."""
    parts = [f"{self.copies} buffers of {size_text(self.padded_bytes)}"] * (self.copies > 1)
    if self.padded_shape != self.shape:
      parts.append(f"padded to [{', '.join(map(str, self.padded_shape))}]")
    elif self.padded_bytes != self.data_bytes:
      parts.append(f"padded from {size_text(self.data_bytes)}")
    return ", ".join(parts)


@dataclasses.dataclass(frozen=True)
class Budget:
  """The buffers that are live when the memory is fullest."""

  space: str
  limit: int
  limit_source: str
  buffers: tuple[Buffer, ...]

  @property
  def bytes(self) -> int:
    return sum(buffer.bytes for buffer in self.buffers)

  @property
  def by_size(self) -> list[Buffer]:
    return sorted(self.buffers, key=lambda buffer: -buffer.bytes)

  @property
  def overflow(self) -> str:
    """The message for a budget that is over its limit."""
    items = [f"`{buffer.name}` {size_text(buffer.bytes)}" for buffer in self.by_size]
    if len(items) > 4:
      items[3:] = [f"and {len(items) - 3} more"]
    return (
      f"The kernel needs {size_text(self.bytes)} of {self.space.upper()}, over the limit of "
      f"{size_text(self.limit)} ({self.limit_source}): {', '.join(items)}."
    )
