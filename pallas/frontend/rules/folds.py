"""Rules that step along a dimension: cumulative operations, and reductions by any function.

A step handles a whole slice at once, so the other dimensions are what gets vectorised.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from smalti.mosaic import ir
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import jaxprs
from smalti.pallas.frontend.lowering import Context, rule
from smalti.pallas.frontend.rules import reductions

# Takes the running totals and then the next elements, and gives the new totals.
Combiner = Callable[..., Sequence[ir.Value]]


def elementwise(ctx: Context, jaxpr: Any, consts: Sequence[Any] = ()) -> Combiner:
  """A jaxpr of scalars as a function of tiles of one shape."""

  def combine(*xs: ir.Value) -> Sequence[ir.Value]:
    function: Callable[..., Any]
    function = functools.partial(jax.core.eval_jaxpr, jaxpr, consts or jaxprs.constants_of(jaxpr))
    for _ in range(xs[0].rank):
      function = jax.vmap(function)
    return ctx.call(function, *xs)

  return combine


def fold(
  b: Builder, xs: Sequence[ir.Value], inits: Sequence[ir.Value], count: int, combine: Combiner
) -> Sequence[ir.Value]:
  """Combines over the first `count` dimensions of `xs`, in row-major order."""
  folded, kept = xs[0].shape[:count], xs[0].shape[count:]
  if xs[0].size == 0:
    return [b.broadcast(init, kept) for init in inits]
  long = [n for n in kept if n != 1]
  xs = [b.reshape(x, (*folded, *long)) for x in xs]
  if not long:  # Scalars are read from memory.
    xs = [b.spill(x) for x in xs]

  def step(i: ir.Value, *totals: ir.Value) -> Sequence[ir.Value]:
    rows = [b.at(x, *b.unravel(i, folded)) for x in xs]
    return combine(*totals, *(b.load(row) if row.is_ref else row for row in rows))

  totals = b.for_(0, math.prod(folded), [b.broadcast(init, long) for init in inits], step)
  return [b.reshape(total, kept) for total in totals]


@rule("reduce", ignores="computation")
def _reduce(
  ctx: Context, *args: ir.Value, jaxpr: Any, dimensions: Sequence[int]
) -> Sequence[ir.Value]:
  xs, inits = args[: len(args) // 2], args[len(args) // 2 :]
  order = [*sorted(dimensions), *(d for d in range(xs[0].rank) if d not in dimensions)]
  xs = tuple(ctx.b.transpose(x, order) for x in xs)
  return fold(ctx.b, xs, inits, len(dimensions), elementwise(ctx, jaxpr))


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(ctx: Context, x: ir.Value, *, axis: int, reverse: bool) -> ir.Value:
  b, n = ctx.b, x.shape[axis]
  if n < 2 or x.size == 0:
    return x
  kind = reductions.KINDS.get(ctx.eqn.primitive.name.removeprefix("cum"))
  buffer = b.spill(reductions.widened(b, x))
  others = [d for d in range(x.rank) if d != axis and x.shape[d] != 1]

  def row(step: ir.Value) -> ir.Value:
    at = b.sub(n - 1, step) if reverse else step
    starts = [at if d == axis else b.index(0) for d in range(x.rank)]
    return b.slice(buffer, starts, [x.shape[d] for d in others], tuple((d, 1) for d in others))

  def step(i: ir.Value, total: ir.Value) -> Sequence[ir.Value]:
    here = row(i)
    operands = total, b.load(here)
    b.store(here, b.apply(kind, *operands) if kind else ctx.call(jnp.logaddexp, *operands)[0])
    return [b.load(here)]

  b.for_(1, n, [b.load(row(b.index(0)))], step)
  return b.convert(b.load(buffer), x.dtype)
