"""A profile as HTML: what costs most, a roofline, and for each kernel its timeline and lines."""

import importlib.resources
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

from smalti.pallas.report import markup, pictures, profile_charts, profile_text
from smalti.pallas.report.diagnostics import Place
from smalti.pallas.report.markup import escape, prose, tag
from smalti.pallas.report.profile_report import Kernel, Loss, Operation, Profile
from smalti.pallas.report.words import scaled_text, size_text, time_text

_MOST_PARTS = 8
_MOST_LOSSES = 3
_MOST_OPEN = 3  # Kernels.
_NOTICEABLE = 0.002  # Of a kernel's time.

_Part = Kernel | Operation


def document(profile: Profile) -> str:
  return markup.document(profile_text.summary(profile), fragment(profile))


def fragment(profile: Profile) -> str:
  parts: list[_Part] = sorted([*profile.kernels, *profile.outside], key=lambda x: -x.seconds)
  kernels = [(rank, part) for rank, part in enumerate(parts) if isinstance(part, Kernel)]
  content = [
    tag("h1", escape(profile_text.summary(profile))),
    tag("p", escape(profile_text.accuracy(profile)), "faint"),
    tag("div", _summary(profile, parts), "kernel") if profile.seconds else "",
    tag("div", _roofline(profile, parts[:_MOST_PARTS]), "kernel") if profile.seconds else "",
    *(_kernel(profile, x, rank, i < _MOST_OPEN) for i, (rank, x) in enumerate(kernels)),
  ]
  style = importlib.resources.files(__package__).joinpath("profile.css").read_text()
  return markup.fragment(content, style)


def _summary(profile: Profile, parts: Sequence[_Part]) -> Iterator[str]:
  shown, rest, whole = parts[:_MOST_PARTS], parts[_MOST_PARTS:], profile.seconds
  yield "<h3>What costs most</h3>"
  bar = (
    f'<span class="{_hue(rank)}" style="width:{part.seconds / whole:.3%}"></span>'
    for rank, part in enumerate(shown)
  )
  yield tag("div", bar, "bar whole")
  rows = [
    [
      tag("td", [_badge(rank), tag("code", escape(part.name))]),
      *_time(part.seconds, whole),
      tag("td", _limit(part) if isinstance(part, Kernel) else "XLA, on a roofline"),
      tag("td", _cited(part.place), "faint"),
    ]
    for rank, part in enumerate(shown)
  ]
  if rest:
    rows.append([tag("td", f"{len(rest)} more"), *_time(sum(x.seconds for x in rest), whole)])
  yield _table(rows)
  yield from (_loss(loss, kernel) for kernel, loss in _largest_losses(profile))
  if profile.assumptions:
    yield "<h3>Assumed</h3>"
    yield from (tag("p", prose(assumption)) for assumption in profile.assumptions)


def _largest_losses(profile: Profile) -> list[tuple[Kernel, Loss]]:
  losses = [(kernel, loss) for kernel in profile.kernels for loss in kernel.losses]
  return sorted(losses, key=lambda pair: -pair[1].seconds)[:_MOST_LOSSES]


def _limit(kernel: Kernel) -> str:
  return escape(f"bound by {kernel.bound}, {_percent(kernel.shares[kernel.bound])} busy")


def _loss(loss: Loss, kernel: Kernel) -> str:
  lost = tag("span", f"{time_text(loss.seconds)} lost", "badge warning")
  where = tag("span", [escape(f"{kernel.name}, "), _cited(loss.place)], "faint")
  source = loss.place.source.strip()
  parts = [
    tag("p", [lost, prose(loss.message)]),
    tag("pre", [where, escape(source and f"\n{source}")]),
    tag("p", ["<b>Try</b> ", prose(loss.rewrite)]),
  ]
  return tag("div", parts, "diagnostic warning")


def _roofline(profile: Profile, parts: Sequence[_Part]) -> Iterator[str]:
  yield "<h3>Roofline</h3>"
  points, rows = [], []
  for rank, part in enumerate(parts):
    flops, moved, seconds = part.flops, part.hbm_bytes, part.seconds
    if flops and moved:
      points.append(
        profile_charts.Point(str(rank + 1), part.name, _hue(rank), flops, moved, seconds)
      )
    if seconds:
      peaks = profile.peaks
      shares = flops / seconds / peaks.flops, moved / seconds / peaks.hbm_bytes
      name = tag("td", [_badge(rank), tag("code", escape(part.name))])
      rows.append([name, *(tag("td", _percent(share), "number") for share in shares)])
  if points:
    chart = tag("div", profile_charts.roofline(points, profile.peaks), "scrolls")
  else:
    chart = tag("p", "Nothing here multiplies matrices from HBM, so only bytes count.", "faint")
  yield tag("div", [chart, _table(rows, "", "Of peak FLOP/s", "Of peak bytes/s")], "columns")


