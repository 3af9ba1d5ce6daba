"""Transposes a square of registers, with the shuffles that every processor does quickly.

Those stay within *segments* of 16 bytes. Whole segments are moved first, which is free for data
that is on its way from memory.
"""

from collections.abc import Callable, Sequence

from smalti.mosaic.cpu.llvm.builder import Function, Val

_SEGMENT_BYTES = 16


def of_registers(fn: Function, rows: Sequence[Val], itemsize: int) -> list[Val]:
  rows, lanes = list(rows), len(rows)
  bit = segment = min(lanes, _SEGMENT_BYTES // itemsize)
  while bit < lanes:  # Each round swaps one bit of the row and lane numbers.
    low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
    high = [lanes + lane if lane & bit else lane + bit for lane in range(lanes)]
    for i in (i for i in range(lanes) if not i & bit):
      a, b = rows[i], rows[i + bit]
      rows[i], rows[i + bit] = fn.shuffle(a, b, low), fn.shuffle(a, b, high)
    bit *= 2
  return _within_segments(fn, rows, segment)


def of_memory(
  fn: Function, load: Callable[[int, int, int], Val], lanes: int, itemsize: int
) -> list[Val]:
  """`load(row, first, count)` gives some elements of a row, as a vector."""
  segment = min(lanes, _SEGMENT_BYTES // itemsize)
  starts = range(0, lanes, segment)
  rows = [
    _joined(fn, [load(row + i, first, segment) for row in starts])
    for first in starts
    for i in range(segment)
  ]
  return _within_segments(fn, rows, segment)


def _joined(fn: Function, parts: Sequence[Val]) -> Val:
  if len(parts) == 1:
    return parts[0]
  a, b = _joined(fn, parts[: len(parts) // 2]), _joined(fn, parts[len(parts) // 2 :])
  return fn.shuffle(a, b, range(2 * a.type.lanes))


def _within_segments(fn: Function, rows: Sequence[Val], segment: int) -> list[Val]:
  """Transposes each square of one segment a side, by interleaving its halves over and over."""
  lanes, half = len(rows), segment // 2
  picks = [
    [i - i % segment + side + i % segment // 2 + lanes * (i % 2) for i in range(lanes)]
    for side in (0, half)
  ]
  result = []
  for first in range(0, lanes, segment):
    band = list(rows[first : first + segment])
    for _ in range(segment.bit_length() - 1):
      band = [fn.shuffle(a, b, pick) for a, b in zip(band, band[half:]) for pick in picks]
    result += band
  return result
