"""Rules for primitives that move elements.

A key's words are trailing dimensions that JAX's parameters do not mention, and that stay put.
"""

import itertools
from collections.abc import Sequence
from typing import TypeVar

from smalti.mosaic import ir
from smalti.mosaic.ir.builder import Index
from smalti.pallas.frontend import avals
from smalti.pallas.frontend.lowering import Context, rule
from smalti.pallas.frontend.rules import reductions

_T = TypeVar("_T")


@rule("iota", ignores="dtype shape sharding")
def _iota(ctx: Context, *, dimension: int) -> ir.Value:
  out = ctx.out
  is_wide = out.dtype.is_integer and out.dtype.bits >= 32
  counted_in = out.dtype if is_wide else reductions.place_type(out.shape[dimension])
  return ctx.b.convert(ctx.b.iota(out.shape, dimension, counted_in), out.dtype)


@rule("broadcast_in_dim", ignores="sharding")
def _broadcast_in_dim(
  ctx: Context, x: ir.Value, *, broadcast_dimensions: Sequence[int], shape: ir.Shape
) -> ir.Value:
  out = ctx.out
  return ctx.b.broadcast(x, out.shape, [*broadcast_dimensions, *range(len(shape), len(out.shape))])


@rule("broadcast_to", ignores="shape")
def _broadcast_to(ctx: Context, x: ir.Value) -> ir.Value:
  return ctx.b.broadcast(x, ctx.out.shape)


@rule("transpose")
def _transpose(ctx: Context, x: ir.Value, *, permutation: Sequence[int]) -> ir.Value:
  return ctx.b.transpose(x, [*permutation, *range(len(permutation), x.rank)])


@rule("reshape", ignores="new_sizes sharding")
def _reshape(ctx: Context, x: ir.Value, *, dimensions: Sequence[int] | None) -> ir.Value:
  ordered = x if dimensions is None else _transpose(ctx, x, permutation=dimensions)
  return ctx.b.reshape(ordered, ctx.out.shape)


@rule("squeeze", ignores="dimensions")
def _squeeze(ctx: Context, x: ir.Value) -> ir.Value:
  return ctx.b.reshape(x, ctx.out.shape)


def _padded(values: Sequence[_T], rank: int, fill: _T) -> list[_T]:
  return [*values, *[fill] * (rank - len(values))]


@rule("slice", ignores="limit_indices")
def _slice(
  ctx: Context,
  x: ir.Value,
  *,
  start_indices: Sequence[int],
  strides: Sequence[int] | None,
) -> ir.Value:
  axes = tuple(enumerate(_padded(strides or (), x.rank, 1)))
  return ctx.b.slice(x, _padded(start_indices, x.rank, 0), ctx.out.shape, axes)


@rule("rev")
def _rev(ctx: Context, x: ir.Value, *, dimensions: Sequence[int]) -> ir.Value:
  starts = [n - 1 if d in dimensions else 0 for d, n in enumerate(x.shape)]
  axes = tuple((d, -1 if d in dimensions else 1) for d in range(x.rank))
  return ctx.b.slice(x, starts, x.shape, axes)


def _clamped(ctx: Context, starts: Sequence[ir.Value], x: ir.Value, part: ir.Shape) -> list[Index]:
  clamped: list[Index] = [
    ctx.b.clamp(start, 0, min(n - size, start.dtype.limits[1]))
    for start, n, size in zip(starts, x.shape, part)
  ]
  return _padded(clamped, x.rank, 0)


@rule("dynamic_slice", ignores="slice_sizes")
def _dynamic_slice(ctx: Context, x: ir.Value, *starts: ir.Value) -> ir.Value:
  return ctx.b.slice(x, _clamped(ctx, starts, x, ctx.out.shape), ctx.out.shape)


@rule("dynamic_update_slice")
def _dynamic_update_slice(ctx: Context, x: ir.Value, part: ir.Value, *starts: ir.Value) -> ir.Value:
  b, buffer = ctx.b, ctx.b.spill(x)
  b.store(b.slice(buffer, _clamped(ctx, starts, x, part.shape), part.shape), part)
  return b.load(buffer)


@rule("concatenate")
def _concatenate(ctx: Context, *xs: ir.Value, dimension: int) -> ir.Value:
  return ctx.b.concatenate(xs, dimension)


@rule("stack")
def _stack(ctx: Context, *xs: ir.Value, axis: int) -> ir.Value:
  shape = (*xs[0].shape[:axis], 1, *xs[0].shape[axis:])
  return ctx.b.concatenate([ctx.b.reshape(x, shape) for x in xs], axis)


@rule("split")
def _split(ctx: Context, x: ir.Value, *, sizes: Sequence[int], axis: int) -> list[ir.Value]:
  starts = itertools.accumulate(sizes, initial=0)
  return [ctx.b.slice_dim(x, axis, int(start), int(size)) for start, size in zip(starts, sizes)]


@rule("unstack")
def _unstack(ctx: Context, x: ir.Value, *, axis: int) -> list[ir.Value]:
  shapes = [avals.tile_type(aval).shape for aval in ctx.out_avals]
  return [ctx.b.reshape(ctx.b.slice_dim(x, axis, i, 1), shape) for i, shape in enumerate(shapes)]


@rule("tile")
def _tile(ctx: Context, x: ir.Value, *, reps: Sequence[int]) -> ir.Value:
  spread = [n for pair in zip(_padded(reps, x.rank, 1), x.shape) for n in pair]
  return ctx.b.reshape(ctx.b.broadcast(x, spread, range(1, 2 * x.rank, 2)), ctx.out.shape)
