"""Rules for sorting and for the top k, on integer keys that order as the elements do."""

import math
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend.lowering import Context, rule
from smalti.pallas.frontend.rules import reductions

_PASSES_PER_LEVEL = 8  # Vectorised passes over a row that cost as much as one level of merging.


def _key(b: Builder, x: ir.Value, *, canonical: bool) -> ir.Value:
  """Floats go in their total order. `canonical` makes the zeros equal, and puts every NaN last."""
  if not x.dtype.is_float:
    return x
  x = reductions.widened(b, x)
  bits = b.bitcast(x, dtypes.ALL[f"int{x.dtype.bits}"])
  greatest = bits.dtype.limits[1]
  key = b.select(b.apply("lt", bits, 0), b.apply("xor", bits, greatest), bits)
  if not canonical:
    return key
  return b.select(b.apply("ne", x, x), greatest, b.select(b.apply("eq", x, 0), 0, key))


def _precedes(b: Builder, left: Sequence[ir.Value], right: Sequence[ir.Value]) -> ir.Value:
  result = b.const(0, dtypes.BOOL)
  for x, y in reversed(list(zip(left, right))):
    result = b.apply("or", b.apply("lt", x, y), b.all([b.apply("eq", x, y), result]))
  return result


def _argsort(b: Builder, keys: Sequence[ir.Value]) -> ir.Value:
  """The stable order along the last dimension. Each level merges pairs of sorted runs."""
  *rows, n = keys[0].shape
  levels = (n - 1).bit_length()
  wide = reductions.place_type(n)
  order, sources = b.alloc(keys[0].shape, wide), [b.spill(key) for key in keys]
  with b.loop(math.prod(rows)) as flat:
    at = b.unravel(flat, rows)
    columns = [*(b.load(b.at(source, *at)) for source in sources), b.iota((n,), 0, wide)]
    # Levels go from one half to the other. The spare element is read when a run is used up.
    halves = [b.alloc((2, n + 1), column.dtype) for column in columns]
    for half, column in zip(halves, columns):
      b.store(b.slice(half, [0, n], (2, 1)), b.const(0, column.dtype, (2, 1)))
      b.store(b.slice_dim(b.at(half, 0), 0, 0, n), column)
    with b.loop(levels) as level:
      old, width = b.apply("and", level, 1), b.apply("shl", 1, level)
      _merge_runs(
        b, [b.at(h, old) for h in halves], [b.at(h, b.sub(1, old)) for h in halves], width
      )
    b.store(b.at(order, *at), b.load(b.slice_dim(b.at(halves[-1], levels % 2), 0, 0, n)))
  return b.load(order)


def _merge_runs(
  b: Builder, sources: Sequence[ir.Value], targets: Sequence[ir.Value], width: ir.Value
) -> None:
  """All columns move together, and all but the last are compared."""
  n, both = sources[0].shape[0] - 1, b.mul(width, 2)

  def step(k: ir.Value, i: ir.Value, j: ir.Value) -> list[ir.Value]:
    first = b.apply("and", k, b.apply("neg", both))
    middle, end = (b.apply("min", b.add(first, size), n) for size in (width, both))
    fresh = b.apply("eq", k, first)
    i, j = b.select(fresh, first, i), b.select(fresh, middle, j)
    left, right = ([b.load(b.at(source, head)) for source in sources] for head in (i, j))
    wins = b.apply("or", b.apply("ge", i, middle), _precedes(b, right[:-1], left[:-1]))
    from_right = b.all([b.apply("lt", j, end), wins])
    for target, x, y in zip(targets, left, right):
      b.store(b.at(target, k), b.select(from_right, y, x))
    moved = b.index(from_right)
    return [b.add(i, b.sub(1, moved)), b.add(j, moved)]

  b.for_(0, n, [b.index(0), b.index(0)], step)


def _greatest(b: Builder, key: ir.Value, k: int) -> ir.Value:
  """Where the `k` greatest keys lie along the last dimension; of equal ones, the first."""
  *rows, n = key.shape
  if k > _PASSES_PER_LEVEL * n.bit_length():
    return b.slice_dim(_argsort(b, [b.apply("not", key)]), len(rows), 0, k)
  wide = reductions.place_type(n)
  key, places, last = b.load(b.spill(key)), b.iota(key.shape, len(rows), wide), [len(rows)]
  lowest, highest = key.dtype.limits
  found = b.alloc((k, *rows), wide)

  def spread(x: ir.Value) -> ir.Value:
    return b.broadcast(x, key.shape, range(len(rows)))

  def step(i: ir.Value, best: ir.Value, place: ir.Value) -> list[ir.Value]:
    left = _precedes(b, [key, spread(place)], [spread(best), places])
    best = b.reduce("max", b.select(left, key, lowest), last)
    hits = b.all([left, b.apply("eq", key, spread(best))])
    place = b.reduce("min", b.select(hits, places, n - 1), last)
    b.store(b.at(found, i), place)
    return [best, place]

  b.for_(0, k, [b.const(highest, key.dtype, rows), b.const(-1, wide, rows)], step)
  return b.transpose(b.load(found), [*range(1, key.rank), 0])


def _to_last(b: Builder, x: ir.Value, axis: int) -> ir.Value:
  return b.transpose(x, [*(d for d in range(x.rank) if d != axis), axis])


def _from_last(b: Builder, x: ir.Value, axis: int) -> ir.Value:
  return b.transpose(x, [*range(axis), x.rank - 1, *range(axis, x.rank - 1)])


def _take(b: Builder, x: ir.Value, places: ir.Value, axis: int) -> ir.Value:
  shape = (*places.shape, *x.shape[places.rank :])
  places = b.broadcast(places, shape, range(places.rank))
  wide = reductions.place_type(max(shape))
  indices = [places if d == axis else b.iota(shape, d, wide) for d in range(x.rank)]
  return b.gather(b.spill(x), indices, shape)


@rule("sort", ignores="is_stable")
def _sort(ctx: Context, *xs: ir.Value, dimension: int, num_keys: int) -> Sequence[ir.Value]:
  b = ctx.b
  if xs[0].size == 0 or xs[0].shape[dimension] == 1:
    return xs
  keys = [_to_last(b, _key(b, x, canonical=True), dimension) for x in xs[:num_keys]]
  order = _from_last(b, _argsort(b, keys), dimension)
  return [_take(b, x, order, dimension) for x in xs]


def _extremes(ctx: Context, x: ir.Value, axis: int, *, greatest: bool) -> list[ir.Value]:
  b, shape, axis = ctx.b, ctx.out.shape, axis % x.rank
  if 0 in shape:
    return [b.const(0, x.dtype, shape), b.const(0, dtypes.I32, shape)]
  key = _to_last(b, _key(b, x, canonical=False), axis)
  places = _from_last(b, _greatest(b, key if greatest else b.apply("not", key), shape[axis]), axis)
  return [_take(b, x, places, axis), b.convert(places, dtypes.I32)]


@rule("top_k", ignores="k is_stable")
def _top_k(ctx: Context, x: ir.Value, *, axis: int) -> list[ir.Value]:
  return _extremes(ctx, x, axis, greatest=True)


@rule("approx_top_k", ignores="k aggregate_to_topk recall_target reduction_input_size_override")
def _approx_top_k(
  ctx: Context, x: ir.Value, *, reduction_dimension: int, is_max_k: bool
) -> list[ir.Value]:
  """Exact, which meets any target of recall."""
  return _extremes(ctx, x, reduction_dimension, greatest=is_max_k)
