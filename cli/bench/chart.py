"""Draws the results as an SVG: each contender's speed over plain XLA's, on a log scale."""

import math
from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from smalti.cli.bench import results as data

_COLOURS = {
  data.SMALTI: "#1f5fbf",
  "PyTorch": "#e08214",
  "OpenBLAS": "#2a9d6f",
  "interpret=True": "#8a8f98",
  "InterpretParams": "#c9ccd1",
}
_LEFT, _RIGHT, _TOP, _ROW = 190, 760, 86, 26


def _text(x: float, y: float, content: str, attributes: str = "") -> str:
  return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(content)}</text>'


def _dot(x: float, y: float, peer: str) -> str:
  radius = 6 if peer == data.SMALTI else 4.5
  return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}" fill="{_COLOURS[peer]}"/>'


def _elements(results: Sequence[data.Result], machine: str) -> Iterator[str]:
  speeds = [
    {peer: speed for peer in reversed(_COLOURS) if (speed := result.ratio(data.XLA, peer))}
    for result in results
  ]
  powers = [math.log10(speed) for row in speeds for speed in row.values()]
  low, high = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))
  bottom = _TOP + _ROW * len(results)

  def place(speed: float) -> float:
    return _LEFT + (math.log10(speed) - low) / (high - low) * (_RIGHT - _LEFT)

  yield _text(
    16,
    26,
    "Pallas kernels on a CPU: speed relative to plain XLA",
    'font-size="16" font-weight="600"',
  )
  yield _text(16, 44, machine, 'fill="#656d76"')
  for i, peer in enumerate(p for p in _COLOURS if any(p in row for row in speeds)):
    yield _dot(_LEFT + 118 * i, 66, peer) + _text(_LEFT + 118 * i + 11, 70, peer)
  for power in range(low, high + 1):
    x, colour = place(10**power), "#e3e6ea" if power else "#24292f"
    yield f'<path d="M{x:.1f} {_TOP}V{bottom}" stroke="{colour}"/>'
    yield _text(x, bottom + 18, f"{10**power:g}×" if power else "XLA", 'text-anchor="middle"')
  for i, (result, row) in enumerate(zip(results, speeds)):
    y = _TOP + _ROW * (i + 0.5)
    yield _text(_LEFT - 14, y + 4, result.workload, 'text-anchor="end"')
    yield f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#f0f2f4"/>'
    yield from (_dot(place(speed), y, peer) for peer, speed in row.items())
    if data.SMALTI in row:
      style = f'fill="{_COLOURS[data.SMALTI]}" font-weight="600"'
      yield _text(place(max(1, *row.values())) + 11, y + 4, data.times(row[data.SMALTI]), style)


def draw(results: Sequence[data.Result], machine: str) -> str:
  width, height = _RIGHT + 50, _TOP + _ROW * len(results) + 32
  return "\n".join(
    [
      f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
      f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#24292f">',
      '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
      *_elements(results, machine),
      "</svg>\n",
    ]
  )
