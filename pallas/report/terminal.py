"""Text for a terminal: colours, wrapped paragraphs and tables, for any report."""

import dataclasses
import re
import textwrap
from collections.abc import Iterator, Sequence

_WIDTH = 100
_STYLES = {"bold": "1", "dim": "2", "error": "1;31", "warning": "1;33", "ok": "1;32", "note": "36"}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclasses.dataclass(frozen=True)
class Writer:
  colour: bool

  def paint(self, text: str, style: str | None = None) -> str:
    """Source text and names pass through here, so that they cannot drive the terminal."""
    text = _CONTROLS.sub("?", text)
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if self.colour and style else text

  def labelled(self, label: str, style: str, text: str) -> str:
    lines = textwrap.wrap(
      self.paint(text), _WIDTH - 8, break_long_words=False, break_on_hyphens=False
    )
    return f"  {self.paint(label + ':', style)} " + f"\n{' ' * (len(label) + 4)}".join(lines)

  def table(self, rows: Sequence[Sequence[str]], indent: int, right: int) -> Iterator[str]:
    """Column `right` holds numbers."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
      cells = (
        cell.rjust(n) if i == right else cell.ljust(n)
        for i, (cell, n) in enumerate(zip(row, widths))
      )
      yield self.paint(" " * indent + "  ".join(cells).rstrip())
