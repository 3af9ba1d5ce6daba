"""Source locations, and the errors that carry them."""

import dataclasses


@dataclasses.dataclass(frozen=True, slots=True)
class Location:
  """A line of the user's code."""

  file: str = "<unknown>"
  line: int = 0
  column: int = 0
  # The lines that led to it, innermost first. Only an explanation asks for them.
  callers: tuple["Location", ...] = dataclasses.field(default=(), compare=False, repr=False)

  def __str__(self) -> str:
    return f"{self.file}:{self.line}"


UNKNOWN = Location()


class UnsupportedError(NotImplementedError):
  """A kernel uses something that Smalti cannot compile."""

  __module__ = "smalti"


class CompilerBug(AssertionError):
  """The compiler broke one of its own invariants; never the kernel's fault."""
