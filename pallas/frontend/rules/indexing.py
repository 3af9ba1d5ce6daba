"""Rules for `lax.gather` and the scatters, which move windows that a table of indices places."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax import lax

from smalti.mosaic import ir
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import avals, lowering
from smalti.pallas.frontend.lowering import Context, rule
from smalti.pallas.frontend.rules import folds, reductions

_WORTH_COPYING = 16  # A window of this many elements is copied whole, not element by element.


@dataclasses.dataclass(frozen=True)
class _Placement:
  """Where the windows of a gather or scatter lie. There is one for each position in the batch."""

  shape: ir.Shape  # Of the operand.
  sizes: Sequence[int]  # Of a window, in each of the operand's dimensions.
  indexed: Sequence[int]  # The dimension that each component of an index applies to.
  batched: dict[int, int]  # The dimensions that follow one of the batch instead.

  def starts(
    self, b: Builder, components: Sequence[ir.Value], position: Sequence[ir.Value]
  ) -> tuple[list[ir.Value], ir.Value]:
    """A window's corner, moved into range, and whether it was so already."""
    starts = {d: position[source] for d, source in self.batched.items()}
    inside = []
    for d, index in zip(self.indexed, components):
      starts[d] = b.clamp(index, 0, min(self.shape[d] - self.sizes[d], index.dtype.limits[1]))
      inside.append(b.apply("eq", starts[d], index))
    return [starts.get(d) or b.index(0) for d in range(len(self.shape))], b.all(inside)

  def window(
    self, b: Builder, operand: ir.Value, table: ir.Value, at: Sequence[ir.Value], dims: list[int]
  ) -> tuple[ir.Value, ir.Value]:
    """The view along `dims` of the window at a position, and whether it was in range."""
    components = [b.load(b.at(table, *at, i)) for i in range(len(self.indexed))]
    starts, inside = self.starts(b, components, at)
    axes = tuple((d, 1) for d in dims)
    return b.slice(operand, starts, [self.sizes[d] for d in dims], axes), inside


def _batch_first(rank: int, window_dims: Sequence[int]) -> list[int]:
  return [*(d for d in range(rank) if d not in window_dims), *window_dims]


def _with_words(dims: Sequence[int], aval: avals.Aval, rank: int) -> list[int]:
  """The trailing dimensions that hold an element's words are part of every window."""
  return [*dims, *range(aval.ndim, rank)]


@rule("gather", ignores="indices_are_sorted unique_indices out_sharding")
def _gather(
  ctx: Context,
  x: ir.Value,
  indices: ir.Value,
  *,
  dimension_numbers: lax.GatherDimensionNumbers,
  slice_sizes: Sequence[int],
  mode: lax.GatherScatterMode,
  fill_value: Any,
) -> ir.Value:
  b, out, numbers = ctx.b, ctx.out, dimension_numbers
  fill = None
  if mode == lax.GatherScatterMode.FILL_OR_DROP:
    fill = lowering.constant(b, fill_value, ctx.out_avals[0].update(shape=()))
  if x.size == 0 or 0 in out.shape:
    return b.broadcast(fill or b.const(0, out.dtype), out.shape)
  batched = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
  sizes = [*map(int, slice_sizes), *x.shape[len(slice_sizes) :]]
  placement = _Placement(x.shape, sizes, numbers.start_index_map, batched)
  dims = [d for d in range(x.rank) if d not in (*numbers.collapsed_slice_dims, *batched)]
  batch, window = indices.shape[:-1], [sizes[d] for d in dims]
  shape, source = (*batch, *window), b.spill(x)

  if math.prod(window) >= _WORTH_COPYING:
    buffer, table = b.alloc(shape, x.dtype), b.spill(indices)
    with b.loop(math.prod(batch)) as flat:
      at = b.unravel(flat, batch)
      view, inside = placement.window(b, source, table, at, dims)
      part = b.load(view)
      b.store(b.at(buffer, *at), part if fill is None else b.select(inside, part, fill))
    result = b.load(buffer)
  else:
    axes = (*((d, 1) for d in range(len(batch))), *[(None, 0)] * len(window))
    components = [
      b.slice(indices, [*[0] * len(batch), i], shape, axes) for i in range(indices.shape[-1])
    ]
    wide = reductions.place_type(max(*shape, *x.shape, 0))
    iotas = [b.iota(shape, d, wide) for d in range(len(shape))]
    starts, inside = placement.starts(b, components, iotas)
    for d, offset in zip(dims, iotas[len(batch) :]):
      starts[d] = b.add(b.convert(starts[d], wide), offset)
    result = b.gather(source, starts, shape)
    result = result if fill is None else b.select(inside, result, fill)

  order = _batch_first(len(shape), _with_words(numbers.offset_dims, ctx.out_avals[0], len(shape)))
  return b.transpose(result, [order.index(d) for d in range(len(order))])


_UPDATES = {f"scatter-{kind}": kind for kind in ("add", "sub", "mul", "min", "max")}


@rule("scatter", *_UPDATES, ignores="indices_are_sorted unique_indices out_sharding")
def _scatter(
  ctx: Context,
  x: ir.Value,
  indices: ir.Value,
  updates: ir.Value,
  *,
  dimension_numbers: lax.ScatterDimensionNumbers,
  mode: lax.GatherScatterMode,
  update_jaxpr: Any = None,
  update_consts: Sequence[Any] = (),
) -> ir.Value:
  """One window after another, so that those that overlap combine in a fixed order."""
  b, numbers, kind = ctx.b, dimension_numbers, _UPDATES.get(ctx.eqn.primitive.name)
  if x.size == 0 or updates.size == 0:
    return x
  window_dims = _with_words(numbers.update_window_dims, ctx.in_avals[2], updates.rank)
  batched = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims))
  dims = [d for d in range(x.rank) if d not in (*numbers.inserted_window_dims, *batched)]
  extents = {d: updates.shape[source] for d, source in zip(dims, window_dims)}
  sizes = [extents.get(d, 1) for d in range(x.rank)]
  placement = _Placement(x.shape, sizes, numbers.scatter_dims_to_operand_dims, batched)

  buffer, table, batch = b.spill(x), b.spill(indices), indices.shape[:-1]
  parts = b.spill(b.transpose(updates, _batch_first(updates.rank, window_dims)))
  with b.loop(math.prod(batch)) as flat:
    at = b.unravel(flat, batch)
    view, inside = placement.window(b, buffer, table, at, dims)
    part = b.load(b.at(parts, *at))
    if kind is not None:
      part = b.apply(kind, b.load(view), part)
    elif update_jaxpr is not None:
      (part,) = folds.elementwise(ctx, update_jaxpr, update_consts)(b.load(view), part)
    # A mask and no branch, so that an index that is garbage only taints what it might update.
    clips = mode == lax.GatherScatterMode.CLIP
    b.store(view, part, None if clips else b.broadcast(inside, part.shape))
  return b.load(buffer)
