"""Splits the grid of a `pallas_call`.

The kernel gets one more ref, with the offset of each split axis. Adding it keeps the global meaning
of `program_id`; `num_programs` is a constant in the traced kernel, and so keeps its own. Steps past
the end of the grid are skipped.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr, JaxprEqn

from smalti.jaxlib_ext.jaxprs.grids import GridFacts
from smalti.xla_spmd.device import elements
from smalti.xla_spmd.jaxprs import evaluate, jax_internals
from smalti.xla_spmd.kernels import grid_slices, index_maps, positions
from smalti.xla_spmd.kernels.accumulators import Accumulators
from smalti.xla_spmd.kernels.grid_slices import Axis, LocalCall, Run
from smalti.xla_spmd.rules.rule import Operation, Rule, register


@register("pallas_call")
def _pallas_call(op: Operation) -> Rule:
  grid, jaxpr = op.params["grid_mapping"], op.params["jaxpr"]
  facts = grid_slices.facts_of(op.target, op.name, op.operands, op.results, op.params)
  prefetches = grid.num_index_operands > 0 or facts.backend in ("mosaic", None)
  accumulators = None
  if facts.accumulation:
    first_output = grid.num_index_operands + grid.num_inputs
    accumulators = Accumulators.of(facts.accumulation, jaxpr.in_avals, first_output)
  bind = functools.partial(_bind, prefetches=prefetches, backend=facts.backend)
  name = op.params["name"] or jaxpr.debug_info.func_name
  verdicts = _verdicts(op, facts, prefetches)
  return grid_slices.rule(op, name, verdicts, bind, accumulators, skips_steps=True)


def _verdicts(
  op: Operation, facts: GridFacts, prefetches: bool
) -> list[tuple[Axis, str | None]] | str:
  grid = op.params["grid_mapping"]
  first_block = grid.num_dynamic_grid_bounds + grid.num_index_operands
  if len(op.operands) != first_block + grid.num_inputs:
    return "it closes over refs"
  if facts.failure:
    return facts.failure
  if not positions.can_renumber(op.params["jaxpr"]):
    return positions.CANNOT_RENUMBER
  aliases = [(grid.num_dynamic_grid_bounds + i, j) for i, j in op.params["input_output_aliases"]]

  def verdict(number: int, steps: Any) -> tuple[Axis, str | None]:
    if not isinstance(steps, int):
      return Axis(number, 0, ()), "has a dynamic size"
    tilings = [index_maps.tiling(mapping, number, steps) for mapping in grid.block_mappings]
    axis = Axis(number, steps, [None] * first_block + tilings)
    for mapping, tiling in zip(grid.block_mappings, tilings):
      others = [d for d in range(len(mapping.block_shape)) if not tiling or d != tiling.dim]
      if not prefetches and index_maps.reads_input(mapping.index_map_jaxpr, others, number):
        return axis, "is needed by an index map, which on this platform cannot be given an offset"
    return axis, grid_slices.obstacle(op, axis, facts, aliases) or index_maps.revisits(grid, number)

  return [verdict(*pair) for pair in enumerate(grid.grid)]


def _bind(call: LocalCall, *, prefetches: bool, backend: str | None) -> list[Any]:
  params, operands = call.site.eqn.params, list(call.operands)
  old = params["grid_mapping"]
  grid, compiler_params = _local_grid(old, params["compiler_params"], call)
  first_block = len(operands) - old.num_inputs
  arrays = [*map(jax.typeof, operands[first_block:]), *call.results]
  avals = [jax_internals.on_this_mesh(aval) for aval in params["jaxpr"].in_avals]
  changes: dict[str, Any] = {}
  dtypes = {}  # By the number of a block mapping: a result that is given as its accumulator is.
  if call.accumulators:
    dtypes = dict(enumerate(call.accumulators.dtypes, old.num_inputs))
    for n, dtype in dtypes.items():
      ref = old.num_index_operands + n
      avals[ref] = jax_internals.on_this_mesh(avals[ref], dtype=dtype)

  # The offsets come last among the prefetched scalars, or else last among the inputs, so that the
  # kernel's own keep their numbers in messages.
  at = old.num_index_operands + (0 if prefetches else old.num_inputs)
  own_mappings = []
  if call.runs:
    offsets, position = call.offsets(), old.num_dynamic_grid_bounds + at
    operands.insert(position, offsets)
    if prefetches:
      avals.insert(at, jax_internals.prefetched_ref(offsets))
      grid = _prefetching(grid, avals[at])
    else:
      own_mappings = [jax_internals.whole_array_mapping(offsets, grid, backend == "mosaic_gpu")]
      avals.insert(at, jax_internals.block_aval(own_mappings[0]))
      grid = grid.replace(num_inputs=old.num_inputs + 1)
    aliases = params["input_output_aliases"]
    changes["input_output_aliases"] = tuple((i + (i >= at), o) for i, o in aliases)
    changes["metadata"] = call.metadata(position)

  with grid.trace_env():
    mappings = [
      jax_internals.mapping_on_this_mesh(
        mapping,
        array.shape,
        dtypes.get(n),
        _index_map(mapping.index_map_jaxpr, first_block + n, grid, call.runs, prefetches),
      )
      for n, (mapping, array) in enumerate(zip(old.block_mappings, arrays))
    ]
    mappings[old.num_inputs : old.num_inputs] = own_mappings
    kernel = _kernel(params["jaxpr"], avals, at, old, grid, call)

  return call.site.bind(
    *operands,
    jaxpr=kernel,
    compiler_params=compiler_params,
    grid_mapping=grid.replace(block_mappings=tuple(mappings)),
    out_avals=tuple(call.results),
    **changes,
  )


def _local_grid(old: Any, compiler_params: Any, call: LocalCall) -> tuple[Any, Any]:
  """The grid mapping of one device's steps, and the compiler parameters that go with it."""
  sizes = call.grid(old.grid)
  grid = old.replace(
    grid=sizes,
    index_map_avals=tuple(map(jax_internals.on_this_mesh, old.index_map_avals)),
    scratch_avals=tuple(map(jax_internals.on_this_mesh, old.scratch_avals)),
  )
  if not any(run.is_padded and run.axis.number in old.vmapped_dims for run in call.runs):
    return grid, compiler_params
  # The kernel cannot see its position on a vmapped axis, and needs it to skip padded steps.
  if stated := list(getattr(compiler_params, "dimension_semantics", None) or ()):
    semantics = ["parallel" if a in old.vmapped_dims else stated.pop(0) for a in range(len(sizes))]
    compiler_params = dataclasses.replace(compiler_params, dimension_semantics=tuple(semantics))
  return grid.replace(vmapped_dims=()), compiler_params


