"""Immutable sets of points, built from boxes. A query takes time for the slabs that it crosses.

A set is cut into slabs along its first dimension, and each slab is a set of one dimension less.
Equal neighbours are merged, so rows that are added in any order end as one slab.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import NamedTuple

Box = tuple[tuple[int, int], ...]  # A half-open range for each dimension.


class Slabs(NamedTuple):
  cuts: tuple[int, ...]
  slabs: tuple[Points, ...]  # One before each cut, and one after the last.


Points = Slabs | None  # None is the empty set.
_POINT = Slabs((), ())  # All of a space that has no dimensions.


def _is_empty(box: Box) -> bool:
  return any(low >= high for low, high in box)


def _crossed(points: Slabs, low: int, high: int) -> slice:
  return slice(bisect.bisect_right(points.cuts, low), bisect.bisect_left(points.cuts, high) + 1)


def covers(points: Points, box: Box) -> bool:
  if points is None or not box:
    return points is not None or _is_empty(box)
  crossed = points.slabs[_crossed(points, *box[0])]
  return all(covers(slab, box[1:]) for slab in crossed) or _is_empty(box)


def union(points: Points, box: Box) -> Points:
  if covers(points, box):
    return points
  if not box:
    return _POINT
  (low, high), old = box[0], points or Slabs((), (None,))
  crossed = _crossed(old, low, high)
  before, after = bisect.bisect_left(old.cuts, low), bisect.bisect_right(old.cuts, high)
  cuts = [low, *old.cuts[crossed.start : crossed.stop - 1], high]
  grown = (union(slab, box[1:]) for slab in old.slabs[crossed])
  slabs = [old.slabs[before], *grown, old.slabs[after]]
  kept = [i for i in range(len(cuts)) if slabs[i] != slabs[i + 1]]
  return Slabs(
    old.cuts[:before] + tuple(cuts[i] for i in kept) + old.cuts[after:],
    old.slabs[: before + 1] + tuple(slabs[i + 1] for i in kept) + old.slabs[after + 1 :],
  )


def parts(points: Points) -> Iterator[Box]:
  """Disjoint boxes that make up the set."""
  if points is None:
    return
  if points == _POINT:
    yield ()
  for low, high, slab in zip(points.cuts, points.cuts[1:], points.slabs[1:]):
    yield from (((low, high), *rest) for rest in parts(slab))
