"""The sharding rule of a `pallas_call`.

A grid axis is a factor if its steps are independent and it tiles one dimension of every result. An
operand's dimension that it tiles is split with it. Any other is held whole, and indexed as before.
"""

from typing import Any

from smalti.jaxlib_ext.jaxprs.grids import GridFacts
from smalti.xla_spmd.kernels import grid_slices, index_maps, positions
from smalti.xla_spmd.planner._planner import Priority
from smalti.xla_spmd.rules import rule
from smalti.xla_spmd.rules.rule import Dim, Factor, Operation, Rule, Site, register


def _obstacle(
  op: Operation, facts: GridFacts, axis: grid_slices.Axis, prefetch: bool
) -> str | None:
  """Why a grid axis cannot be split, if it cannot."""
  grid = op.params["grid_mapping"]
  results = axis.tilings[len(op.operands) :]
  if not all(results):
    return "does not walk the blocks of every result"
  for source, result in op.params["input_output_aliases"]:
    if axis.tilings[grid.num_dynamic_grid_bounds + source] != results[result]:
      return "walks a result, but not the operand aliased to it"
  for mapping, tiling in zip(grid.block_mappings[::-1], axis.tilings[::-1]):
    others = [d for d in range(len(mapping.block_shape)) if not tiling or d != tiling.dim]
    if not prefetch and index_maps.reads_input(mapping.index_map_jaxpr, others, axis.number):
      return "is needed by an index map, which on this platform cannot be given an offset"
  if index_maps.revisits(grid, axis.number):
    return "comes back to blocks of a result that it has left"
  reason = facts.dependences[axis.number]
  return reason and f"must run in order: {reason}"


def _survey(
  op: Operation, facts: GridFacts, prefetch: bool
) -> tuple[list[grid_slices.Axis], list[str]]:
  """The grid axes that can be split, and the reasons why the others cannot."""
  grid = op.params["grid_mapping"]
  if len(op.operands) != grid.num_dynamic_grid_bounds + grid.num_index_operands + grid.num_inputs:
    return [], ["it closes over refs"]
  if facts.failure:
    return [], [facts.failure]
  if not positions.can_renumber(op.params["jaxpr"]):
    return [], ["it asks for its grid position inside a construct that cannot be rewritten"]
  axes, obstacles = [], []
  for number, steps in enumerate(grid.grid):
    if not isinstance(steps, int):
      obstacles.append(f"grid axis {number} has a dynamic size")
      continue
    tilings = [index_maps.tiling(mapping, number, steps) for mapping in grid.block_mappings]
    axis = grid_slices.Axis(number, steps, [None] * (len(op.operands) - grid.num_inputs) + tilings)
    obstacle = _obstacle(op, facts, axis, prefetch)
    if obstacle is None:
      axes.append(axis)
    elif steps > 1:
      obstacles.append(f"grid axis {number} {obstacle}")
  return axes, obstacles


@register("pallas_call")
def _pallas_call(op: Operation) -> Rule:
  analyze, facts = op.target.analyze_kernel, GridFacts(None, "no compiler analyses its steps")
  if analyze:
    facts = analyze(op.name, op.operands, op.results, op.params, op.target.platform)
  backend = grid_slices.Backend(
    prefetches_scalars=op.params["grid_mapping"].num_index_operands > 0
    or facts.backend in ("mosaic", None),
    is_mosaic_gpu=facts.backend == "mosaic_gpu",
  )
  axes, obstacles = _survey(op, facts, backend.prefetches_scalars)
  tensors = rule.whole_tensors(op)
  for factor, axis in enumerate(axes):
    for dims, tiling in zip(tensors, axis.tilings):
      if tiling:
        dims[tiling.dim] = Dim(factor, tiling.block)

  def lower(site: Site, *operands: Any) -> list[Any]:
    split = [(axis, s) for axis, s in zip(axes, site.splits) if s.sharded]
    return grid_slices.call(site, operands, split, backend)

  name = op.params["name"] or op.params["jaxpr"].debug_info.func_name
  why = "; ".join(obstacles) or "no grid axis walks the blocks of the sharded dimension"
  factors = [Factor(axis.steps) for axis in axes]
  return Rule(factors, tensors, lower, Priority.CONTRACTION, limits=f"in the kernel {name}, {why}")
