"""SVG charts of a profile: its roofline, and a kernel's timeline. `profile.css` colours them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from smalti.pallas.report import profile_trace
from smalti.pallas.report.markup import escape
from smalti.pallas.report.profile_report import Event, Peaks
from smalti.pallas.report.words import scaled_text, time_text

_MOST_TRACKS = 28
_MOST_ROWS = 4  # Of one track. The last takes all that are left.
_MOST_EVENTS = 24  # Of the kind that takes most time on a track, so that each can be made out.
_ROW, _GAP, _CHARACTER, _RADIUS = 14, 7, 6.2, 9  # In pixels.


class Point(NamedTuple):
  label: str
  title: str
  hue: str
  flops: float
  hbm_bytes: float
  seconds: float


def roofline(points: Sequence[Point], peaks: Peaks) -> str:
  """Both axes are logarithmic. Each point must have FLOPs and bytes."""
  left, top, right, bottom = 84, 14, 640, 270
  ridge = peaks.flops / peaks.hbm_bytes
  xs, ys = [p.flops / p.hbm_bytes for p in points], [p.flops / p.seconds for p in points]
  x0, x1 = math.floor(math.log10(min(ridge / 10, *xs))), math.ceil(math.log10(2 * max(ridge, *xs)))
  y0 = math.floor(math.log10(min(peaks.hbm_bytes * 10**x0, *ys)))
  y1 = math.log10(2.5 * max(peaks.flops, *ys))

  def x(intensity: float) -> float:
    return left + (right - left) * (math.log10(intensity) - x0) / (x1 - x0)

  def y(rate: float) -> float:
    return bottom - (bottom - top) * (math.log10(rate) - y0) / (y1 - y0)

  parts = []
  for tick in (10.0**power for power in range(x0, x1 + 1)):
    parts += [_line(x(tick), top, x(tick), bottom), _text(x(tick), bottom + 12, f"{tick:,g}")]
  for tick in (10.0**power for power in range(y0, math.floor(y1) + 1)):
    label = _text(left - 6, y(tick), scaled_text(tick, "FLOP/s"), "end")
    parts += [_line(left, y(tick), right, y(tick)), label]
  foot, roof = y(peaks.hbm_bytes * 10**x0), y(peaks.flops)
  slope = math.degrees(math.atan2(roof - foot, x(ridge) - left))
  bandwidth = _text(0, -10, f"HBM: {scaled_text(peaks.hbm_bytes, 'B/s')}")
  middle = f"{(left + x(ridge)) / 2:.0f} {(foot + roof) / 2:.0f}"
  parts += [
    _line(left, foot, x(ridge), roof, "roof"),
    _line(x(ridge), roof, right, roof, "roof"),
    f'<g transform="translate({middle}) rotate({slope:.1f})">{bandwidth}</g>',
    _text(right - 4, roof - 10, f"bfloat16: {scaled_text(peaks.flops, 'FLOP/s')}", "end"),
    _text((left + right) / 2, bottom + 30, "FLOPs of matrix products for each byte of HBM"),
  ]
  taken: list[tuple[float, float]] = []
  for point, at, rate in zip(points, xs, ys):
    cx, cy = x(at), y(rate)
    while any(math.dist((cx, cy), other) < 2 * _RADIUS for other in taken):
      cx += _RADIUS / 2  # Beside those that it would hide, at its own rate.
    taken.append((cx, cy))
    title = f"{point.title}: {scaled_text(rate, 'FLOP/s')}, {at:,.1f} FLOPs a byte"
    dot = f'<circle class="{point.hue}" cx="{cx:.1f}" cy="{cy:.1f}" r="{_RADIUS}">'
    parts += [f"{dot}<title>{escape(title)}</title></circle>"]
    parts += [_text(cx, cy, point.label, "inside")]
  return _svg(right + 30, bottom + 42, "Roofline", parts)


def timeline(events: Sequence[Event]) -> tuple[str, float]:
  """A chart of the beginning of `events`, and the time that it reaches."""
  tracks = dict(list(profile_trace.tracks(events).items())[:_MOST_TRACKS])
  end = _legible([[event for row in rows for event in row] for rows in tracks.values()])
  left, right, top = 20 + _CHARACTER * max(map(len, tracks)), 1130, 22.0

  def x(time: float) -> float:
    return left + (right - left) * min(time, end) / end

  parts = []
  for name, rows in tracks.items():
    rows = [shown for row in rows if (shown := [e for e in row if e.start < end])]
    parts += [_text(left - 8, top + _ROW / 2, name, "end")] * bool(rows)
    for number, row in enumerate(rows):
      y = top + _ROW * min(number, _MOST_ROWS - 1)
      for event in row:
        parts += _slice(event, x(event.start), x(event.start + event.seconds), y)
    top += _ROW * min(len(rows), _MOST_ROWS) + _GAP * bool(rows)
  axis = [
    _line(x(t), 16, x(t), top) + _text(x(t), 8, time_text(t) if t else 0) for t in _ticks(end)
  ]
  return _svg(right + 24, top, "Timeline", [*axis, *parts]), end


def _legible(tracks: Sequence[Sequence[Event]]) -> float:
  """The time by which some track has repeated its main event as often as can be made out."""
  ends = [max(event.start + event.seconds for track in tracks for event in track)]
  for track in tracks:
    longest = max(event.seconds for event in track)
    starts = sorted(event.start for event in track if event.seconds >= longest / 8)
    ends += [start for start in starts[_MOST_EVENTS:][:1] if start > 2 * longest]
  return min(ends) or 1e-9


def _ticks(end: float) -> list[float]:
  power = 10 ** math.floor(math.log10(end / 8))
  step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= end / 8)
  return [step * i for i in range(int(end / step) + 1)]


def _slice(event: Event, left: float, right: float, top: float) -> Iterator[str]:
  name, width = event.name.replace("`", ""), right - left
  if width < 0.3:
    return
  title = f"{name}: {time_text(event.seconds)}\n{event.place}\n{event.place.source.strip()}"
  box = f'x="{left:.1f}" y="{top:.0f}" width="{width:.1f}" height="{_ROW - 1}"'
  yield f'<rect class="is-{event.kind}" {box}><title>{escape(title)}</title></rect>'
  labels = name, *event.name.split("`")[1:2]  # If the whole does not fit, its array's name may.
  if label := next((label for label in labels if width > _CHARACTER * len(label)), None):
    yield _text(left + width / 2, top + _ROW / 2 - 0.5, label, "inside small")


def _svg(width: float, height: float, label: str, parts: Sequence[str]) -> str:
  size = f'width="{width:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
  return f'<svg class="chart" role="img" aria-label="{label}" {size}>{"".join(parts)}</svg>'


def _line(x1: float, y1: float, x2: float, y2: float, classes: str = "") -> str:
  return f'<line class="{classes}" x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _text(x: float, y: float, text: object, classes: str = "") -> str:
  return f'<text class="{classes}" x="{x:.1f}" y="{y:.1f}">{escape(text)}</text>'
