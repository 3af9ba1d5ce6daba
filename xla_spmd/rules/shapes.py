"""Ops that make arrays, or rearrange their dimensions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax import lax

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.planner._planner import Padding, Priority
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


@register("broadcast_in_dim")
def _broadcast(op: Operation) -> Rule:
  shape = op.results[0].shape
  source = zip(op.params["broadcast_dimensions"], op.operands[0].shape)
  return Rule(
    factors_of(shape),
    [[Dim(d) if size == shape[d] else None for d, size in source], dims_of(len(shape))],
    lambda site, x: site.bind(x, shape=site.shapes[0]),
    Priority.BROADCAST,
    Padding.KEEPS,
  )


@register("iota")
def _iota(op: Operation) -> Rule:
  shape, dim, dtype = op.results[0].shape, op.params["dimension"], op.results[0].dtype

  def lower(site: Site) -> list[Any]:
    local = site.shapes[0]
    if not site.splits[dim].sharded:
      return site.bind(shape=local)
    at = elements.positions(local, dim, site.splits[dim].start()).astype(dtype)
    return [lax.broadcast_in_dim(at, local, tuple(range(len(local))))]

  return Rule(factors_of(shape), [dims_of(len(shape))], lower)


@register("empty")
def _empty(op: Operation) -> Rule:
  shape = op.results[0].shape
  return Rule(factors_of(shape), [dims_of(len(shape))], lambda s: s.bind(shape=s.shapes[0]))


@register("transpose")
def _transpose(op: Operation) -> Rule:
  shape = op.operands[0].shape
  result = [Dim(d) for d in op.params["permutation"]]
  return Rule(factors_of(shape), [dims_of(len(shape)), result], padding=Padding.KEEPS)


@register("squeeze")
def _squeeze(op: Operation) -> Rule:
  shape = op.results[0].shape
  kept = iter(dims_of(len(shape)))
  source = [
    None if d in op.params["dimensions"] else next(kept) for d in range(op.operands[0].ndim)
  ]
  return Rule(factors_of(shape), [source, dims_of(len(shape))], padding=Padding.KEEPS)


@register("stack")
def _stack(op: Operation) -> Rule:
  shape, axis = op.operands[0].shape, op.params["axis"]
  dims = dims_of(len(shape))
  result = [*dims[:axis], None, *dims[axis:]]
  return Rule(factors_of(shape), [dims] * len(op.operands) + [result], padding=Padding.KEEPS)


@register("unstack")
def _unstack(op: Operation) -> Expansion:
  axis = op.params["axis"]
  return Expansion(lambda x: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])])


def _groups(a: Sequence[int], b: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
  """The shortest runs of dimensions with equal products. Dimensions of one are left out."""
  rest_a, rest_b = ([d for d, size in enumerate(shape) if size != 1] for shape in (a, b))
  while rest_a:
    run_a, run_b = [rest_a.pop(0)], [rest_b.pop(0)]
    while (m := math.prod(a[d] for d in run_a)) != (n := math.prod(b[d] for d in run_b)):
      run, rest = (run_a, rest_a) if m < n else (run_b, rest_b)
      run.append(rest.pop(0))
    yield run_a, run_b


@register("reshape")
def _reshape(op: Operation) -> Rule | Expansion:
  """In each group, the major dimensions share a factor, and the others lend it their axes."""
  old, new = op.operands[0].shape, op.results[0].shape
  if (order := op.params["dimensions"]) is not None:
    return Expansion(lambda x: lax.reshape(lax.transpose(x, order), new))
  groups = list(_groups(old, new))
  if any(old[a[0]] % new[b[0]] and new[b[0]] % old[a[0]] for a, b in groups):
    flat = [math.prod(old[d] for d in a) for a, _ in groups]
    return Expansion(lambda x: lax.reshape(lax.reshape(x, flat), new))

  factors: list[Factor] = []
  tensors: list[list[Dim | None]] = [[None] * len(old), [None] * len(new)]
  for runs in groups:
    size = min(old[runs[0][0]], new[runs[1][0]])
    f = add_factor(factors, Factor(size))
    for dims, shape, (major, *minor) in zip(tensors, (old, new), runs):
      dims[major] = Dim(f, scale=shape[major] // size)
      for d in minor:
        dims[d] = Dim(f, lends=True)
  return Rule(factors, tensors, lambda site, x: site.bind(x, new_sizes=site.shapes[0]))
