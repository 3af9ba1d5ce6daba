"""SVG pictures of layouts, and of the blocks that grid steps touch. `page.css` colours them."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from smalti.pallas.report.explanation import Footprint, Value

HUES = 8

_T = TypeVar("_T")


def _svg(width: float, height: float, label: str, parts: Sequence[str]) -> str:
  size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
  return f'<svg role="img" aria-label="{label}" {size}>{"".join(parts)}</svg>'


def _rect(x: float, y: float, width: float, height: float, classes: str, title: str = "") -> str:
  box = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
  return f'<rect class="{classes}" {box}>{title and f"<title>{title}</title>"}</rect>'


def _text(x: float, y: float, text: object, classes: str = "") -> str:
  return f'<text class="{classes}" x="{x:.1f}" y="{y:.1f}">{text}</text>'


def _runs(items: Sequence[_T]) -> Iterator[tuple[int, int, _T]]:
  """The start, length and item of each run of equal items."""
  start = 0
  for item, run in itertools.groupby(items):
    length = len(list(run))
    yield start, length, item
    start += length


def layout(value: Value) -> tuple[str, str]:
  """A picture, and its caption."""
  warps = value.layout.register_shape[0]
  return _threads(value) if warps > 1 else _last_register(value)


def _last_register(value: Value) -> tuple[str, str]:
  """The last is the one that padding shows in."""
  chosen, shape = value.layout, value.type.shape
  _, sublanes, lanes, slots = chosen.register_shape
  register, seen, parts = chosen.num_registers(shape) - 1, set(), []
  left, top, scale, pitch = 16, 14, 256 / lanes, 12

  def holds(position: int) -> str:
    index = chosen.element_at(shape, register, position)
    kind = "padding" if index is None else "copy" if index in seen else "data"
    seen.add(index)
    return kind

  for sublane, slot in itertools.product(range(sublanes), range(slots)):
    row = [holds((sublane * lanes + lane) * slots + slot) for lane in range(lanes)]
    y = top + sublane * pitch + slot * (pitch - 1) / slots
    for start, length, kind in _runs(row):
      title = f"sublane {sublane}, lanes {start} to {start + length - 1}: {kind}"
      parts.append(_rect(left + start * scale, y, length * scale, (pitch - 1) / slots, kind, title))
  parts += [_text(6, top + pitch * i + 6, i) for i in range(sublanes)]
  parts += [_text(left + (lane + 0.5) * scale, 6, lane) for lane in (0, 32, 64, 96, lanes - 1)]
  picture = _svg(left + 268, top + sublanes * pitch, "A vector register", parts)
  return picture, "Its last register: sublanes down, lanes across."


def _threads(value: Value) -> tuple[str, str]:
  chosen, shape = value.layout, value.type.shape
  _, _, lanes, slots = chosen.register_shape
  is_matrix, columns = len(shape) > 1, min(shape[-1], 16)
  rows = min(shape[-2], 24) if is_matrix else min(shape[0] // columns, 24)
  parts, width, height = [], 16, 11
  for r in range(rows):
    indices = [
      (*[0] * (len(shape) - 2), r, c) if is_matrix else (r * columns + c,) for c in range(columns)
    ]
    threads = [min(p for _, p in chosen.locate(shape, index)) // slots for index in indices]
    for start, length, thread in _runs(threads):
      warp, lane = divmod(thread, lanes)
      x, y, title = 22 + start * width, r * height, f"warp {warp}, lane {lane}"
      parts.append(_rect(x, y, length * width, height, f"cell hue{warp}", title))
      parts.append(_text(x + length * width / 2, y + height / 2, lane, "inside"))
    parts += [_text(9, (r + 0.5) * height, r if is_matrix else r * columns)] * (r % 4 == 0)
  picture = _svg(24 + columns * width, rows * height, "The threads that hold a tile", parts)
  return picture, "Its first elements: the number is the lane, the colour the warp."


def blocks(footprint: Footprint, steps: Sequence[tuple[int, ...]]) -> tuple[str, str]:
  """A picture, and its caption. Each box has the class `s<i>` for each step i that touches it."""
  if footprint.boxes is None:
    return "", "its blocks depend on data"
  if not footprint.boxes or 0 in footprint.shape:
    return "", "no step touches it"
  shape, rank = footprint.shape, len(footprint.shape)
  moving = [d for d in range(rank) if len({box[d] for box in footprint.boxes}) > 1]
  dims = sorted([*(d for d in range(rank) if d not in moving), *moving][-2:])
  # Where the steps shown reach little of the array, the picture is of that part.
  reached = [max(1, *(box[d][1] for box in footprint.boxes)) for d in dims]
  shown = [shape[d] if 4 * n >= shape[d] else n for d, n in zip(dims, reached)]
  rows, columns = [1, *shown][-2:]
  aspect = min(max(math.sqrt(rows / columns), 0.35), 2.5) if len(dims) > 1 else 0.15
  width, height = min(200, 200 / aspect), min(200, 200 * aspect)

  visits = collections.defaultdict(list)
  for i, box in enumerate(footprint.boxes):
    visits[((0, 1), *(box[d] for d in dims))[-2:]].append(i)
  parts = [_rect(1, 1, width, height, "padding")]
  for ((top, bottom), (left, right)), touching in visits.items():
    x, y = 1 + left * width / columns, 1 + top * height / rows
    w, h = (right - left) * width / columns, (bottom - top) * height / rows
    classes = f"cell hue{5 if footprint.is_output else 0} {' '.join(f's{i}' for i in touching)}"
    title = "steps " + " ".join(str(steps[i]).replace(",)", ")") for i in touching)
    parts.append(_rect(x, y, w, h, classes, title))
    labels = ", ".join(map(str, touching)), f"{touching[0]} +{len(touching) - 1}", ""
    label = next(text for text in labels if len(text) * 5.5 <= max(w, 0))
    parts += [_text(x + w / 2, y + h / 2, label, "inside")] * (h >= 10)
  axes = [
    f"dimension {d} {way}" + f" (first {n})" * (n != shape[d])
    for d, n, way in zip(dims, shown, ("down", "across")[-len(dims) :])
  ]
  return _svg(width + 2, height + 2, "The blocks of an array", parts), ", ".join(axes)