def _kernel(profile: Profile, kernel: Kernel, rank: int, is_open: bool) -> str:
  calls = f" in {kernel.calls:,} calls" * (kernel.calls != 1)
  work = scaled_text(kernel.flops, "FLOP"), f"{size_text(kernel.hbm_bytes)} of HBM"
  facts = " · ".join([time_text(kernel.seconds) + calls, *work, _cited(kernel.place)])
  parts = [
    tag("summary", [_badge(rank), tag("h2", escape(kernel.name)), tag("span", facts, "faint")])
  ]
  if kernel.caveat:
    warning = tag("span", "not validated", "badge warning")
    parts.append(tag("p", [warning, prose(kernel.caveat)]))
  if kernel.timeline:
    parts += _timeline(kernel)
  parts.append(tag("div", [tag("div", _units(kernel)), tag("div", _traffic(kernel))], "columns"))
  parts += ["<h3>Time by source line</h3>", tag("div", _table(_lines(kernel)), "lines timed")]
  shown = [loss for _, loss in _largest_losses(profile)]
  if rest := [_loss(loss, kernel) for loss in kernel.losses if loss not in shown]:
    parts += ["<h3>Smaller losses</h3>", *rest]
  return f'<details class="kernel"{" open" * is_open}>{"".join(parts)}</details>'


def _timeline(kernel: Kernel) -> Iterator[str]:
  chart, end = profile_charts.timeline(kernel.timeline)
  call = time_text(kernel.seconds / max(1, kernel.calls))
  legend = (tag("span", "", f"swatch is-{kind}") + kind for kind in ("compute", "copy", "wait"))
  caption = f" · The first {time_text(end)} of a call of {call}. Point at a slice for its line."
  yield "<h3>Copies against compute</h3>"
  yield tag("p", [" ".join(legend), caption], "faint legend")
  yield tag("div", chart, "scrolls")


def _units(kernel: Kernel) -> Iterator[str]:
  yield "<h3>How busy each unit is</h3>"
  yield _table(
    [tag("td", escape(unit)), _meter(share), tag("td", _percent(share), "number")]
    for unit, share in kernel.shares.items()
  )


def _traffic(kernel: Kernel) -> Iterator[str]:
  if kernel.traffic:
    yield "<h3>HBM traffic</h3>"
    yield _table(
      [
        tag("td", ["write " if each.is_write else "fetch ", tag("code", escape(each.name))]),
        tag("td", size_text(each.bytes), "number"),
        tag("td", f"{each.times:.3g} × the array", "waste" if each.times >= 1.5 else "faint"),
      ]
      for each in kernel.traffic
    )


def _lines(kernel: Kernel) -> Iterator[list[str]]:
  """In the order of the source, and the file that takes most time first."""
  lines = [line for line in kernel.lines if line.seconds >= _NOTICEABLE * kernel.seconds]
  files = list(dict.fromkeys(line.file for line in lines))
  ordered = sorted(lines, key=lambda line: (files.index(line.file), line.line))
  for file, own in itertools.groupby(ordered, lambda line: line.file):
    yield [f'<td colspan="6" class="faint file source">{escape(file)}</td>']
    for line in own:
      yield [
        _meter(line.seconds / lines[0].seconds, "is-wait" if line.unit == "wait" else "is-compute"),
        *_time(line.seconds, kernel.seconds),
        tag("td", escape(line.unit), "faint"),
        tag("td", str(line.line), "number faint"),
        tag("td", escape(line.place.source), "source"),
      ]


def _table(rows: Iterable[Sequence[str]], *headings: str) -> str:
  head = [[tag("th", heading) for heading in headings]] * bool(headings)
  return tag("div", tag("table", (tag("tr", row) for row in (*head, *rows))), "scrolls")


def _time(seconds: float, whole: float) -> list[str]:
  return [tag("td", text, "number") for text in (time_text(seconds), _percent(seconds / whole))]


def _percent(share: float) -> str:
  return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"


def _meter(share: float, classes: str = "") -> str:
  return tag("td", tag("span", f'<i style="width:{min(share, 1):.1%}"></i>', f"meter {classes}"))


def _cited(place: Place) -> str:
  name = escape(f"{os.path.basename(place.file)}:{place.line}" if place.line else "")
  return f'<span title="{escape(place.file)}">{name}</span>'


def _hue(rank: int) -> str:
  return f"hue{min(rank, pictures.HUES - 1)}"


def _badge(rank: int) -> str:
  return tag("span", str(rank + 1), f"letter {_hue(rank)}")
