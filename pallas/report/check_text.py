"""The report of `check` as text for a terminal."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from smalti.pallas.report import terminal
from smalti.pallas.report.budget import Budget
from smalti.pallas.report.diagnostics import Diagnostic, Place
from smalti.pallas.report.explanation import Explanation, Line
from smalti.pallas.report.words import counted, size_text

if TYPE_CHECKING:
  from smalti.pallas.report.check_report import Kernel, Report


def summary(report: Report) -> str:
  if not report.kernels and not report.diagnostics:
    return f"no Pallas kernel was called, so nothing was checked for {report.chip}"
  severities = [diagnostic.severity for diagnostic in report.diagnostics]
  found = [counted(severities.count(s), s) for s in ("error", "warning") if s in severities]
  return f"{counted(len(report.kernels), 'kernel')} on {report.chip}: {', '.join(found) or 'ok'}"


def render(report: Report, *, explain: bool = False, colour: bool = False) -> str:
  writer = _Writer(colour)
  parts = [writer.diagnostic(d) for d in report.diagnostics if d.kernel is None]
  for kernel in report.kernels:
    parts.append(writer.kernel(kernel, names_chip=kernel.chip != report.chip))
    if explain:
      parts.append(writer.explanation(kernel.explain()))
    parts += map(writer.diagnostic, kernel.diagnostics)
  last = writer.paint(summary(report), "ok" if report.ok else "error")
  return "\n\n".join(filter(None, [*map("\n".join, parts), last]))


def diagnostic(found: Diagnostic) -> str:
  return "\n".join(_Writer(False).diagnostic(found))


class _Writer(terminal.Writer):
  def diagnostic(self, diagnostic: Diagnostic) -> Iterator[str]:
    label = f"{diagnostic.severity}[{diagnostic.code}]"
    yield from self.marked(diagnostic.place, label, diagnostic.severity, diagnostic.message)
    for place in diagnostic.related:
      yield from self.marked(place, "note", "note", "It conflicts with this line.")
    yield self.labelled("rule", "note", diagnostic.rule)
    yield self.labelled("hint", "note", diagnostic.hint)

  def marked(self, place: Place, label: str, style: str, message: str) -> Iterator[str]:
    yield f"{self.paint(str(place), 'bold')}: {self.paint(label, style)}: {self.paint(message)}"
    if source := place.source.replace("\t", " "):
      start, stop = place.marked
      marker = " " * start + self.paint("^" * (stop - start), style)
      yield f"{self.paint(f'{place.line:6} |', 'dim')} {self.paint(source)}"
      yield f"{self.paint('       |', 'dim')} {marker}"

  def kernel(self, kernel: Kernel, *, names_chip: bool) -> Iterator[str]:
    name, chip = self.paint(f"kernel `{kernel.name}`", "bold"), f", on {kernel.chip}" * names_chip
    yield f"{name} at {self.paint(str(kernel.place))}{chip}"
    for budget in kernel.budgets:
      if budget.buffers:
        yield from self.budget(budget)
    if kernel.libtpu:
      yield self.paint(f"  libtpu {kernel.libtpu}", "dim")

  def budget(self, budget: Budget) -> Iterator[str]:
    style = "error" if budget.bytes > budget.limit else "bold"
    used = self.paint(f"{budget.space.upper()} {size_text(budget.bytes)}", style)
    yield f"  {used} of {size_text(budget.limit)} ({budget.limit_source})"
    rows = [(b.name, size_text(b.bytes), b.type, b.role, b.accounting) for b in budget.by_size]
    yield from self.table(rows, indent=4, right=1)

  def explanation(self, explained: Explanation) -> Iterator[str]:
    for i, axis in enumerate(explained.axes):
      steps = "dynamic" if axis.size is None else counted(axis.size, "step")
      yield f"  {self.paint(f'grid axis {i}', 'bold')} ({steps}): {self.paint(axis.verdict)}"
    if explained.gap:
      yield self.labelled("not explained", "warning", explained.gap)
    for file, lines in itertools.groupby(explained.lines, lambda line: line.place.file):
      yield f"\n  {self.paint(file, 'bold')}"
      for line in lines:
        yield from self.line(line)

  def line(self, line: Line) -> Iterator[str]:
    yield f"{self.paint(f'{line.place.line:6} |', 'dim')} {self.paint(line.place.source.strip())}"
    if line.callers:
      called = f"called {line.called_from}: {line.callers[-1].source.strip()}"
      yield " " * 9 + self.paint(called, "dim")
    rows = [
      (
        str(value.type),
        counted(value.registers, "register"),
        f"layout {value.layout}",
        f"{value.wasted:.0%} of lanes wasted" * bool(value.wasted),
      )
      for value in line.values
    ]
    yield from (self.paint(row, "note") for row in self.table(rows, indent=11, right=1))
    for move in line.relayouts:
      paid = f"relayout of {move.type} ({move.kind}): {move.old} -> {move.new}"
      yield " " * 11 + self.paint(paid, "warning")
