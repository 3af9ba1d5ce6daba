"""Scatters. Each shard applies the updates that fall in it, and drops the others."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.planner._planner import Fill, Priority, Reduction
from smalti.xla_spmd.rules.indexing import Addresses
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

# How the results of disjoint sets of updates combine, and what one update does.
_KINDS: dict[str, tuple[Reduction, Callable[[Any, Any], Any]]] = {
  "scatter": (Reduction.NONE, lambda _, new: new),
  "scatter-add": (Reduction.SUM, jnp.add),
  "scatter-sub": (Reduction.SUM, jnp.subtract),
  "scatter-mul": (Reduction.PRODUCT, jnp.multiply),
  "scatter-max": (Reduction.MAX, jnp.maximum),
  "scatter-min": (Reduction.MIN, jnp.minimum),
}


def _as_update_of_slice(op: Operation, widths: list[int]) -> Expansion | None:
  """`x.at[a:b].set(y)` is a scatter of one window at a known place, which need not gather `y`."""
  index, shape = op.constants[1], op.operands[0].shape
  applies_function = op.name == "scatter" and op.params["update_jaxpr"] is not None
  if index is None or index.ndim != 1 or applies_function:
    return None
  starts = [0] * len(shape)
  for d, start in zip(op.params["dimension_numbers"].scatter_dims_to_operand_dims, index):
    starts[d] = int(start)
  if not all(0 <= start <= n - w for start, n, w in zip(starts, shape, widths)):
    return None

  def update(x: Any, _: Any, new: Any) -> Any:
    old = lax.slice(x, starts, [start + w for start, w in zip(starts, widths)])
    return lax.dynamic_update_slice(x, _KINDS[op.name][1](old, lax.reshape(new, widths)), starts)

  return Expansion(update)


@register(*_KINDS, reads_indices=True)
def _scatter(op: Operation) -> Rule | Expansion:
  numbers, (reduction, _) = op.params["dimension_numbers"], _KINDS[op.name]
  shape, index_shape, update_shape = (aval.shape for aval in op.operands)
  if 0 in update_shape:
    return Expansion(lambda x, *_: x)
  batching = numbers.operand_batching_dims
  windowed = [d for d in range(len(shape)) if d not in (*batching, *numbers.inserted_window_dims)]
  window_dim = dict(zip(windowed, numbers.update_window_dims))
  widths = [update_shape[window_dim[d]] if d in window_dim else 1 for d in range(len(shape))]
  if expansion := _as_update_of_slice(op, widths):
    return expansion
  whole = [d in batching or (d in window_dim and widths[d] == n) for d, n in enumerate(shape)]

  factors = factors_of(shape)
  shared = dict(zip(numbers.scatter_indices_batching_dims, batching))
  updates = {u: Dim(d) for d, u in window_dim.items() if whole[d]}
  batch_dims = [u for u in range(len(update_shape)) if u not in numbers.update_window_dims]
  index_dims: list[Dim | None] = [None] * len(index_shape)
  for d, u in enumerate(batch_dims):
    if d in shared:
      index_dims[d] = updates[u] = Dim(shared[d])
    elif reduction != Reduction.NONE:
      # An update in the padding may land anywhere, so it must change nothing.
      f = add_factor(factors, Factor(index_shape[d], reduction))
      index_dims[d] = Dim(f, fill=Fill.ZERO)
      updates[u] = Dim(f, fill=elements.IDENTITY[reduction])

  def lower(site: Site, x: Any, indices: Any, new: Any) -> list[Any]:
    for split in site.splits[len(shape) :]:
      if split.sharded:  # The operand must count once among the partial results.
        identity = elements.fill_value(elements.IDENTITY[reduction], x.dtype)
        x = elements.select(split.group.index() == 0, x, identity)
    changes = {"indices_are_sorted": False, "unique_indices": False}
    cut = [d for d in range(len(shape)) if site.splits[d].sharded and not whole[d]]
    if not cut:
      return site.bind(x, indices, new, **(changes if any(s.sharded for s in site.splits) else {}))
    addresses = Addresses(indices, numbers.scatter_dims_to_operand_dims, shape, widths)
    for d in cut:
      x = addresses.rebase(x, d, site.splits[d].start())
    applies = addresses.owned
    if op.params["mode"] != lax.GatherScatterMode.CLIP:
      applies &= addresses.in_bounds
    (y,) = site.bind(
      x,
      elements.select(applies, addresses.indices(), np.int32(-1)),
      new,
      dimension_numbers=numbers._replace(scatter_dims_to_operand_dims=tuple(addresses.starts)),
      mode=lax.GatherScatterMode.FILL_OR_DROP,
      **changes,
    )
    starts = [widths[d] - 1 if d in cut else 0 for d in range(len(shape))]
    return [lax.slice(y, starts, [start + n for start, n in zip(starts, site.shapes[0])])]

  dims = dims_of(len(shape))
  tensors = [dims, index_dims, [updates.get(u) for u in range(len(update_shape))], dims]
  return Rule(factors, tensors, lower, Priority.CONTRACTION)
