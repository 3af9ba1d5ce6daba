"""What `smalti.check` returns, and its JSON form."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from smalti.pallas.check.budget import Budget
from smalti.pallas.check.diagnostics import Diagnostic, Place
from smalti.pallas.check.explanation import Explanation
from smalti.pallas.report import page, text


@dataclasses.dataclass(frozen=True, repr=False)
class Kernel:
  name: str
  place: Place
  budgets: list[Budget]
  diagnostics: list[Diagnostic]
  libtpu: str | None  # 'accepted', 'refused', or 'not asked: ' and why. None for a GPU.
  explain: Callable[[], Explanation]  # Put off, so that a caller who wants `ok` does not wait.

  @property
  def memory_bytes(self) -> dict[str, int]:
    """The most that it holds at once in each memory, padding and multiple buffering included."""
    return {budget.space: budget.bytes for budget in self.budgets}

  def __repr__(self) -> str:
    return f"Kernel({self.name!r}, memory_bytes={self.memory_bytes})"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
  chip: str
  kernels: list[Kernel]
  diagnostics: list[Diagnostic]

  @property
  def ok(self) -> bool:
    """Whether nothing was found for which the chip would refuse a kernel. Warnings may remain."""
    return not any(diagnostic.severity == "error" for diagnostic in self.diagnostics)

  def __str__(self) -> str:
    return text.render(self)

  def __repr__(self) -> str:
    return f"<Report: {text.summary(self)}>"

  def to_json(self) -> str:
    """The diagnostics, and each kernel's memory, grid and lines."""
    report = {
      "chip": self.chip,
      "ok": self.ok,
      "diagnostics": list(map(_diagnostic, self.diagnostics)),
      "kernels": list(map(_kernel, self.kernels)),
    }
    return json.dumps(report, indent=2)

  def to_html(self) -> str:
    """One page, with pictures, that loads nothing and has no scripts."""
    return page.document(self)

  def _repr_html_(self) -> str:
    return page.fragment(self)


def _fields(thing: object, *names: str) -> dict[str, Any]:
  return {name: getattr(thing, name) for name in names}


def _texts(thing: object, *names: str) -> dict[str, str]:
  return {name: str(getattr(thing, name)) for name in names}


def _diagnostic(diagnostic: Diagnostic) -> dict[str, Any]:
  return {
    **_fields(diagnostic, "severity", "code", "message", "file", "line", "hint", "rule", "kernel"),
    **_fields(diagnostic.place, "column", "source"),
    "related": [_fields(place, "file", "line", "source") for place in diagnostic.related],
  }


def _kernel(kernel: Kernel) -> dict[str, Any]:
  buffer_fields = "name", "role", "dtype", "shape", "padded_shape", "copies", "bytes"
  explained = kernel.explain()
  return {
    **_fields(kernel, "name", "memory_bytes", "libtpu"),
    **_fields(kernel.place, "file", "line"),
    "memory": {
      budget.space: {
        **_fields(budget, "bytes", "limit", "limit_source"),
        "buffers": [_fields(buffer, *buffer_fields) for buffer in budget.buffers],
      }
      for budget in kernel.budgets
    },
    "grid": [
      {**dataclasses.asdict(axis), "parallel": axis.reason is None} for axis in explained.axes
    ],
    "steps": explained.steps,
    "blocks": list(map(dataclasses.asdict, explained.blocks)),
    "lines": [
      {
        **_fields(line.place, "file", "line", "source"),
        "values": [
          _texts(value, "type", "layout") | _fields(value, "registers", "wasted")
          for value in line.values
        ],
        "relayouts": [
          _texts(move, "type", "old", "new") | _fields(move, "kind", "cost")
          for move in line.relayouts
        ],
      }
      for line in explained.lines
    ],
    "unexplained": explained.gap or None,
  }
