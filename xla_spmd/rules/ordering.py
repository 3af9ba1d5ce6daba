"""Sorting and top-k along a sharded dimension. No device holds more than two shards."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.planner._planner import Fill, Priority
from smalti.xla_spmd.rules.rule import (
  Dim,
  Operation,
  Rule,
  Site,
  communicating,
  dims_of,
  factors_of,
  register,
)


def _sorting_network(size: int) -> Iterator[list[int]]:
  """Stages of a bitonic sorter in which the lower of each pair keeps the lesser.

  Each stage gives every position its partner, or itself. Positions past `size` would hold the
  greatest values and never move, so they are left out.
  """
  span = 2
  while span < 2 * size:
    masks = [span - 1] + [span >> n for n in range(2, span.bit_length())]
    for mask in masks:
      yield [i ^ mask if i ^ mask < size else i for i in range(size)]
    span *= 2


@register("sort")
def _sort(op: Operation) -> Rule:
  shape, axis, num_keys = op.operands[0].shape, op.params["dimension"], op.params["num_keys"]

  def lower(site: Site, *xs: Any) -> Sequence[Any]:
    split = site.splits[axis]
    if not split.sharded:
      return site.bind(*xs)
    group = split.group
    at = jnp.broadcast_to(elements.positions(xs[0].shape, axis, split.start()), xs[0].shape)
    # A first key sends padding to the end. A last key, the position, makes the order total, so
    # that the sort is stable and two partners agree on it.
    first = [at >= shape[axis]] if split.chunk * group.size > shape[axis] else []
    keys = len(first) + num_keys + 1
    columns = lax.sort([*first, *xs[:num_keys], at, *xs[num_keys:]], axis, False, keys)
    for partners in _sorting_network(group.size):
      pairs = [(i, j) for i, j in enumerate(partners) if i != j]
      joined = [lax.concatenate([x, group.permute(x, pairs)], axis) for x in columns]
      merged = lax.sort(joined, axis, False, keys)
      start = group.lookup([split.chunk * (j < i) for i, j in enumerate(partners)])
      alone = group.lookup([i == j for i, j in enumerate(partners)]) != 0
      columns = tuple(
        lax.select(alone, old, lax.dynamic_slice_in_dim(new, start, split.chunk, axis))
        for old, new in zip(columns, merged)
      )
    return [*columns[len(first) : keys - 1], *columns[keys:]]

  factors = communicating(shape, [axis])
  return Rule(factors, [dims_of(len(shape))] * (2 * len(op.operands)), lower)


def _all_but(rank: int, axis: int) -> list[Dim | None]:
  return [None if d == axis else Dim(d) for d in range(rank)]


@register("top_k")
def _top_k(op: Operation) -> Rule:
  shape, axis, k = op.operands[0].shape, op.params["axis"], op.params["k"]
  dtype = op.operands[0].dtype
  # `top_k` orders floats totally, with negative NaNs below all else.
  least = elements.fill_value(Fill.LOWEST, dtype)
  if elements.is_float(dtype):
    least = np.frombuffer(b"\xff" * dtype.itemsize, dtype).reshape(())

  def lower(site: Site, x: Any) -> Sequence[Any]:
    split = site.splits[axis]
    if not split.sharded:
      return site.bind(x)

    # Ties go to the earlier candidate, so padding must come after every real one.
    def merge(a: list[Any], b: list[Any]) -> list[Any]:
      values, indices = (lax.concatenate(pair, axis) for pair in zip(a, b))
      if k > split.chunk:
        indices, values = lax.sort([indices, values], axis)
      values, order = lax.top_k(values, k, axis=axis)
      return [values, jnp.take_along_axis(indices, order, axis)]

    x = elements.mask(x, axis, split.start(), shape[axis], least)
    values, indices = lax.top_k(x, min(k, split.chunk), axis=axis)
    growth = [(0, k - values.shape[d] if d == axis else 0, 0) for d in range(x.ndim)]
    values = lax.pad(values, least, growth)
    indices = lax.pad(indices + split.start(), np.int32(shape[axis]), growth)
    return split.group.fold([values, indices], merge)

  factors = communicating(shape, [axis])
  result = _all_but(len(shape), axis)
  return Rule(factors, [dims_of(len(shape)), result, result], lower, Priority.CONTRACTION)


@register("approx_top_k")
def _approximate_top_k(op: Operation) -> Rule:
  shape = op.operands[0].shape
  dims = _all_but(len(shape), op.params["reduction_dimension"] % len(shape))
  limits = "its answer depends on the whole row; lax.top_k can be split along it"
  return Rule(factors_of(shape), [dims] * 3, limits=limits)
