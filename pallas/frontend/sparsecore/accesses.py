"""Rules for a vector subcore's loads and stores: indexed, compressed, expanded and adding."""

from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat.sparsecore import IndexedAccess
from smalti.pallas.frontend import copies, refs
from smalti.pallas.frontend.lowering import Context, Lowered, rule
from smalti.pallas.frontend.rules import atomics
from smalti.pallas.frontend.sparsecore import scans


def _undefined(b: Builder, dtype: dtypes.DType) -> ir.Value:
  """New memory is poison, and the sanitizer follows what is read from it."""
  return b.load(b.alloc((), dtype, "a lane that the mask leaves out", ir.Space.SMEM))


def _gather(
  b: Builder, ref: refs.Ref, indices: Sequence[ir.Value], mask: ir.Value | None
) -> ir.Value:
  shape = indices[0].shape
  if mask is None:
    return ref.gather(b, indices, shape)
  harmless = [b.select(mask, index, 0) for index in indices]
  lanes = refs.Mapped(ref, shape, shape, lambda *_: harmless)  # It is only ever loaded whole.
  return copies.masked_load(b, lanes, mask, _undefined(b, ref.dtype))


def _scatter(
  b: Builder,
  ref: refs.Ref,
  indices: Sequence[ir.Value],
  x: ir.Value,
  mask: ir.Value | None,
  add: bool,
) -> None:
  """Lane by lane: of several with one index, each adds, or the last stays."""
  if not add:
    ref.scatter(b, indices, x, mask)
    return
  values, chosen, *places = (v and b.spill(v) for v in (x, mask, *indices))
  with b.loop(x.size) as flat:

    def lane(spilled: Any) -> ir.Value:
      return b.load(b.at(spilled, *b.unravel(flat, x.shape)))

    with b.when(lane(chosen) if chosen else b.const(1, dtypes.BOOL)):
      atomics.update(b, ref.index(b, list(map(lane, places))), "add", lane(values))


def _packed_places(b: Builder, mask: ir.Value) -> list[ir.Value]:
  """Where each lane of `mask` lies once those that are not set are squeezed out of each row."""
  ones = b.convert(mask, dtypes.I32)
  before = b.sub(scans.scan(b, "add", ones), ones)
  before.bounds = 0, mask.shape[-1] - 1
  return [*(b.iota(mask.shape, d) for d in range(mask.rank - 1)), before]


@rule("sc_gather")
def _load_gather(ctx: Context, *leaves: Lowered, tree: Any) -> ir.Value:
  load = IndexedAccess.of(tree, leaves)
  return _gather(ctx.b, ctx.window(load.ref, load.transforms), load.indices, load.mask)


@rule("sc_scatter")
def _store_scatter(ctx: Context, *leaves: Lowered, tree: Any, add: bool) -> list[Any]:
  store = IndexedAccess.of(tree, leaves)
  ref = ctx.window(store.ref, store.transforms)
  _scatter(ctx.b, ref, store.indices, store.value, store.mask, add)
  return []


@rule("sc_load")
def _load_expanded(ctx: Context, ref: refs.Ref, *rest: Any, tree: Any, has_mask: bool) -> ir.Value:
  leaves, mask = (rest[:-1], rest[-1]) if has_mask else (rest, None)
  b, source = ctx.b, ctx.window(ref, tree.unflatten(leaves))
  if mask is None:
    return source.load(b)
  if not mask.rank:
    return b.select(mask, source.load(b), _undefined(b, source.dtype))
  return _gather(b, source, _packed_places(b, mask), mask)


@rule("sc_swap", ignores="compress")
def _store_compressed(
  ctx: Context, ref: refs.Ref, x: ir.Value, *rest: Any, tree: Any, has_mask: bool, add: bool
) -> ir.Value:
  """One that has a mask compresses. No function of JAX's passes on what the ref held."""
  leaves, mask = (rest[:-1], rest[-1]) if has_mask else (rest, None)
  b, target = ctx.b, ctx.window(ref, tree.unflatten(leaves))
  if mask is not None and mask.rank:
    _scatter(b, target, _packed_places(b, mask), x, mask, add)
  elif add:
    atomics.update(b, target, "add", x, mask)
  else:
    target.store(b, x, mask)
  return b.const(ctx.semantics.fill.of(x.dtype), x.dtype, x.shape)
