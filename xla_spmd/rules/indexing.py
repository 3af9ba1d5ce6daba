"""Reads and updates at indices known only at run time: dynamic slices, and gathers.

An index is clamped against the whole array first, so it never reaches padding. The shard that owns
an element then supplies it, and the others supply zero bits.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.planner._planner import Priority, Reduction
from smalti.xla_spmd.rules.rule import (
  Dim,
  Expansion,
  Factor,
  Operation,
  Rule,
  Site,
  add_factor,
  dims_of,
  factors_of,
  register,
)


def as_int32(index: Any) -> jax.Array:
  """Converts an index of any integer type. One that is out of range stays so."""
  index = jnp.asarray(index)
  own, target = jnp.iinfo(index.dtype), jnp.iinfo(np.int32)
  if own.max > target.max:
    index = jnp.clip(index, max(own.min, target.min), target.max)
  return index.astype(np.int32)


def _clamp(start: Any, size: int, width: int) -> jax.Array:
  return jnp.clip(as_int32(start), 0, size - width)


def _static_starts(
  constants: Sequence[np.ndarray | None], shape: Sequence[int], widths: Sequence[int]
) -> list[int | None]:
  return [
    0 if width == size else None if start is None else min(max(int(start), 0), size - width)
    for start, size, width in zip(constants, shape, widths)
  ]


def _rows(x: Any, dim: int, first: Any, count: int) -> tuple[jax.Array, jax.Array]:
  """`count` rows from `first` on, and whether each of them exists in `x`."""
  at = elements.positions(tuple(count if d == dim else 1 for d in range(x.ndim)), dim, first)
  exists = (at >= 0) & (at < x.shape[dim])
  if count == 1:
    return lax.dynamic_slice_in_dim(x, first, 1, dim, allow_negative_indices=False), exists
  return jnp.take(x, at.ravel(), dim, mode="clip"), exists


@register("dynamic_slice", reads_indices=True)
def _dynamic_slice(op: Operation) -> Rule | Expansion:
  shape, widths = op.operands[0].shape, op.results[0].shape
  static = _static_starts(op.constants[1:], shape, widths)
  if any(start is not None and w < n for start, w, n in zip(static, widths, shape)):

    def cut_known_parts(x: Any, *starts: Any) -> Any:
      limits = [n if s is None else s + w for s, w, n in zip(static, widths, shape)]
      x = lax.slice(x, [s or 0 for s in static], limits)
      if x.shape == widths:
        return x
      return lax.dynamic_slice(x, starts, widths, allow_negative_indices=False)

    return Expansion(cut_known_parts)

  def lower(site: Site, x: Any, *given: Any) -> list[Any]:
    cut = [d for d, split in enumerate(site.splits) if split.sharded and widths[d] < shape[d]]
    sizes = tuple(x.shape[d] if d in cut else n for d, n in enumerate(site.shapes[0]))
    (x,) = site.bind(x, *given, slice_sizes=sizes)
    for d in cut:
      first = _clamp(given[d], shape[d], widths[d]) - site.splits[d].start()
      x, exists = _rows(x, d, first, widths[d])
      x = elements.zero_unless(exists, x)
    return [x]

  factors = [Factor(n, Reduction.PICK if w < n else Reduction.NONE) for n, w in zip(shape, widths)]
  result = [Dim(d) if w == n else None for d, (n, w) in enumerate(zip(shape, widths))]
  tensors = [dims_of(len(shape)), *([] for _ in shape), result]
  return Rule(factors, tensors, lower, Priority.CONTRACTION)


@register("dynamic_update_slice", reads_indices=True)
def _dynamic_update_slice(op: Operation) -> Rule | Expansion:
  shape, widths = op.operands[0].shape, op.operands[1].shape
  if 0 in widths:
    return Expansion(lambda x, *_: x)
  static = _static_starts(op.constants[2:], shape, widths)
  # An update at a known place is exchanged like a slice. Any other may be needed by any shard.
  update_dims = [
    None if start is None else Dim(d, segments=((0, start, w),) if w < n else ())
    for d, (start, w, n) in enumerate(zip(static, widths, shape))
  ]

  def lower(site: Site, x: Any, update: Any, *given: Any) -> list[Any]:
    cut = [d for d, split in enumerate(site.splits) if split.sharded and widths[d] < shape[d]]
    if not cut:
      return site.bind(x, update, *given)
    starts = [_clamp(start, n, w) for start, n, w in zip(given, shape, widths)]
    lands: Any = True
    for d in cut:
      split = site.splits[d]
      first = starts[d] - split.start()
      if static[d] is None:
        count = min(widths[d], split.chunk)
        starts[d] = jnp.clip(first, 0, split.chunk - count)
        update, exists = _rows(update, d, starts[d] - first, count)
      else:
        starts[d] = jnp.int32(0)
        at = elements.positions(update.shape, d, -first)
        exists = (at >= 0) & (at < widths[d])
      lands &= exists
    old = lax.dynamic_slice(x, starts, update.shape, allow_negative_indices=False)
    return site.bind(x, elements.select(lands, update, old), *starts)

  dims = dims_of(len(shape))
  return Rule(factors_of(shape), [dims, update_dims, *([] for _ in shape), dims], lower)


class Addresses:
  """The start indices of a gather or scatter, rebased to one shard of the operand."""

  def __init__(
    self, indices: Any, dims: Sequence[int], shape: Sequence[int], widths: Sequence[int]
  ):
    indices = as_int32(indices)
    self._batch = indices.shape[:-1]
    self._widths = widths
    self.starts = {}
    self.in_bounds = jnp.ones(self._batch, bool)
    self.owned = jnp.ones(self._batch, bool)
    for n, d in enumerate(dims):
      self.starts[d] = _clamp(indices[..., n], shape[d], widths[d])
      self.in_bounds &= self.starts[d] == indices[..., n]

  def rebase(self, x: Any, dim: int, first: Any) -> Any:
    """Returns the shard `x` with zeros around it, so that a window that overlaps it fits."""
    margin = self._widths[dim] - 1
    start = self.starts.get(dim, jnp.zeros(self._batch, np.int32)) - first + margin
    self.starts[dim] = start
    self.owned &= (start >= 0) & (start < x.shape[dim] + margin)
    if not margin:
      return x
    growth = [(margin, margin, 0) if d == dim else (0, 0, 0) for d in range(x.ndim)]
    return lax.pad(x, elements.zeros((), x.dtype), growth)

  def indices(self) -> jax.Array:
    return jnp.stack(list(self.starts.values()), -1)


@register("gather")
def _gather(op: Operation) -> Rule:
  numbers, widths = op.params["dimension_numbers"], op.params["slice_sizes"]
  shape, index_shape = (aval.shape for aval in op.operands)
  rank, batching = op.results[0].ndim, numbers.operand_batching_dims
  whole = [d in batching or w == n for d, (w, n) in enumerate(zip(widths, shape))]
  whole = [w and d not in numbers.collapsed_slice_dims for d, w in enumerate(whole)]
  factors = [Factor(n, Reduction.NONE if w else Reduction.PICK) for n, w in zip(shape, whole)]

  shared = dict(zip(numbers.start_indices_batching_dims, batching))
  index_dims = [
    Dim(shared[d] if d in shared else add_factor(factors, Factor(n)))
    for d, n in enumerate(index_shape[:-1])
  ]
  sliced = [d for d in range(len(shape)) if d not in (*batching, *numbers.collapsed_slice_dims)]
  batch_dims = [d for d in range(rank) if d not in numbers.offset_dims]
  result = dict(zip(batch_dims, index_dims))
  result |= {o: Dim(d) for o, d in zip(numbers.offset_dims, sliced) if whole[d]}

  def lower(site: Site, x: Any, indices: Any) -> list[Any]:
    sizes = tuple(x.shape[d] if whole[d] and d in sliced else w for d, w in enumerate(widths))
    changes = {"slice_sizes": sizes, "indices_are_sorted": False, "unique_indices": False}
    cut = [d for d in range(len(shape)) if site.splits[d].sharded and not whole[d]]
    if not cut:
      return site.bind(x, indices, **changes)
    addresses = Addresses(indices, numbers.start_index_map, shape, widths)
    for d in cut:
      x = addresses.rebase(x, d, site.splits[d].start())
    local = numbers._replace(start_index_map=tuple(addresses.starts))
    mode = lax.GatherScatterMode.CLIP
    (y,) = site.bind(x, addresses.indices(), dimension_numbers=local, mode=mode, **changes)

    def spread(flags: Any) -> Any:
      return lax.broadcast_in_dim(flags, y.shape, batch_dims)

    y = elements.zero_unless(spread(addresses.owned), y)
    if op.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
      return [y]
    fill = jnp.full((), op.params["fill_value"], y.dtype)
    for d in cut:
      fill = elements.zero_unless(site.splits[d].group.index() == 0, fill)
    return [elements.select(spread(addresses.in_bounds), y, fill)]

  tensors = [dims_of(len(shape)), [*index_dims, None], [result.get(d) for d in range(rank)]]
  return Rule(factors, tensors, lower, Priority.CONTRACTION)
