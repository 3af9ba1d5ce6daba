"""What a benchmark found, as data and as a table."""

import dataclasses
from collections.abc import Sequence

SMALTI, ONE_THREAD, XLA = "Smalti", "1 thread", "XLA"


@dataclasses.dataclass(frozen=True)
class Timing:
  seconds: float | None = None
  error: float | None = None  # Against plain XLA, relative to the largest magnitude.
  note: str = ""  # Why there is no time to compare, if there is none.


@dataclasses.dataclass(frozen=True)
class Result:
  workload: str
  flops: float  # Useful operations; zero where memory is the limit.
  peak_flops_per_second: float
  timings: dict[str, Timing]

  def ratio(self, peer: str, base: str = SMALTI) -> float | None:
    """How many times as long `peer` takes as `base`, if both ran and were right."""
    slow, fast = (self.timings.get(name, Timing()) for name in (peer, base))
    valid = slow.seconds and fast.seconds and not (slow.note or fast.note)
    return slow.seconds / fast.seconds if valid and slow.seconds and fast.seconds else None


def peers(results: Sequence[Result]) -> list[str]:
  """Every peer that some result has, the interpreters last."""
  names = dict.fromkeys(name for result in results for name in result.timings if name != SMALTI)
  return sorted(names, key=lambda name: "nterpret" in name)


def times(ratio: float) -> str:
  return f"{ratio:.2f}×" if ratio < 10 else f"{ratio:,.0f}×"


def _row(result: Result, columns: Sequence[str]) -> list[str]:
  ours = result.timings[SMALTI]
  if ours.note or ours.seconds is None:
    return [result.workload, ours.note, *[""] * (2 + len(columns))]
  rate = result.flops / ours.seconds
  speed = [f"{rate / 1e9:.0f}", f"{rate / result.peak_flops_per_second:.0%}"] if rate else ["", ""]
  ratios = [
    times(ratio) if (ratio := result.ratio(peer)) else result.timings.get(peer, Timing()).note
    for peer in columns
  ]
  return [result.workload, f"{ours.seconds * 1e3:.1f}", *speed, *ratios]


def table(results: Sequence[Result]) -> str:
  """In Markdown. A peer's column says how many times as long it takes as Smalti."""
  columns = peers(results)
  return markdown(
    ["Workload", "ms", "GFLOP/s", "Of peak", *columns], [_row(r, columns) for r in results]
  )


def markdown(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
  """A table whose first column is text and whose others are figures."""
  widths = [max(3, *map(len, column)) for column in zip(heading, *rows)]
  rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

  def line(cells: Sequence[str]) -> str:
    figures = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:]))
    return "| " + " | ".join([cells[0].ljust(widths[0]), *figures]) + " |"

  return "\n".join(map(line, [heading, rule, *rows]))
