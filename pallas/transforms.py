"""Applies JAX's ref transforms, whose leaves have been lowered, to a lowered ref."""

from collections.abc import Callable, Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.builder import Builder
from smalti.pallas import avals, refs
from smalti.pallas.jax_internals import indexing, state_types


def _indexer(b: Builder, index: Any) -> refs.Indexer:
  if not isinstance(index, indexing.Slice):
    return resolve(b, index).load(b) if is_ref(index) else index
  size = index.size
  if isinstance(size, ir.Value):
    size = refs.as_index(b, size)
  return refs.Span(index.start, size, index.stride)


def _words(ref: refs.Ref, rank: int) -> range:
  """The trailing dimensions that hold a key's words, of which JAX's transforms know nothing."""
  return range(rank, len(ref.shape))


TRANSFORMS: dict[type, Callable[[Builder, refs.Ref, Any], refs.Ref]] = {
  indexing.NDIndexer: lambda b, ref, t: ref.index(b, [_indexer(b, i) for i in t.indices]),
  state_types.ReshapeTransform: lambda b, ref, t: ref.reshape(b, t.shape),
  state_types.TransposeTransform: lambda b, ref, t: ref.transpose(
    b, (*t.permutation, *_words(ref, len(t.permutation)))
  ),
  state_types.BitcastTransform: lambda b, ref, t: ref.bitcast(b, avals.element_type(t.dtype)),
  state_types.MemorySpaceCastTransform: lambda b, ref, t: ref,
}


def is_ref(x: object) -> bool:
  return isinstance(x, (refs.Ref, state_types.TransformedRef))


def resolve(b: Builder, ref: Any, transforms: Sequence[Any] = ()) -> refs.Ref:
  """`ref`, which may be a TransformedRef of a lowered ref, after `transforms`."""
  if isinstance(ref, state_types.TransformedRef):
    ref, transforms = ref.ref, (*ref.transforms, *transforms)
  for transform in transforms:
    apply = TRANSFORMS.get(type(transform))
    if apply is None:
      raise avals.Unsupported(f"the ref transform {type(transform).__name__} is not supported")
    ref = apply(b, ref, transform)
  return ref
