"""Loops whose steps are independent, so that each device can run its own steps, whole.

A scan with no carry is one, as `lax.map` makes. So is a counted loop whose step i touches only row
i of what it carries. Given just that row, its body does the same, because it clamps its indices.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from smalti.xla_spmd.device import elements
from smalti.xla_spmd.importer import counted_loops, folding
from smalti.xla_spmd.importer.graph import Atom, Graph
from smalti.xla_spmd.importer.handler import PARTITIONED_CALL
from smalti.xla_spmd.jaxprs import evaluate, jax_internals
from smalti.xla_spmd.planner import _planner
from smalti.xla_spmd.rules import rule
from smalti.xla_spmd.rules.rule import Dim, Factor, Rule, Site

# These speak of all devices, so one device cannot run them alone.
_SPANNING = frozenset(["sharding_constraint", "shard_map", "device_put", PARTITIONED_CALL])

# Names a scan: its number among those in its enclosing scan, after the name of that one. Equations
# cannot serve, since one may be inlined twice and another is traced anew for every plan.
LoopPath = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _Map:
  eqn: JaxprEqn
  # For each operand: the dimension of which step i takes row i, if there is one.
  dims: Sequence[int | None]
  # The operand that counts the steps, if there is one.
  counter: int | None = None


class Loops:
  """Meets the scans of one import, and knows which are to be split across their steps.

  Whether a loop is better split inside or across its steps shows only in a plan. So each starts as
  an ordinary loop, and the program is imported again if `better_across_steps` finds any.
  """

  def __init__(self, across_steps: frozenset[LoopPath]):
    self._across_steps = across_steps
    self._candidates: dict[LoopPath, tuple[_Map, Sequence[Atom]]] = {}
    self._next = [0]

  @contextlib.contextmanager
  def enter(self, graph: Graph, eqn: JaxprEqn, args: Sequence[Atom]) -> Iterator[Rule | None]:
    """Gives the scan's rule if it is split across its steps. Its body is imported in here."""
    path, found = tuple(self._next), _as_map(graph, eqn, args)
    chosen = path in self._across_steps
    if found and not chosen:
      self._candidates[path] = found, args
    self._next.append(0)
    yield _rule(found) if found and chosen else None
    self._next.pop()
    self._next[-1] += 1

  def better_across_steps(self, graph: Graph, plan: _planner.Plan) -> set[LoopPath]:
    """The loops whose operands are sharded along the steps, and in no other way."""
    better = set()
    for path, (found, args) in self._candidates.items():
      by_steps = otherwise = False
      for atom, dim in zip(args, found.dims):
        if isinstance(atom, int):
          sharding = plan.sharding(atom)
          # Its planned sharding may be whole only because the ordinary loop needs it so.
          by_steps |= dim is not None and any((sharding[dim], _as_made(graph, plan, atom)[dim]))
          otherwise |= any(axes for d, axes in enumerate(sharding) if d != dim)
      if by_steps and not otherwise:
        better.add(path)
    return better


def _as_made(graph: Graph, plan: _planner.Plan, value: int) -> Sequence[Sequence[int]]:
  """The sharding in which its op leaves a value."""
  node = graph.producers[value]
  position = len(node.operands) + node.results.index(value)
  return plan.buffer(plan.buffers(node.index)[position]).sharding


def _as_map(graph: Graph, eqn: JaxprEqn, args: Sequence[Atom]) -> _Map | None:
  body = eqn.params["jaxpr"]
  if body.effects or any(e.primitive.name in _SPANNING for e in evaluate.equations(body)):
    return None
  consts, carries, xs = evaluate.scan_parts(eqn, list(range(len(args))))
  if not carries:
    return _Map(eqn, [None] * len(consts) + [0] * len(xs))

  scalars = [n for n in carries if not graph.shape(args[n])]
  if len(scalars) != 1:
    return None
  (counter,) = scalars
  first = folding.constant(graph, args[counter])
  dims = None if first is None else counted_loops.row_dims(eqn, counter, first)
  return None if dims is None else _Map(eqn, [*dims, *[0] * len(xs)], counter)


def _rule(found: _Map) -> Rule:
  eqn = found.eqn
  body, length = eqn.params["jaxpr"], eqn.params["length"]
  num_consts, num_carries = jax_internals.scan_counts(eqn)
  first_xs = num_consts + num_carries
  result_dims = [*found.dims[num_consts:first_xs], *[0] * (len(eqn.outvars) - num_carries)]
  # All results but the counter.
  stacked = {n: d for n, d in enumerate(result_dims) if d is not None}

  def run_step(args: Sequence[Any], number: Any, rows: Mapping[int, Any]) -> dict[int, Any]:
    inputs = list(args)
    for n, d in enumerate(found.dims):
      if d is not None:
        inputs[n] = jnp.expand_dims(rows[n], d) if n < first_xs else rows[n]
    if found.counter is not None:
      first = jnp.asarray(args[found.counter], body.in_avals[found.counter].dtype)
      inputs[found.counter] = first + number.astype(first.dtype)
    ys = evaluate.run(body, inputs)
    return {n: jnp.squeeze(ys[n], d) if n < num_carries else ys[n] for n, d in stacked.items()}

  def skip_step() -> dict[int, Any]:
    avals: list[Any] = [var.aval for var in eqn.outvars]
    return {
      n: elements.zeros(avals[n].shape[:d] + avals[n].shape[d + 1 :], avals[n].dtype)
      for n, d in stacked.items()
    }

  def lower(site: Site, *args: Any) -> list[Any]:
    def step(_: None, row: tuple[Any, Any]) -> tuple[None, dict[int, Any]]:
      return None, lax.cond(row[0] < length, lambda: run_step(args, *row), skip_step)

    (split,) = site.splits
    numbers = elements.positions((split.chunk,), 0, split.start())
    rows = {n: jnp.moveaxis(args[n], d, 0) for n, d in enumerate(found.dims) if d is not None}
    _, ys = lax.scan(step, None, (numbers, rows))
    return [
      jnp.add(args[num_consts + n], length) if d is None else jnp.moveaxis(ys[n], 0, d)
      for n, d in enumerate(result_dims)
    ]

  tensors = [
    [Dim(0) if d == dim else None for d in range(len(rule.shape_of(var.aval)))]
    for var, dim in zip([*eqn.invars, *eqn.outvars], [*found.dims, *result_dims])
  ]
  return Rule([Factor(length)], tensors, lower)
