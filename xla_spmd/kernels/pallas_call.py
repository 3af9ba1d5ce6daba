"""The sharding rule of a kernel.

A grid axis is a factor if its steps are independent and it walks the blocks of one dimension of
every result. An operand's dimension that it walks in the same way is split with it. Any other is
held whole, and indexed as before.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from smalti.xla_spmd import rule
from smalti.xla_spmd._spmd import Priority
from smalti.xla_spmd.kernels import independence, rewrite
from smalti.xla_spmd.rule import Dim, Factor, Operation, Rule, Site, register


@dataclasses.dataclass(frozen=True)
class _Walk:
  """Step i of a grid axis takes block i of a dimension, of `block` elements."""

  dim: int
  block: int


def _walk(mapping: Any, axis: int, steps: int) -> _Walk | None:
  jaxpr = mapping.index_map_jaxpr
  if len(jaxpr.outvars) != len(mapping.block_shape):
    return None
  for dim, (block, size) in enumerate(zip(mapping.block_shape, mapping.array_aval.shape)):
    length = {"Squeezed": 1, "Blocked": getattr(block, "block_size", 0)}.get(type(block).__name__)
    if length and -(-size // length) == steps and independence.returns_input(jaxpr, dim, axis):
      return _Walk(dim, length)
  return None


def _obstacle(
  op: Operation, axis: int, walks: Sequence[_Walk | None], prefetch: bool
) -> str | None:
  """Why a grid axis cannot be split, if it cannot."""
  grid = op.params["grid_mapping"]
  if not all(walks[grid.num_inputs :]):
    return "does not walk the blocks of every result"
  for source, result in op.params["input_output_aliases"]:
    source -= grid.num_index_operands
    if source < 0 or walks[source] != walks[grid.num_inputs + result]:
      return "walks a result, but not the operand aliased to it"
  for mapping, walk in zip(grid.block_mappings, walks):
    others = [d for d in range(len(mapping.index_map_jaxpr.outvars)) if not walk or d != walk.dim]
    if not prefetch and independence.reads_input(mapping.index_map_jaxpr, others, axis):
      return "is needed by an index map, which on this platform cannot be given an offset"
  return independence.carried_by(op.params["jaxpr"], grid, axis, walks)


@register("pallas_call")
def _pallas_call(op: Operation) -> Rule:
  grid = op.params["grid_mapping"]
  leading = len(op.operands) - grid.num_inputs  # Dynamic grid sizes, and prefetched scalars.
  prefetch = rewrite.can_prefetch(op.params, op.platform)
  tensors: list[list[Dim | None]] = [
    [None] * len(rule.shape_of(aval)) for aval in (*op.operands, *op.results)
  ]
  factors: list[Factor] = []
  axes: list[rewrite.Axis] = []
  obstacles = []
  if leading != grid.num_dynamic_grid_bounds + grid.num_index_operands:
    obstacles.append("it closes over refs")
  elif not rewrite.can_renumber(op.params["jaxpr"]):
    obstacles.append("it asks for its grid position inside a construct that cannot be rewritten")
  for axis, steps in enumerate(() if obstacles else grid.grid):
    if not isinstance(steps, int):
      obstacles.append(f"grid axis {axis} has a dynamic size")
      continue
    walks = [_walk(mapping, axis, steps) for mapping in grid.block_mappings]
    if obstacle := _obstacle(op, axis, walks, prefetch):
      obstacles += [f"grid axis {axis} {obstacle}"] * (steps > 1)
      continue
    for dims, walk in zip(tensors[leading:], walks):
      if walk:
        dims[walk.dim] = Dim(len(factors), walk.block)
    factors.append(Factor(steps))
    axes.append(rewrite.Axis(axis, steps, [walk.dim if walk else None for walk in walks]))

  def lower(site: Site, *operands: Any) -> list[Any]:
    split = [(axis, s) for axis, s in zip(axes, site.splits) if s.sharded]
    return rewrite.call_slice_of_grid(site, operands, split, prefetch)

  name = op.params["name"] or op.params["jaxpr"].debug_info.func_name
  why = "; ".join(obstacles) or "no grid axis walks the blocks of the sharded dimension"
  return Rule(factors, tensors, lower, Priority.CONTRACTION, limits=f"in the kernel {name}, {why}")
