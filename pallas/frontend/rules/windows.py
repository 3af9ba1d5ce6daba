"""Rules that pad and rotate tiles, and that slide windows over them."""

import math
from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.pallas.frontend import arguments
from smalti.pallas.frontend import precision as precisions
from smalti.pallas.frontend.lowering import Context, rule
from smalti.pallas.frontend.rules import dot, folds, reductions

Sizes = Sequence[int]
Padding = Sequence[tuple[int, int]]

# The parameters that place the windows.
GEOMETRY = "window_dimensions window_strides padding base_dilation window_dilation"


def pad(b: Builder, x: ir.Value, fill: ir.Value, config: Sequence[Sizes]) -> ir.Value:
  """Each dimension gets (low, high, interior) elements of `fill`. Negative edges cut."""
  if not any(map(any, config)):
    return x
  config = [*config, *[(0, 0, 0)] * (x.rank - len(config))]
  shape, firsts, counts, starts = [], [], [], []
  for n, (low, high, interior) in zip(x.shape, config):
    step = int(interior) + 1
    first, cut = max(0, -(int(low) // step)), max(0, -(int(high) // step))
    shape.append(int(low + max(0, (n - 1) * step + 1) + high))
    firsts.append(first)
    counts.append(max(0, n - first - cut))
    starts.append(int(low) + first * step)
  buffer = b.spill(b.broadcast(fill, shape))
  if all(counts):
    axes = tuple((d, int(interior) + 1) for d, (_, _, interior) in enumerate(config))
    b.store(b.slice(buffer, starts, counts, axes), b.slice(x, firsts, counts))
  return b.load(buffer)


@rule("pad")
def _pad(ctx: Context, x: ir.Value, fill: ir.Value, *, padding_config: Any) -> ir.Value:
  return pad(ctx.b, x, fill, padding_config)


@rule("roll")
def _roll(
  ctx: Context,
  x: ir.Value,
  shift: ir.Value,
  *,
  axis: int,
  stride: int | None,
  stride_axis: int | None,
) -> ir.Value:
  b, n = ctx.b, x.shape[axis]
  arguments.require_scalars(b, shift=shift)
  if x.size == 0:
    return x
  if shift.known is not None and not stride:
    cut = -shift.known % n
    return b.concatenate([b.slice_dim(x, axis, cut, n - cut), b.slice_dim(x, axis, 0, cut)], axis)

  # Every rotation is a window of two copies laid end to end.
  twice = b.concatenate([x, x], axis)

  def rotated(rows: ir.Value, amount: ir.Value) -> ir.Value:
    start = b.apply("rem", b.sub(n, b.apply("rem", amount, n)), n)
    return b.slice_dim(rows, axis, start, n)

  if not stride or stride_axis is None:
    return rotated(twice, b.index(shift))
  out = b.alloc(x.shape, x.dtype)
  with b.loop(x.shape[stride_axis]) as i:
    row = rotated(b.slice_dim(twice, stride_axis, i, 1), b.add(b.index(shift), b.mul(i, stride)))
    b.store(b.slice_dim(out, stride_axis, i, 1), row)
  return b.load(out)


def windows(
  b: Builder,
  x: ir.Value,
  fill: ir.Value,
  *,
  window_dimensions: Sizes,
  window_strides: Sizes,
  padding: Padding,
  base_dilation: Sizes | None = None,
  window_dilation: Sizes | None = None,
) -> ir.Value:
  """`[*position in the window, *position of the window]`, as a view of the padded `x`."""
  ones = [1] * x.rank
  config = [(*edges, n - 1) for edges, n in zip(padding, base_dilation or ones)]
  padded, inner = pad(b, x, fill, config), window_dilation or ones
  counts = [
    max(0, (n - (size - 1) * gap - 1) // stride + 1)
    for n, size, gap, stride in zip(padded.shape, window_dimensions, inner, window_strides)
  ]
  shape = [int(n) for n in (*window_dimensions, *counts)]
  if 0 in shape:
    return b.broadcast(fill, shape)
  axes = tuple((d, int(n)) for steps in (inner, window_strides) for d, n in enumerate(steps))
  return b.slice(b.load(b.spill(padded)), [0] * x.rank, shape, axes)


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min", takes=GEOMETRY)
def _reduce_window_natively(ctx: Context, x: ir.Value, **geometry: Any) -> ir.Value:
  b, wide = ctx.b, reductions.widened(ctx.b, x)
  kind = reductions.KINDS[ctx.eqn.primitive.name.removeprefix("reduce_window_")]
  fill = b.const(ops.identity(kind, wide.dtype), wide.dtype)
  return b.convert(b.reduce(kind, windows(b, wide, fill, **geometry), range(x.rank)), x.dtype)


@rule("reduce_window", takes=GEOMETRY)
def _reduce_window(
  ctx: Context, *args: ir.Value, jaxpr: Any, consts: Any, **geometry: Any
) -> Sequence[ir.Value]:
  xs, inits = args[: len(args) // 2], args[len(args) // 2 :]
  views = [windows(ctx.b, x, init, **geometry) for x, init in zip(xs, inits)]
  return folds.fold(ctx.b, views, inits, xs[0].rank, folds.elementwise(ctx, jaxpr, consts))


@rule("select_and_scatter_add", takes="window_dimensions window_strides padding")
def _select_and_scatter_add(
  ctx: Context, source: ir.Value, x: ir.Value, *, select_prim: Any, **geometry: Any
) -> ir.Value:
  """The gradient of pooling: each window hands its value to its first extreme element."""
  b, rank, sizes = ctx.b, x.rank, geometry["window_dimensions"]
  if source.size == 0:
    return b.const(0, x.dtype, x.shape)
  x, source = reductions.widened(b, x), reductions.widened(b, source)
  kind, keeps = ("max", "ge") if select_prim.name == "ge" else ("min", "le")
  worst = b.const(ops.identity(kind, x.dtype), x.dtype)
  candidates = windows(b, x, worst, **geometry)
  places = b.ravel([b.iota(candidates.shape, d) for d in range(rank)], sizes)

  def choose(best: ir.Value, at: ir.Value, other: ir.Value, place: ir.Value) -> list[ir.Value]:
    stays = b.apply(keeps, best, other)
    return [b.select(stays, best, other), b.select(stays, at, place)]

  _, winners = folds.fold(b, [candidates, places], [worst, b.const(0, places.dtype)], rank, choose)
  lows = [int(low) for low, _ in geometry["padding"]]
  shape = [int(n + sum(edges)) for n, edges in zip(x.shape, geometry["padding"])]
  zero = b.const(0, source.dtype)
  total, axes = b.spill(b.broadcast(zero, shape)), tuple(enumerate(geometry["window_strides"]))
  with b.loop(math.prod(sizes)) as place:
    targets = b.slice(total, b.unravel(place, sizes), source.shape, axes)
    won = b.apply("eq", winners, b.convert(place, winners.dtype))
    b.store(targets, b.add(b.load(targets), b.select(won, source, zero)))
  unpadding = [(-low, n + low - padded, 0) for low, n, padded in zip(lows, x.shape, shape)]
  return b.convert(pad(b, b.load(total), zero, unpadding), ctx.out.dtype)


def _split(b: Builder, x: ir.Value, dim: int, groups: int) -> ir.Value:
  return b.reshape(x, (*x.shape[:dim], groups, x.shape[dim] // groups, *x.shape[dim + 1 :]))


@rule("conv_general_dilated", "conv", ignores="preferred_element_type out_sharding")
def _convolution(
  ctx: Context,
  lhs: ir.Value,
  rhs: ir.Value,
  addend: ir.Value | None = None,
  *,
  dimension_numbers: Any,
  window_strides: Sizes,
  padding: Padding,
  lhs_dilation: Sizes,
  rhs_dilation: Sizes,
  feature_group_count: int,
  batch_group_count: int,
  precision: Any = None,
  window_reversal: Sequence[bool] | None = None,
) -> ir.Value:
  """One matrix product for each group, of the windows of `lhs` with the filters."""
  b, out = ctx.b, ctx.out
  if 0 in (lhs.size, rhs.size, *out.shape):
    return addend or b.const(0, out.dtype, out.shape)
  lhs_spec, rhs_spec, out_spec = dimension_numbers
  lhs, rhs = b.transpose(lhs, lhs_spec), b.transpose(rhs, rhs_spec)
  rank, groups = lhs.rank, feature_group_count * batch_group_count
  flipped = [False, False, *(window_reversal or [False] * (rank - 2))]
  corner: list[Index] = [(n - 1) * flip for n, flip in zip(rhs.shape, flipped)]
  rhs = b.slice(rhs, corner, rhs.shape, tuple((d, (-1) ** flip) for d, flip in enumerate(flipped)))

  patches = windows(
    b,
    lhs,
    b.const(0, lhs.dtype),
    window_dimensions=(1, 1, *rhs.shape[2:]),
    window_strides=(1, 1, *window_strides),
    padding=((0, 0), (0, 0), *padding),
    base_dilation=(1, 1, *lhs_dilation),
    window_dilation=(1, 1, *rhs_dilation),
  )
  patches = _split(b, _split(b, patches, rank + 1, feature_group_count), rank, batch_group_count)
  batch_group, batch, feature_group, feature, *places = range(rank, patches.rank)
  left = b.transpose(patches, [batch_group, feature_group, batch, *places, *range(rank), feature])
  right = b.transpose(_split(b, rhs, 0, groups), [0, *range(3, rank + 1), 2, 1])
  depth, filters = math.prod(rhs.shape[1:]), rhs.shape[0] // groups
  product = precisions.dot(
    b,
    ctx.semantics,
    b.reshape(left, (groups, left.size // (groups * depth), depth)),
    b.reshape(right, (groups, depth, filters)),
    dot.accumulator_type(lhs.dtype, rhs.dtype, out.dtype),
    precision,
  )

  ordered = [out.shape[d] for d in out_spec]
  product = b.reshape(product, (groups, ordered[0], *ordered[2:], filters))
  product = b.reshape(b.transpose(product, [1, 0, rank, *range(2, rank)]), ordered)
  product = b.transpose(product, [out_spec.index(d) for d in range(rank)])
  if addend is not None:
    product = b.add(product, b.convert(addend, product.dtype))
  return b.convert(product, out.dtype)