def _prefetching(grid: Any, ref: Any) -> Any:
  """`grid` with `ref` as its last prefetched scalar, and so its index maps' last argument."""
  indices, _ = grid.index_map_tree.unflatten(grid.index_map_avals)
  return grid.replace(
    index_map_avals=(*grid.index_map_avals, ref),
    index_map_tree=jax.tree.structure(((*indices, 0), {})),
    num_index_operands=grid.num_index_operands + 1,
  )


def _index_map(
  jaxpr: Jaxpr, tensor: int, grid: Any, runs: Sequence[Run], prefetches: bool
) -> Jaxpr:
  """A split dimension is indexed by the local step, and any other as by the global one."""
  rank = len(grid.grid)

  def index_map(*args: Any) -> list[Any]:
    steps, scalars = list(args[:rank]), list(args[rank:])
    if runs and prefetches:
      offsets = scalars.pop()
      for n, run in enumerate(runs):  # A padded step fetches the last real step's blocks.
        axis = run.axis
        steps[axis.number] = jnp.minimum(steps[axis.number] + offsets[n], axis.steps - 1)
    indices = evaluate.run(jaxpr, steps + scalars)
    for run in runs:
      if tiling := run.axis.tilings[tensor]:
        indices[tiling.dim] = args[run.axis.number]
    return indices

  traced = jax_internals.simplified(jax_internals.trace(index_map, grid.index_map_avals))
  return jax_internals.with_line_of(traced, jaxpr)


def _kernel(
  jaxpr: Jaxpr, avals: Sequence[Any], at: int, old: Any, grid: Any, call: LocalCall
) -> Jaxpr:
  """The body with global positions, which does nothing at a padded step.

  `avals` are the types of its refs, of which the one `at` holds the offsets if an axis is split.
  """
  visible = positions.visible_axes(grid)
  summed = call.accumulators.axes if call.accumulators else ()

  def kernel(*all_refs: Any) -> list[Any]:
    if not call.runs:
      return evaluate.run(jaxpr, all_refs)
    refs = [*all_refs[:at], *all_refs[at + 1 :]]
    local = {axis: pl.program_id(n) for n, axis in enumerate(visible)}
    steps, exists = dict(local), {}
    for n, run in enumerate(call.runs):
      if (number := run.axis.number) in steps:
        steps[number] = local[number] + all_refs[at][n]
      if run.is_padded:
        exists[number] = steps[number] < np.int32(run.axis.steps)

    def body(override: evaluate.Override = lambda *_: None) -> None:
      def renumber(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any] | None:
        if eqn.primitive.name == "num_programs":  # Of an axis with a dynamic size.
          return [pl.num_programs(visible.index(positions.visible_axes(old)[eqn.params["axis"]]))]
        axis = positions.grid_axis_of(eqn, old)
        return override(eqn, args) if axis is None else [steps[axis]]

      @pl.when(functools.reduce(jnp.logical_and, exists.values()) if exists else True)
      def _() -> None:
        evaluate.run(jaxpr, refs, renumber)

    if call.accumulators:
      call.accumulators.step(body, refs, grid.grid, local, steps)
    else:
      body()

    if in_results := [flag for axis, flag in exists.items() if axis not in summed]:

      @pl.when(~functools.reduce(jnp.logical_and, in_results))
      def _() -> None:
        """No result depends on its padding, but a sanitized run wants every output written."""
        for ref in refs[old.slice_block_ops][old.num_inputs :]:
          elements.fill(ref, np.zeros((), ref.dtype))

    return []

  traced = jax_internals.simplified(jax_internals.trace(kernel, avals))
  return jax_internals.named_like(traced, jaxpr, {at: "grid offsets"} if call.runs else {})
