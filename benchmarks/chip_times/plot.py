"""Draws predicted against measured times as an SVG, with a panel for each chip."""

import math
from collections.abc import Iterator, Sequence

from smalti.benchmarks.chip_times import timings

_LOW, _HIGH = -5, 1  # Powers of ten, of seconds.
_TICKS = {-5: "10 µs", -3: "1 ms", -1: "100 ms", 1: "10 s"}
_SIDE, _LEFT, _TOP, _PITCH, _COLUMNS = 220, 72, 66, 285, 3
_COLOURS = {True: "#1f5fbf", False: "#e08214"}  # By whether the op is fitted.

Point = tuple[timings.Timing, float]


def _offset(seconds: float) -> float:
  return (min(max(math.log10(seconds), _LOW), _HIGH) - _LOW) / (_HIGH - _LOW) * _SIDE


def _panel(chip: str, points: Sequence[Point]) -> Iterator[str]:
  band = math.log10(1.5) / (_HIGH - _LOW) * _SIDE
  corners = [
    (0, _SIDE - band),
    (_SIDE - band, 0),
    (_SIDE, 0),
    (_SIDE, band),
    (band, _SIDE),
    (0, _SIDE),
  ]
  yield f'<polygon points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in corners)}" fill="#e4e7ec"/>'
  yield f'<rect width="{_SIDE}" height="{_SIDE}" fill="none" stroke="#8a8f98"/>'
  yield f'<text x="8" y="18" font-weight="bold">{chip}</text>'
  for power, label in _TICKS.items():
    at = _offset(10.0**power)
    yield f'<text x="{at:.0f}" y="{_SIDE + 15}" text-anchor="middle">{label}</text>'
    yield f'<text x="-5" y="{_SIDE - at + 4:.0f}" text-anchor="end">{label}</text>'
  for timing, predicted in points:
    x, y = _offset(timing.seconds), _SIDE - _offset(predicted)
    colour = _COLOURS[timings.is_fitted(chip, timing.op)]
    yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" fill="{colour}" fill-opacity=".6"/>'


def svg(points: Sequence[Point]) -> str:
  chips = list(dict.fromkeys(timing.chip for timing, _ in points))
  width = _LEFT + _PITCH * min(len(chips), _COLUMNS) - 30
  height = _TOP + (_PITCH - 25) * math.ceil(len(chips) / _COLUMNS)
  parts = [
    f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
    'font-family="sans-serif" font-size="12" fill="#30343b">',
    f'<rect width="{width}" height="{height}" fill="white"/>',
    f'<text x="{_LEFT}" y="24" font-size="15">Predicted time (up) against measured (across)</text>',
    f'<text x="{_LEFT}" y="46"><tspan fill="{_COLOURS[True]}">● fitted ops</tspan>'
    f'<tspan dx="16" fill="{_COLOURS[False]}">● other ops</tspan>'
    '<tspan dx="16">The band is a factor of 1.5 either way.</tspan></text>',
  ]
  for number, chip in enumerate(chips):
    row, column = divmod(number, _COLUMNS)
    parts.append(
      f'<g transform="translate({_LEFT + _PITCH * column} {_TOP + (_PITCH - 25) * row})">'
    )
    parts += [*_panel(chip, [point for point in points if point[0].chip == chip]), "</g>"]
  return "\n".join([*parts, "</svg>\n"])
