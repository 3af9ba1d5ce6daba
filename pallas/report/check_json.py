"""The report of `check` as JSON."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from smalti.pallas.report.diagnostics import Diagnostic

if TYPE_CHECKING:
  from smalti.pallas.report.check_report import Kernel, Report


def render(report: Report) -> str:
  content = {
    "chip": report.chip,
    "ok": report.ok,
    "diagnostics": list(map(_diagnostic, report.diagnostics)),
    "kernels": list(map(_kernel, report.kernels)),
  }
  return json.dumps(content, indent=2)


def _fields(thing: object, *names: str) -> dict[str, Any]:
  return {name: getattr(thing, name) for name in names}


def _texts(thing: object, *names: str) -> dict[str, str]:
  return {name: str(getattr(thing, name)) for name in names}


def _diagnostic(diagnostic: Diagnostic) -> dict[str, Any]:
  return {
    **_fields(diagnostic, "severity", "code", "message", "file", "line", "hint", "rule", "kernel"),
    "chip": diagnostic.chip,
    **_fields(diagnostic.place, "column", "source"),
    "related": [_fields(place, "file", "line", "source") for place in diagnostic.related],
  }


def _kernel(kernel: Kernel) -> dict[str, Any]:
  buffer_fields = "name", "role", "dtype", "shape", "padded_shape", "copies", "bytes"
  explained = kernel.explain()
  return {
    **_fields(kernel, "name", "chip", "memory_bytes", "libtpu"),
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
        "callers": [_fields(at, "file", "line", "column", "source") for at in line.callers],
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
