"""Ops that combine elements: reductions, contractions, arg-extrema and cumulative ops."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.device.collectives import Group
from smalti.xla_spmd.jaxprs import evaluate
from smalti.xla_spmd.planner._planner import Fill, Priority, Reduction
from smalti.xla_spmd.rules.rule import (
  Dim,
  Factor,
  Operation,
  Rule,
  Site,
  add_factor,
  communicating,
  dims_of,
  register,
)

_REDUCTIONS = {
  "reduce_sum": Reduction.SUM,
  "reduce_prod": Reduction.PRODUCT,
  "reduce_max": Reduction.MAX,
  "reduce_min": Reduction.MIN,
  "reduce_and": Reduction.AND,
  "reduce_or": Reduction.OR,
  "reduce_xor": Reduction.XOR,
}

_CUMULATIVE: dict[str, tuple[Callable[..., Any], Fill]] = {
  "cumsum": (lax.add, Fill.ZERO),
  "cumprod": (lax.mul, Fill.ONE),
  "cummax": (lax.max, Fill.LOWEST),
  "cummin": (lax.min, Fill.HIGHEST),
  "cumlogsumexp": (jnp.logaddexp, Fill.LOWEST),
}


def _filled(rank: int, axes: Sequence[int], fill: Fill) -> list[Dim]:
  return [Dim(d, fill=fill if d in axes else Fill.ANY) for d in range(rank)]


def _without(rank: int, axes: Sequence[int]) -> list[Dim]:
  return [Dim(d) for d in range(rank) if d not in axes]


@register(*_REDUCTIONS)
def _reduce(op: Operation) -> Rule:
  shape, axes, reduction = op.operands[0].shape, op.params["axes"], _REDUCTIONS[op.name]
  factors = [Factor(n, reduction if d in axes else Reduction.NONE) for d, n in enumerate(shape)]
  tensors = [_filled(len(shape), axes, elements.IDENTITY[reduction]), _without(len(shape), axes)]

  def lower(site: Site, x: Any) -> list[Any]:
    dtype = site.partial_dtype(axes if reduction == Reduction.SUM else ())
    return site.bind(x if dtype == op.results[0].dtype else x.astype(dtype))

  return Rule(factors, tensors, lower, Priority.CONTRACTION)


@register("reduce")
def _reduce_with_function(op: Operation) -> Rule:
  """Each element carries whether it is real, so the function needs no identity."""
  shape, axes, count = op.operands[0].shape, op.params["dimensions"], len(op.results)

  def scalar(a: Sequence[Any], b: Sequence[Any]) -> tuple[Any, ...]:
    both = evaluate.run(op.params["jaxpr"], [*a[1:], *b[1:]])
    merged = [lax.select(a[0], lax.select(b[0], z, x), y) for x, y, z in zip(a[1:], b[1:], both)]
    return a[0] | b[0], *merged

  def combine(a: Sequence[Any], b: Sequence[Any]) -> Sequence[Any]:
    pairwise = jnp.vectorize(lambda *xs: scalar(xs[: count + 1], xs[count + 1 :]))
    return pairwise(*a, *b)

  def lower(site: Site, *operands: Any) -> Sequence[Any]:
    xs, initial = operands[:count], operands[count:]
    group = sum((site.splits[d].group for d in axes), Group(site.all_devices.mesh, ()))
    if group.size == 1:
      return site.bind(*operands)
    real = jnp.ones(xs[0].shape, bool)
    for d in axes:
      real &= elements.positions(real.shape, d, site.splits[d].start()) < shape[d]
    local = lax.reduce((real, *xs), (False, *initial), scalar, axes)
    return combine((True, *initial), group.fold(local, combine))[1:]

  tensors = [dims_of(len(shape))] * count + [[]] * count + [[*_without(len(shape), axes)]] * count
  return Rule(communicating(shape, axes), tensors, lower, Priority.CONTRACTION)


@register("dot_general")
def _dot(op: Operation) -> Rule:
  contracting, batch = op.params["dimension_numbers"]
  shapes = [aval.shape for aval in op.operands]
  sides: list[list[Dim | None]] = [[None] * len(shape) for shape in shapes]
  factors: list[Factor] = []
  result = []
  for l, r in zip(*batch):
    result.append(Dim(add_factor(factors, Factor(shapes[0][l]))))
    sides[0][l] = sides[1][r] = result[-1]
  for l, r in zip(*contracting):
    # Both sides are masked: zero times a NaN in the other's padding would be NaN.
    summed = add_factor(factors, Factor(shapes[0][l], Reduction.SUM))
    sides[0][l] = sides[1][r] = Dim(summed, fill=Fill.ZERO)
  for dims, shape in zip(sides, shapes):
    for d, size in enumerate(shape):
      if dims[d] is None:
        result.append(Dim(add_factor(factors, Factor(size))))
        dims[d] = result[-1]

  def lower(site: Site, a: Any, b: Any) -> list[Any]:
    dtype = site.partial_dtype(range(len(batch[0]), len(batch[0]) + len(contracting[0])))
    if dtype == op.results[0].dtype:
      return site.bind(a, b)
    return site.bind(a, b, preferred_element_type=dtype)

  return Rule(factors, [*sides, result], lower, Priority.CONTRACTION)


@register("argmax", "argmin")
def _arg_extremum(op: Operation) -> Rule:
  shape, (axis,) = op.operands[0].shape, op.params["axes"]
  reduction, wins = (Reduction.MAX, Fill.HIGHEST)
  if op.name == "argmin":
    reduction, wins = (Reduction.MIN, Fill.LOWEST)

  def lower(site: Site, x: Any) -> list[Any]:
    split = site.splits[axis]
    (index,) = site.bind(x)
    if not split.sharded:
      return [index]
    best = (jnp.max if op.name == "argmax" else jnp.min)(x, axis)
    if elements.is_float(x.dtype):  # A NaN wins, and the two zeros tie.
      best = elements.to_ordered(jnp.where(best == 0, 0, best), nan=wins)
    # Ties go to the lowest index, so padding never beats a real element.
    leads = best == split.group.all_reduce(best, reduction)
    claim = jnp.where(leads, index.astype(np.int32) + split.start(), np.int32(shape[axis]))
    return [split.group.all_reduce(claim, Reduction.MIN).astype(index.dtype)]

  rank = len(shape)
  tensors = [_filled(rank, [axis], elements.IDENTITY[reduction]), _without(rank, [axis])]
  return Rule(communicating(shape, [axis]), tensors, lower, Priority.CONTRACTION)


@register(*_CUMULATIVE)
def _cumulative(op: Operation) -> Rule:
  shape, axis, reverse = op.operands[0].shape, op.params["axis"], op.params["reverse"]
  combine, identity = _CUMULATIVE[op.name]

  def lower(site: Site, x: Any) -> list[Any]:
    group = site.splits[axis].group
    (y,) = site.bind(x)
    if group.size == 1:
      return [y]
    direction = -1 if reverse else 1
    earlier = group.size - 1 - group.index() if reverse else group.index()
    # The total of all earlier shards, in logarithmically many steps.
    total = group.shift(lax.index_in_dim(y, 0 if reverse else -1, axis), direction)
    distance = 1
    while distance < group.size - 1:
      further = group.shift(total, direction * distance)
      total = lax.select(earlier > distance, combine(further, total), total)
      distance *= 2
    return [lax.select(earlier > 0, combine(total, y), y)]

  # The padding is at the end, where only a reverse scan meets it before real elements.
  operand = _filled(len(shape), [axis], identity if reverse else Fill.ANY)
  return Rule(communicating(shape, [axis]), [operand, dims_of(len(shape))], lower)
