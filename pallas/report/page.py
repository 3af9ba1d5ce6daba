"""A report as HTML. Every name and piece of source text goes through `escape`."""

from __future__ import annotations

import html
import importlib.resources
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from smalti.pallas.check import footprints
from smalti.pallas.check.budget import Budget
from smalti.pallas.check.diagnostics import Diagnostic, Place, size_text
from smalti.pallas.check.explanation import Explanation, Line, Value
from smalti.pallas.report import pictures, text

if TYPE_CHECKING:
  from smalti.pallas.check.report import Kernel, Report

_MOST_LAYOUTS = 9
_MOST_LINES_BETWEEN = 3  # Of source that holds no value, shown so that the rest reads as code.


def escape(thing: object) -> str:
  return html.escape(str(thing))


def _prose(sentence: str) -> str:
  return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(sentence))


def _tag(name: str, content: str | Iterable[str], classes: str = "") -> str:
  """`content` is markup already."""
  return f"<{name}{classes and f' class="{classes}"'}>{''.join(content)}</{name}>"


def document(report: Report) -> str:
  return (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    f"<title>Smalti: {escape(text.summary(report))}</title>"
    "<style>:root { color-scheme: light dark } body { margin: 0 }</style></head>"
    f"<body>{fragment(report)}</body></html>\n"
  )


def fragment(report: Report) -> str:
  """Its styles reach nothing outside it, so that a notebook can hold it."""
  style = importlib.resources.files(__package__).joinpath("page.css").read_text()
  steps = range(footprints.MOST_STEPS)
  lit = ",".join(f".smalti .grid:has(.s{i}.step:is(:hover,:focus)) rect.s{i}" for i in steps)
  badge = _tag("span", *(("Passes", "badge ok") if report.ok else ("Fails", "badge error")))
  parts = [
    _tag("h1", [badge, escape(text.summary(report))]),
    *(_diagnostic(d) for d in report.diagnostics if d.kernel is None),
    *(_kernel(kernel, is_open=len(report.kernels) <= 4) for kernel in report.kernels),
  ]
  page = _tag("div", _tag("div", parts, "page"), "smalti")
  return _tag("style", f"{style}{lit} {{ fill: var(--lit) }}") + page


def _kernel(kernel: Kernel, is_open: bool) -> str:
  explained = kernel.explain()
  facts = [str(kernel.place), *([f"libtpu {kernel.libtpu}"] if kernel.libtpu else [])]
  heading = _tag("h2", escape(kernel.name)) + _tag("span", _prose(" · ".join(facts)), "faint")
  parts = [_tag("summary", heading), *map(_diagnostic, kernel.diagnostics)]
  if budgets := [budget for budget in kernel.budgets if budget.buffers]:
    parts += ["<h3>Memory</h3>", *map(_budget, budgets)]
  if explained.axes:
    parts += ["<h3>Grid</h3>", _tag("div", _grid(explained), "grid")]
  if explained.gap:
    parts.append(_tag("p", _prose(f"Not explained: {explained.gap}"), "faint"))
  if explained.lines:
    drawn = _worth_drawing(explained)
    parts += ["<h3>Line by line</h3>", _tag("div", _tag("table", _listing(kernel, drawn)), "lines")]
    parts += ["<h3>Layouts</h3>", *_layouts(drawn)]
  state = " open" if is_open or kernel.diagnostics else ""
  return f'<details class="kernel"{state}>{"".join(parts)}</details>'


def _diagnostic(diagnostic: Diagnostic) -> str:
  badge = _tag("span", diagnostic.severity, f"badge {diagnostic.severity}")
  parts = [
    _tag("p", [badge, _tag("b", escape(diagnostic.code)), " ", _prose(diagnostic.message)]),
    *map(_marked, (diagnostic.place, *diagnostic.related)),
    _tag("p", ["<b>Rule</b> ", _prose(diagnostic.rule)]),
    _tag("p", ["<b>Hint</b> ", _prose(diagnostic.hint)]),
  ]
  return _tag("div", parts, f"diagnostic {diagnostic.severity}")


def _marked(place: Place) -> str:
  source, (start, stop) = place.source, place.marked
  code = escape(source[:start]), _tag("mark", escape(source[start:stop])), escape(source[stop:])
  return _tag("pre", [_tag("span", escape(place), "faint"), *(("\n", *code) if source else ())])


