"""The sharding rule of a kernel.

A grid axis is a factor if its steps are independent and it walks the blocks of one dimension of
every result. An operand's dimension that it walks in the same way is split with it. Any other is
held whole, and indexed as before.
"""

from collections.abc import Sequence
from typing import Any

from smalti.jaxlib_ext.jaxprs.grids import Tiling
from smalti.pallas.compat import backends
from smalti.xla_spmd.kernels import grid_slices, independence, index_maps, positions
from smalti.xla_spmd.planner._planner import Priority
from smalti.xla_spmd.rules import rule
from smalti.xla_spmd.rules.rule import Dim, Factor, Operation, Rule, Site, register


def _obstacle(
  op: Operation, axis: int, walks: Sequence[Tiling | None], prefetch: bool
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
    if not prefetch and index_maps.reads_input(mapping.index_map_jaxpr, others, axis):
      return "is needed by an index map, which on this platform cannot be given an offset"
  return independence.carried_by(op.params["jaxpr"], grid, axis, walks)


def _survey(op: Operation, prefetch: bool) -> tuple[list[grid_slices.Axis], list[str]]:
  """The grid axes that can be split, and the reasons why the others cannot."""
  grid = op.params["grid_mapping"]
  if len(op.operands) != grid.num_dynamic_grid_bounds + grid.num_index_operands + grid.num_inputs:
    return [], ["it closes over refs"]
  if not positions.can_renumber(op.params["jaxpr"]):
    return [], ["it asks for its grid position inside a construct that cannot be rewritten"]
  axes, obstacles = [], []
  for axis, steps in enumerate(grid.grid):
    if not isinstance(steps, int):
      obstacles.append(f"grid axis {axis} has a dynamic size")
      continue
    walks = [index_maps.tiling(mapping, axis, steps) for mapping in grid.block_mappings]
    obstacle = _obstacle(op, axis, walks, prefetch)
    if obstacle is None:
      axes.append(
        grid_slices.Axis(axis, steps, [None] * (len(op.operands) - grid.num_inputs) + walks)
      )
    elif steps > 1:
      obstacles.append(f"grid axis {axis} {obstacle}")
  return axes, obstacles


@register("pallas_call")
def _pallas_call(op: Operation) -> Rule:
  language = backends.backend_of(op.params, op.platform)
  backend = grid_slices.Backend(
    prefetches_scalars=op.params["grid_mapping"].num_index_operands > 0
    or language in (backends.Backend.MOSAIC_TPU, None),
    is_mosaic_gpu=language is backends.Backend.MOSAIC_GPU,
  )
  axes, obstacles = _survey(op, backend.prefetches_scalars)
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
