"""The report of `check` as HTML."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from smalti.pallas.report import check_text, markup, pictures
from smalti.pallas.report.budget import Budget
from smalti.pallas.report.diagnostics import Diagnostic, Place
from smalti.pallas.report.explanation import MOST_STEPS, Explanation, Line, Value
from smalti.pallas.report.markup import escape, prose, tag
from smalti.pallas.report.words import counted, size_text

if TYPE_CHECKING:
  from smalti.pallas.report.check_report import Kernel, Report

_MOST_LAYOUTS = 9
_MOST_LINES_BETWEEN = 3  # Of source that holds no value, shown so that the rest reads as code.


def document(report: Report) -> str:
  return markup.document(check_text.summary(report), fragment(report))


def fragment(report: Report) -> str:
  steps = range(MOST_STEPS)
  lit = ",".join(f".smalti .grid:has(.s{i}.step:is(:hover,:focus)) rect.s{i}" for i in steps)
  badge = tag("span", *(("Passes", "badge ok") if report.ok else ("Fails", "badge error")))
  parts = [
    tag("h1", [badge, escape(check_text.summary(report))]),
    *(_diagnostic(d) for d in report.diagnostics if d.kernel is None),
    *(_kernel(kernel, is_open=len(report.kernels) <= 4) for kernel in report.kernels),
  ]
  return markup.fragment(parts, f"{lit} {{ fill: var(--lit) }}")


def _kernel(kernel: Kernel, is_open: bool) -> str:
  explained = kernel.explain()
  facts = [str(kernel.place), kernel.chip, *([f"libtpu {kernel.libtpu}"] if kernel.libtpu else [])]
  heading = tag("h2", escape(kernel.name)) + tag("span", prose(" · ".join(facts)), "faint")
  parts = [tag("summary", heading), *map(_diagnostic, kernel.diagnostics)]
  if budgets := [budget for budget in kernel.budgets if budget.buffers]:
    parts += ["<h3>Memory</h3>", *map(_budget, budgets)]
  if explained.axes:
    parts += ["<h3>Grid</h3>", tag("div", _grid(explained), "grid")]
  if explained.gap:
    parts.append(tag("p", prose(f"Not explained: {explained.gap}"), "faint"))
  if explained.lines:
    drawn = _worth_drawing(explained)
    parts += ["<h3>Line by line</h3>", tag("div", tag("table", _listing(kernel, drawn)), "lines")]
    parts += ["<h3>Layouts</h3>", *_layouts(drawn)]
  state = " open" if is_open or kernel.diagnostics else ""
  return f'<details class="kernel"{state}>{"".join(parts)}</details>'


def _diagnostic(diagnostic: Diagnostic) -> str:
  badge = tag("span", diagnostic.severity, f"badge {diagnostic.severity}")
  parts = [
    tag("p", [badge, tag("b", escape(diagnostic.code)), " ", prose(diagnostic.message)]),
    *map(_marked, (diagnostic.place, *diagnostic.related)),
    tag("p", ["<b>Rule</b> ", prose(diagnostic.rule)]),
    tag("p", ["<b>Hint</b> ", prose(diagnostic.hint)]),
  ]
  return tag("div", parts, f"diagnostic {diagnostic.severity}")


def _marked(place: Place) -> str:
  source, (start, stop) = place.source, place.marked
  code = escape(source[:start]), tag("mark", escape(source[start:stop])), escape(source[stop:])
  return tag("pre", [tag("span", escape(place), "faint"), *(("\n", *code) if source else ())])


def _budget(budget: Budget) -> str:
  whole, bar, rows = max(budget.bytes, budget.limit, 1), [], []
  for i, buffer in enumerate(budget.by_size):
    hue = f"hue{i % pictures.HUES}"
    data = f'<i style="width:{buffer.data_bytes / max(buffer.padded_bytes, 1):.2%}"></i>'
    size = f'style="width:{buffer.padded_bytes / whole:.3%}" title="{escape(buffer.name)}"'
    bar.append(f'<span class="{hue}" {size}>{data}</span>' * buffer.copies)
    cells = [
      tag("td", [tag("span", "", f"swatch {hue}"), tag("code", escape(buffer.name))]),
      tag("td", size_text(buffer.bytes), "number"),
      tag("td", tag("code", escape(buffer.type))),
      tag("td", escape(", ".join(filter(None, [buffer.role, buffer.accounting]))), "faint"),
    ]
    rows.append(tag("tr", cells))
  if budget.bytes > budget.limit:
    bar.append(f'<b style="left:{budget.limit / whole:.2%}"><em>limit</em></b>')
  used = tag("b", f"{budget.space.upper()} {size_text(budget.bytes)}")
  limit = escape(f" of {size_text(budget.limit)} ({budget.limit_source})")
  return tag("p", [used, limit]) + tag("div", bar, "bar") + tag("table", rows)


def _grid(explained: Explanation) -> Iterator[str]:
  rows = [
    tag("td", f"Axis {i}")
    + tag("td", "dynamic" if axis.size is None else counted(axis.size, "step"), "number")
    + tag("td", prose(axis.verdict), "ordered" if axis.reason else "parallel")
    for i, axis in enumerate(explained.axes)
  ]
  yield tag("table", (tag("tr", row) for row in rows))
  count = len(explained.steps)
  which = f"The first {count} steps" if count == MOST_STEPS else "The steps"
  yield tag("p", f"{which}, in order. Point at one to see what it touches.", "faint")
  chips = (
    f'<span class="step s{i}" tabindex="0"><b>{i}</b> {",".join(map(str, ids))}</span>'
    for i, ids in enumerate(explained.steps)
  )
  yield tag("div", chips, "steps")
  figures = []
  for block in explained.blocks:
    title = tag("code", escape(f"{block.name} {list(block.shape)}"))
    picture, caption = pictures.blocks(block, explained.steps)
    role = "Output" if block.is_output else "Input"
    figures.append(_figure(title, picture, f"{role}: {caption}"))
  yield tag("div", figures, "figures")


def _figure(title: str, picture: str, caption: str) -> str:
  return tag("figure", [tag("div", title), picture, tag("figcaption", escape(caption), "faint")])


def _key(value: Value) -> object:
  """Values with equal keys have the same picture."""
  return value.layout, value.wasted


def _worth_drawing(explained: Explanation) -> dict[object, tuple[str, Value]]:
  """A letter for each layout that gets a picture, and a value that has it."""
  values = sorted((v for line in explained.lines for v in line.values), key=lambda v: v.registers)
  largest = {_key(value): value for value in values}
  chosen = sorted(largest.items(), key=lambda item: -item[1].registers)[:_MOST_LAYOUTS]
  return {key: (chr(ord("A") + i), value) for i, (key, value) in enumerate(chosen)}


def _listing(kernel: Kernel, drawn: dict[object, tuple[str, Value]]) -> Iterator[str]:
  headings = "", "Source", "Values and their layouts", "Registers", "Lanes wasted"
  yield tag("tr", (tag("th", heading) for heading in headings))
  at_fault = {(d.file, d.line): d.severity for d in kernel.diagnostics}
  for file, group in itertools.groupby(kernel.explain().lines, lambda line: line.place.file):
    yield f'<tr><td></td><td colspan="4" class="faint file">{escape(file)}</td></tr>'
    lines = {n: [*calls] for n, calls in itertools.groupby(group, lambda line: line.place.line)}
    for before, number in itertools.pairwise([min(lines) - 1, *lines]):
      is_far = number - before - 1 > _MOST_LINES_BETWEEN
      for n in range(number if is_far else before + 1, number + 1):
        classes = f"{at_fault.get((file, n), '')} {'skip' * is_far}".strip()
        for line in lines.get(n) or [Line(Place(file, n), (), ())]:
          yield tag("tr", _row(line, drawn), classes)


def _row(line: Line, drawn: dict[object, tuple[str, Value]]) -> Iterator[str]:
  yield tag("td", str(line.place.line), "number faint")
  called = tag("div", escape(f"    called {line.called_from}"), "faint") if line.callers else ""
  yield tag("td", escape(line.place.source) + called, "source")
  values = [
    tag("span", drawn[_key(v)][0] if _key(v) in drawn else "", "letter")
    + f"{escape(v.type)} {tag('span', escape(v.layout), 'faint')}"
    for v in line.values
  ]
  moves = [
    tag("div", escape(f"relayout of {m.type} ({m.kind}): {m.old} → {m.new}"), "relayout")
    for m in line.relayouts
  ]
  yield tag("td", [*(tag("div", value) for value in values), *moves], "values")
  yield tag("td", (tag("div", str(v.registers)) for v in line.values), "number")
  wasted = (tag("div", f"{v.wasted:.0%}", "waste" if v.wasted else "faint") for v in line.values)
  yield tag("td", wasted, "number")


def _layouts(drawn: dict[object, tuple[str, Value]]) -> Iterator[str]:
  figures = []
  for letter, value in drawn.values():
    picture, caption = pictures.layout(value)
    title = tag("span", letter, "letter") + tag("code", escape(value.layout))
    count = counted(value.registers, "register")
    figures.append(_figure(title, picture, f"{value.type} takes {count}. {caption}"))
  if any("<title>sublane" in figure for figure in figures):
    legend = (tag("span", "", f"swatch {kind}") + kind for kind in ("data", "copy", "padding"))
    yield tag("p", " ".join(legend), "faint legend")
  yield tag("div", figures, "figures")
