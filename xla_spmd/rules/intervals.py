"""Ops that move intervals along a dimension.

Each only states which window of its operand a shard needs. The plan exchanges the intervals, so
none of them gathers the array.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import lax

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.planner._planner import Priority
from smalti.xla_spmd.rules.rule import (
  Dim,
  Expansion,
  Operation,
  Rule,
  Site,
  dims_of,
  factors_of,
  register,
)
from smalti.xla_spmd.rules.windows import Sliding

# Beyond this many copies, a tile is cheaper as a broadcast.
_MAX_TILE_SEGMENTS = 8


def _rule(op: Operation, operands: Sequence[Sequence[Dim | None]], lower: Any) -> Rule:
  shape = op.results[0].shape
  return Rule(factors_of(shape), [*operands, dims_of(len(shape))], lower, Priority.CONTRACTION)


@register("slice")
def _slice(op: Operation) -> Rule:
  starts, limits = op.params["start_indices"], op.params["limit_indices"]
  strides = op.params["strides"] or (1,) * len(starts)
  dims = []
  for d, (size, start, limit, stride) in enumerate(
    zip(op.operands[0].shape, starts, limits, strides)
  ):
    whole = (start, limit, stride) == (0, size, 1)
    dims.append(Dim(d) if whole else Dim(d, stride, segments=((start, 0, limit - start),)))

  def lower(site: Site, x: Any) -> list[Any]:
    cut = [split.sharded for split in site.splits]
    return site.bind(
      x,
      start_indices=tuple(0 if c else start for c, start in zip(cut, starts)),
      limit_indices=tuple(n if c else limit for c, n, limit in zip(cut, x.shape, limits)),
    )

  return _rule(op, [dims], lower)


@register("split")
def _split(op: Operation) -> Expansion:
  def split(x: Any) -> list[Any]:
    parts, start = [], 0
    for size in map(int, op.params["sizes"]):
      parts.append(lax.slice_in_dim(x, start, start + size, axis=op.params["axis"]))
      start += size
    return parts

  return Expansion(split)


@register("rev")
def _reverse(op: Operation) -> Rule:
  dims = [Dim(d, reversed=d in op.params["dimensions"]) for d in range(op.results[0].ndim)]
  return _rule(op, [dims], Site.bind)


@register("tile")
def _tile(op: Operation) -> Rule | Expansion:
  shape, reps = op.operands[0].shape, op.params["reps"]
  if max(reps, default=0) > _MAX_TILE_SEGMENTS:
    pairs = tuple(n for pair in zip(reps, shape) for n in pair)
    odd = tuple(range(1, len(pairs), 2))
    return Expansion(
      lambda x: lax.reshape(lax.broadcast_in_dim(x, pairs, odd), op.results[0].shape)
    )
  dims = dims_of(len(shape))
  for d, (size, count) in enumerate(zip(shape, reps)):
    if count > 1:  # Every shard needs a single row, so that is held whole, as in a broadcast.
      copies = tuple((0, i * size, size) for i in range(count))
      dims[d] = Dim(d, segments=copies) if size > 1 else None

  def lower(site: Site, x: Any) -> list[Any]:
    return site.bind(x, reps=tuple(new // old for new, old in zip(site.shapes[0], x.shape)))

  return _rule(op, [dims], lower)


@register("pad")
def _pad(op: Operation) -> Rule:
  shape, config = op.operands[0].shape, op.params["padding_config"]
  slides = [
    Sliding(size, low=int(low), dilation=int(interior) + 1)
    for size, (low, _, interior) in zip(op.results[0].shape, config)
  ]

  def lower(site: Site, x: Any, value: Any) -> list[Any]:
    local = list(config)
    for d, (slide, split) in enumerate(zip(slides, site.splits)):
      if split.sharded:
        if any(config[d]):
          x = elements.mask(x, d, slide.start(split), shape[d], value)
        local[d] = (*slide.local_padding(split), config[d][2])
    return site.bind(x, value, padding_config=tuple(local))

  tensors = [
    [slide.operand(d) for d, slide in enumerate(slides)],
    [],
    [slide.result(d) for d, slide in enumerate(slides)],
  ]
  return Rule([slide.factor() for slide in slides], tensors, lower, Priority.CONTRACTION)


@dataclasses.dataclass(frozen=True)
class Part:
  """`count` elements of an operand, from `start` on."""

  operand: int
  start: int
  count: int


def concatenation(shape: tuple[int, ...], dim: int, parts: Sequence[Part]) -> Rule:
  """Joins parts of operands. A roll is two parts of one operand, and so a single exchange."""
  segments: list[list[tuple[int, int, int]]] = [[] for _ in {part.operand for part in parts}]
  end = 0
  for part in parts:
    segments[part.operand].append((part.start, end, part.count))
    end += part.count

  def lower(site: Site, *xs: Any) -> list[Any]:
    if not site.splits[dim].sharded:
      cut = [lax.slice_in_dim(xs[p.operand], p.start, p.start + p.count, axis=dim) for p in parts]
      return [lax.concatenate(cut, dim)]
    # Each window is taken only where its operand belongs, so no padding can get in between.
    at = elements.positions(site.shapes[0], dim, site.splits[dim].start())
    result = xs[0]
    for x, owned in zip(xs[1:], segments[1:]):
      for _, target, count in owned:
        result = elements.select((at >= target) & (at < target + count), x, result)
    return [result]

  operands = [
    [Dim(d, segments=tuple(owned) if d == dim else ()) for d in range(len(shape))]
    for owned in segments
  ]
  return Rule(factors_of(shape), [*operands, dims_of(len(shape))], lower, Priority.CONTRACTION)
