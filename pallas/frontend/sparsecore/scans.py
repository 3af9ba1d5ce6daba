"""Rules that work across the lanes of a vector: scans, counts and sorts."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend.lowering import Context, rule, traced


def scan(b: Builder, kind: str, x: ir.Value) -> ir.Value:
  """Each element combined with all before it in its row, from left to right."""
  buffer, rows = b.spill(x), x.shape[:-1]
  with b.loop(math.prod(rows)) as flat:
    row = b.at(buffer, *b.unravel(flat, rows))

    def step(lane: ir.Value, total: ir.Value) -> list[ir.Value]:
      total = b.apply(kind, total, b.load(b.at(row, lane)))
      b.store(b.at(row, lane), total)
      return [total]

    b.for_(1, x.shape[-1], [b.load(b.at(row, 0))], step)
  return b.load(buffer)


@rule("masked_cumsum")
def _cumsum(ctx: Context, x: ir.Value, mask: ir.Value) -> ir.Value:
  return scan(ctx.b, "add", ctx.b.select(mask, x, 0))


@rule("masked_cummax", "masked_cummin")
def _cumulative_extreme(ctx: Context, x: ir.Value, mask: ir.Value) -> ir.Value:
  """The lanes before the first that is set pass through."""
  b, kind = ctx.b, ctx.eqn.primitive.name.removeprefix("masked_cum")
  extremes = scan(b, kind, b.select(mask, x, ops.identity(kind, x.dtype)))
  return extremes if mask.known == 1 else b.select(scan(b, "or", mask), extremes, x)


@traced("scan_count")
def _scan_count(x: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
  """A lane that is not set counts 1, and is no last occurrence."""
  lanes = jnp.arange(x.shape[-1], dtype=jnp.int32)
  bits = jnp.where(mask, lax.bitcast_convert_type(x, jnp.int32), 0)
  # Whether the lane of the row duplicates that of the column.
  same = (bits[..., :, None] == bits[..., None, :]) & mask[..., :, None] & mask[..., None, :]
  earlier = (same & (lanes[:, None] < lanes)).sum(-2, dtype=jnp.int32)
  return earlier + 1, mask & ~(same & (lanes[:, None] > lanes)).any(-2)


@traced("masked_sort")
def _sort(
  keys: jax.Array, values: jax.Array, *mask: jax.Array, descending: bool
) -> tuple[jax.Array, ...]:
  """It is stable in both directions, and the lanes that are not set go last, in their order."""
  rank = keys
  if descending:
    rank = -keys if jnp.issubdtype(keys.dtype, jnp.floating) else ~keys
  order = (~mask[0], jnp.where(mask[0], rank, 0)) if mask else (rank,)
  return tuple(lax.sort((*order, keys, values, *mask), num_keys=len(order))[len(order) :])


@rule("all_reduce_population_count", ignores="reduce")
def _population_count(ctx: Context, mask: ir.Value) -> ir.Value:
  count = ctx.b.reduce("add", ctx.b.convert(mask, dtypes.I32), [0])
  count.bounds = count.bounds or (0, mask.size)
  return ctx.b.broadcast(count, ctx.out.shape)


@rule("all_reduce_ffs", ignores="reduce")
def _find_first_set(ctx: Context, mask: ir.Value) -> ir.Value:
  b = ctx.b
  first = b.reduce("min", b.select(mask, b.iota(mask.shape, 0), mask.size), [0])
  return b.broadcast(first, ctx.out.shape)