def _budget(budget: Budget) -> str:
  whole, bar, rows = max(budget.bytes, budget.limit, 1), [], []
  for i, buffer in enumerate(budget.by_size):
    hue = f"hue{i % pictures.HUES}"
    data = f'<i style="width:{buffer.data_bytes / max(buffer.padded_bytes, 1):.2%}"></i>'
    size = f'style="width:{buffer.padded_bytes / whole:.3%}" title="{escape(buffer.name)}"'
    bar.append(f'<span class="{hue}" {size}>{data}</span>' * buffer.copies)
    cells = [
      _tag("td", [_tag("span", "", f"swatch {hue}"), _tag("code", escape(buffer.name))]),
      _tag("td", size_text(buffer.bytes), "number"),
      _tag("td", _tag("code", escape(buffer.type))),
      _tag("td", escape(", ".join(filter(None, [buffer.role, buffer.accounting]))), "faint"),
    ]
    rows.append(_tag("tr", cells))
  if budget.bytes > budget.limit:
    bar.append(f'<b style="left:{budget.limit / whole:.2%}"><em>limit</em></b>')
  used = _tag("b", f"{budget.space.upper()} {size_text(budget.bytes)}")
  limit = escape(f" of {size_text(budget.limit)} ({budget.limit_source})")
  return _tag("p", [used, limit]) + _tag("div", bar, "bar") + _tag("table", rows)


def _grid(explained: Explanation) -> Iterator[str]:
  rows = [
    _tag("td", f"Axis {i}")
    + _tag("td", "dynamic" if axis.size is None else text.counted(axis.size, "step"), "number")
    + _tag("td", _prose(axis.verdict), "ordered" if axis.reason else "parallel")
    for i, axis in enumerate(explained.axes)
  ]
  yield _tag("table", (_tag("tr", row) for row in rows))
  count = len(explained.steps)
  which = f"The first {count} steps" if count == footprints.MOST_STEPS else "The steps"
  yield _tag("p", f"{which}, in order. Point at one to see what it touches.", "faint")
  chips = (
    f'<span class="step s{i}" tabindex="0"><b>{i}</b> {",".join(map(str, ids))}</span>'
    for i, ids in enumerate(explained.steps)
  )
  yield _tag("div", chips, "steps")
  figures = []
  for block in explained.blocks:
    title = _tag("code", escape(f"{block.name} {list(block.shape)}"))
    picture, caption = pictures.blocks(block, explained.steps)
    role = "Output" if block.is_output else "Input"
    figures.append(_figure(title, picture, f"{role}: {caption}"))
  yield _tag("div", figures, "figures")


def _figure(title: str, picture: str, caption: str) -> str:
  return _tag("figure", [_tag("div", title), picture, _tag("figcaption", escape(caption), "faint")])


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
  yield _tag("tr", (_tag("th", heading) for heading in headings))
  at_fault = {(d.file, d.line): d.severity for d in kernel.diagnostics}
  for file, group in itertools.groupby(kernel.explain().lines, lambda line: line.place.file):
    yield f'<tr><td></td><td colspan="4" class="faint file">{escape(file)}</td></tr>'
    lines = {line.place.line: line for line in group}
    for before, number in itertools.pairwise([min(lines) - 1, *lines]):
      is_far = number - before - 1 > _MOST_LINES_BETWEEN
      for n in range(number if is_far else before + 1, number + 1):
        classes = f"{at_fault.get((file, n), '')} {'skip' * is_far}".strip()
        yield _tag("tr", _row(lines.get(n) or Line(Place(file, n), (), ()), drawn), classes)


def _row(line: Line, drawn: dict[object, tuple[str, Value]]) -> Iterator[str]:
  yield _tag("td", str(line.place.line), "number faint")
  yield _tag("td", escape(line.place.source), "source")
  values = [
    _tag("span", drawn[_key(v)][0] if _key(v) in drawn else "", "letter")
    + f"{escape(v.type)} {_tag('span', escape(v.layout), 'faint')}"
    for v in line.values
  ]
  moves = [
    _tag("div", escape(f"relayout of {m.type} ({m.kind}): {m.old} → {m.new}"), "relayout")
    for m in line.relayouts
  ]
  yield _tag("td", [*(_tag("div", value) for value in values), *moves], "values")
  yield _tag("td", (_tag("div", str(v.registers)) for v in line.values), "number")
  wasted = (_tag("div", f"{v.wasted:.0%}", "waste" if v.wasted else "faint") for v in line.values)
  yield _tag("td", wasted, "number")


def _layouts(drawn: dict[object, tuple[str, Value]]) -> Iterator[str]:
  figures = []
  for letter, value in drawn.values():
    picture, caption = pictures.layout(value)
    title = _tag("span", letter, "letter") + _tag("code", escape(value.layout))
    count = text.counted(value.registers, "register")
    figures.append(_figure(title, picture, f"{value.type} takes {count}. {caption}"))
  if any("<title>sublane" in figure for figure in figures):
    legend = (_tag("span", "", f"swatch {kind}") + kind for kind in ("data", "copy", "padding"))
    yield _tag("p", " ".join(legend), "faint legend")
  yield _tag("div", figures, "figures")
