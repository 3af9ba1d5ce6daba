"""Rules that allocate, load and store."""

from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.pallas.frontend import arguments, copies, names, refs
from smalti.pallas.frontend.lowering import Context, Lowered, rule
from smalti.pallas.frontend.refs import clipped, transforms
from smalti.pallas.frontend.scratch import allocate, free_scope
from smalti.pallas.frontend.semantics import Target


@rule("get")
def get(ctx: Context, ref: refs.Ref, *leaves: Lowered, tree: Any) -> ir.Value:
  return ctx.window(ref, tree.unflatten(leaves)).load(ctx.b)


def store(ctx: Context, ref: refs.Ref, x: ir.Value, *leaves: Lowered, tree: Any) -> list[Any]:
  ctx.window(ref, tree.unflatten(leaves)).store(ctx.b, x)
  return []


@rule("swap")
def _swap(ctx: Context, ref: refs.Ref, x: ir.Value, *leaves: Lowered, tree: Any) -> ir.Value:
  target = ctx.window(ref, tree.unflatten(leaves))
  old = target.load(ctx.b)
  target.store(ctx.b, x)
  return old


@rule("addupdate")
def _addupdate(ctx: Context, ref: refs.Ref, x: ir.Value, *leaves: Lowered, tree: Any) -> list[Any]:
  copies.accumulate(ctx.b, ctx.window(ref, tree.unflatten(leaves)), x)
  return []


@rule("masked_load", ignores="cache_modifier eviction_policy is_volatile")
def _masked_load(ctx: Context, *leaves: Lowered, args_tree: Any) -> ir.Value:
  ref, applied, mask, other = args_tree.unflatten(leaves)
  b, source = ctx.b, transforms.masked_window(ctx, ref, applied)
  chosen = arguments.mask(b, mask, source.shape)
  undefined = b.const(ctx.semantics.fill.of(source.dtype), source.dtype)
  if other is None:
    chosen, other = None if ctx.semantics.clamps else chosen, undefined
  else:
    other = b.convert(arguments.broadcast(b, "other", other, source.shape), source.dtype)
    if ctx.semantics.target is Target.TRITON:  # JAX masks what an edge block has beyond its array.
      chosen = b.all([*filter(None, [chosen]), clipped.is_in_array(b, source)])
  x = copies.masked_load(b, source, chosen, other)
  if isinstance(source, clipped.Clipped) and source.boundary.made_by(ops.View, ops.Regroup):
    x = b.select(
      source.is_inside(b), x, b.select(chosen, undefined, other) if chosen else undefined
    )
  return x


@rule("masked_swap", ignores="eviction_policy")
def _masked_swap(ctx: Context, *leaves: Lowered, args_tree: Any) -> ir.Value:
  ref, applied, x, mask = args_tree.unflatten(leaves)
  b, target = ctx.b, transforms.masked_window(ctx, ref, applied)
  mask = arguments.mask(b, mask, target.shape)
  old = copies.masked_load(b, target, mask, x)
  target.store(b, b.broadcast(x, old.shape), mask)
  return old


@rule("run_scoped", ignores="ref_transforms", assumes={"collective_axes": ()})
def _run_scoped(ctx: Context, *consts: Lowered, jaxpr: Any) -> Sequence[Lowered]:
  count = len(jaxpr.constvars) + len(jaxpr.invars) - len(consts)
  scoped = list(zip(jaxpr.invars, names.of_refs(jaxpr)))[len(jaxpr.invars) - count :]
  made = [allocate(ctx.b, v.aval, name) for v, name in scoped]
  results = ctx.lower(jaxpr, *consts, *made)
  free_scope(ctx.b, made)
  return results


@rule("multiple_of")
def _multiple_of(ctx: Context, x: ir.Value, *, values: tuple[int, ...]) -> ir.Value:
  claimed = ctx.b.value(ops.Annotate(x, multiple_of=values), x.type)
  claimed.bounds = x.bounds
  return claimed
