"""Rules for the operations to which Triton gives a meaning other than `jax.lax`'s."""

import functools
from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import lowering, refs
from smalti.pallas.frontend.gpu import conversions, values
from smalti.pallas.frontend.lowering import Context, Lowered
from smalti.pallas.frontend.rules import arith, atomics, reductions
from smalti.pallas.frontend.semantics import Target

rule = functools.partial(lowering.rule, dialect=Target.TRITON)

rule("div", "rem")(arith.divide)
rule("neg")(arith.subtract_from_zero)
rule(*values.SHIFTS)(values.shift)


@rule("convert_element_type", ignores="new_dtype weak_type sharding")
def _convert(ctx: Context, x: ir.Value) -> ir.Value:
  return conversions.convert(ctx.b, x, ctx.out.dtype)


@rule("addupdate")
def _addupdate(ctx: Context, ref: refs.Ref, x: ir.Value, *leaves: Lowered, tree: Any) -> list[Any]:
  atomics.update(ctx.b, ctx.window(ref, tree.unflatten(leaves)), "add", x)
  return []


# The least and the greatest pass over NaN, unless there is nothing else.


def _extreme(b: Builder, kind: str, x: ir.Value, y: ir.Value) -> ir.Value:
  if not x.dtype.is_float:
    return b.apply(kind, x, y)
  beats = b.apply("gt" if kind == "max" else "lt", x, y)
  return b.select(b.apply("or", beats, b.apply("ne", y, y)), x, y)


@rule("min", "max")
def _min_or_max(ctx: Context, x: ir.Value, y: ir.Value) -> ir.Value:
  return _extreme(ctx.b, ctx.eqn.primitive.name, x, y)


@rule("clamp")
def _clamp(ctx: Context, low: ir.Value, x: ir.Value, high: ir.Value) -> ir.Value:
  return _extreme(ctx.b, "min", _extreme(ctx.b, "max", x, low), high)


def _reduced(b: Builder, kind: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
  """In the order of the bits, the identity of either reduction is a NaN."""
  key = atomics.in_total_order(b, b.bitcast(x, dtypes.ALL[f"int{x.dtype.bits}"]))
  best = b.reduce(kind, b.select(b.apply("ne", x, x), ops.identity(kind, key.dtype), key), axes)
  return b.bitcast(atomics.in_total_order(b, best), x.dtype)


@rule("reduce_min", "reduce_max", ignores="out_sharding")
def _reduce(ctx: Context, x: ir.Value, *, axes: Sequence[int]) -> ir.Value:
  if not (x.dtype.is_float and x.size):
    return ctx.lower_commonly(x)
  b, kind = ctx.b, ctx.eqn.primitive.name.removeprefix("reduce_")
  return b.convert(_reduced(b, kind, reductions.widened(b, x), axes), x.dtype)


@rule("argmin", "argmax", ignores="index_dtype")
def _arg_extreme(ctx: Context, x: ir.Value, *, axes: Sequence[int]) -> ir.Value:
  """A NaN ties with whatever it meets, and the lower index wins a tie.

  So a NaN before the extreme number wins or loses by the order in which threads combine them.
  """
  if not x.dtype.is_float:
    return ctx.lower_commonly(x)
  b, (axis,), x = ctx.b, axes, reductions.widened(ctx.b, x)
  n = x.shape[axis]

  def first(hit: ir.Value) -> ir.Value:
    return b.reduce("min", b.select(hit, b.iota(x.shape, axis, reductions.place_type(n)), n), axes)

  best = _reduced(b, ctx.eqn.primitive.name.removeprefix("arg"), x, axes)
  others = [d for d in range(x.rank) if d != axis]
  place = first(b.apply("eq", x, b.broadcast(best, x.shape, others)))
  place = b.select(b.apply("ne", best, best), 0, place)
  undefined = b.apply("lt", first(b.apply("ne", x, x)), place)
  return arith.poison_where(b, undefined, b.convert(place, ctx.out.dtype))
