"""Applies JAX's ref transforms, whose leaves have been lowered, to a lowered ref."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import indexing, sparsecore, unions
from smalti.pallas.frontend import arguments, avals, nesting, parameters, refs
from smalti.pallas.frontend.refs import indexers, packed_refs, shared

if TYPE_CHECKING:
  from smalti.pallas.frontend.lowering import Context


def _span(b: Builder, piece: Any) -> refs.Span:
  arguments.require_scalars(b, start=piece.start, size=piece.size)
  # What is static may be a NumPy integer, or a concrete array.
  start = piece.start if isinstance(piece.start, ir.Value) else int(piece.start)
  if not isinstance(piece.size, ir.Value):
    if piece.size < 0:
      raise ValueError(f"The slice at {b.loc} has the negative size {piece.size}.")
    return refs.Span(start, int(piece.size), int(piece.stride))
  claim = piece.size.made_by(ops.Annotate)
  granule = max(claim.multiple_of, default=1) if claim else 1
  return refs.Span(start, refs.as_index(b, piece.size), int(piece.stride), granule)


def lower_index(ctx: Context, index: Any) -> refs.Indexer:
  if isinstance(index, sparsecore.Indices):
    raise avals.Unsupported("`Indices` can only list the rows of a copy on a SparseCore")
  if is_ref(index):
    indices = resolve(ctx, index)
    if indices.sizes != indices.shape:
      raise avals.Unsupported("a ref of indices must have a static size")
    return indices.load(ctx.b)
  return _span(ctx.b, index) if isinstance(index, indexing.Slice) else index


def _index(ctx: Context, ref: refs.Ref, indexer: Any) -> refs.Ref:
  return indexers.index(ctx.b, ref, [lower_index(ctx, i) for i in indexer.indices], ctx.semantics)


def masked_window(ctx: Context, ref: Any, applied: Sequence[Any] | None) -> refs.Ref:
  """As `Context.window`, for a load or store that takes a mask."""
  if not (ctx.semantics.clamps and applied and isinstance(applied[-1], indexing.NDIndexer)):
    return ctx.window(ref, applied)
  outer, last = ctx.window(ref, applied[:-1]), [lower_index(ctx, i) for i in applied[-1].indices]
  return ctx.window(indexers.index_for_masked_access(ctx.b, outer, last, ctx.semantics), ())


# A key's words make trailing dimensions, of which JAX's transforms know nothing.


def _reshape(ctx: Context, ref: refs.Ref, transform: Any) -> refs.Ref:
  shape, rank = tuple(map(int, transform.shape)), len(ref.shape)
  while rank and math.prod(ref.shape[rank:]) * math.prod(shape) < math.prod(ref.shape):
    rank -= 1
  return ref.reshape(ctx.b, (*shape, *ref.shape[rank:]))


def _transpose(ctx: Context, ref: refs.Ref, transform: Any) -> refs.Ref:
  order = transform.permutation
  return ref.transpose(ctx.b, (*order, *range(len(order), len(ref.shape))))


TRANSFORMS: dict[type, Callable[[Context, refs.Ref, Any], refs.Ref]] = {
  indexing.NDIndexer: _index,
  indexing.ReshapeTransform: _reshape,
  indexing.TransposeTransform: _transpose,
  indexing.BitcastTransform: lambda ctx, ref, t: packed_refs.bitcast(
    ctx.b, ref, avals.element_type(t.dtype)
  ),
  indexing.PadTransform: lambda ctx, ref, t: refs.Padded(ref, tuple(map(int, t.shape))),
  indexing.MemorySpaceCastTransform: lambda ctx, ref, t: ref,
  indexing.AccessAssumptionTransform: lambda ctx, ref, t: ref,
}
# What those know of the transforms' fields.
_FIELDS = "indices shape int_indexer_shape validate permutation dtype memory_space assumption"


def is_ref(x: object) -> bool:
  return isinstance(x, (refs.Ref, indexing.TransformedRef))


def resolve(ctx: Context, ref: Any, transforms: Sequence[Any] = ()) -> refs.Ref:
  """`ref`, which may be a TransformedRef of a lowered ref, after `transforms`."""
  ref, transforms = indexing.unwrapped(ref, transforms)
  if len(transforms) > nesting.MAX_DEPTH:
    raise avals.Unsupported(
      f"the ref is a view of a view more than {nesting.MAX_DEPTH} deep, which is Smalti's limit"
    )
  for transform in transforms:
    if unions.is_selector(transform) and isinstance(ref, shared.Union):
      ref = ref.member(ctx.b, transform)
      continue
    apply = TRANSFORMS.get(type(transform))
    if apply is None:
      raise avals.Unsupported(f"the ref transform {type(transform).__name__} is not supported")
    parameters.require_known_fields(transform, _FIELDS)
    ref = apply(ctx, ref, transform)
  return ref


def alternatives(ctx: Context, ref: Any, transforms: Sequence[Any] = ()) -> Iterator[refs.Ref]:
  """As `resolve`, for a ref that may be one of several.

  Yields each in turn, with the builder inside a branch that is taken when it is the one selected.
  """
  ref, transforms = indexing.unwrapped(ref, transforms)
  if not transforms or type(transforms[0]) is not indexing.SelectTransform:
    yield resolve(ctx, ref, transforms)
    return
  select: Any = transforms[0]
  b = ctx.b
  index, last = b.index(select.idx), len(ref) - 1
  for i, option in enumerate(ref):
    # As on a chip, an index that is out of range selects the last.
    others = [b.apply("ne", index, j) for j in range(last)]
    with b.when(b.apply("eq", index, i) if i < last else b.all(others)):
      yield from alternatives(ctx, option, transforms[1:])
