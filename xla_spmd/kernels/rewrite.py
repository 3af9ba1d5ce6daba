"""Calls a kernel on one device's slice of its grid.

The kernel gets one more ref, with the offset of each split axis. Adding it keeps the global meaning
of `program_id`; `num_programs` is a constant in the traced kernel, and so keeps its own.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr, JaxprEqn

from smalti.pallas.compat import backends
from smalti.xla_spmd.jaxprs import evaluate, jax_internals
from smalti.xla_spmd.kernels import index_maps, positions
from smalti.xla_spmd.rules.rule import Site, Split


@dataclasses.dataclass(frozen=True)
class Axis:
  """A grid axis that can be split."""

  number: int
  steps: int
  # For each block mapping, the dimension that is split with it.
  walks: Sequence[index_maps.Walk | None]


# The axes that are split, each with how.
Splits = Sequence[tuple[Axis, Split]]


def can_prefetch(params: Mapping[str, Any], platform: str) -> bool:
  """Whether the kernel's backend has scalar prefetch. The GPU backends do not."""
  if params["grid_mapping"].num_index_operands:
    return True
  return backends.backend_of(params, platform) in (backends.Backend.MOSAIC_TPU, None)


def call_slice_of_grid(
  site: Site, operands: Sequence[Any], split: Splits, prefetch: bool
) -> list[Any]:
  params = site.eqn.params
  old = params["grid_mapping"]
  grid, compiler_params = _local_grid(old, params["compiler_params"], split)
  avals = [jax_internals.on_this_mesh(aval) for aval in params["jaxpr"].in_avals]

  # The offsets come first among the prefetched scalars, or else first among the operands.
  extra = [jnp.stack([part.start() for _, part in split])] if split else []
  own_mapping = []
  if split and prefetch:
    avals.insert(0, jax_internals.prefetched_ref(extra[0]))
    grid = _prefetching(grid, avals[0])
  elif split:
    own_mapping = [jax_internals.whole_array_mapping(extra[0], grid, compiler_params)]
    avals.insert(0, own_mapping[0].block_aval)
    grid = grid.replace(
      num_inputs=grid.num_inputs + 1, block_mappings=(*own_mapping, *old.block_mappings)
    )

  shapes = [*map(jnp.shape, operands[len(operands) - old.num_inputs :]), *site.shapes]
  with grid.trace_env():
    mappings = [
      mapping.replace(
        array_aval=jax_internals.on_this_mesh(mapping.array_aval, shape),
        block_aval=jax_internals.on_this_mesh(mapping.block_aval),
        index_map_jaxpr=_index_map(mapping.index_map_jaxpr, n, grid, split, prefetch),
      )
      for n, (mapping, shape) in enumerate(zip(old.block_mappings, shapes))
    ]
    kernel = _kernel(params["jaxpr"], avals, old, grid, split)

  at = old.num_dynamic_grid_bounds if split else 0
  return site.bind(
    *operands[:at],
    *extra,
    *operands[at:],
    jaxpr=kernel,
    compiler_params=compiler_params,
    grid_mapping=grid.replace(block_mappings=(*own_mapping, *mappings)),
    out_avals=tuple(map(jax_internals.on_this_mesh, params["out_avals"], site.shapes)),
    input_output_aliases=tuple((i + len(extra), o) for i, o in params["input_output_aliases"]),
  )


def _local_grid(old: Any, compiler_params: Any, split: Splits) -> tuple[Any, Any]:
  """The grid mapping of one device's steps, and the compiler parameters that go with it."""
  sizes = list(old.grid)
  for axis, part in split:
    sizes[axis.number] = part.chunk
  grid = old.replace(
    grid=tuple(sizes),
    index_map_avals=tuple(map(jax_internals.on_this_mesh, old.index_map_avals)),
    scratch_avals=tuple(map(jax_internals.on_this_mesh, old.scratch_avals)),
  )
  if not any(axis.number in old.vmapped_dims for axis, _ in split):
    return grid, compiler_params
  # The kernel cannot see its position on a vmapped axis, and needs it to skip padded steps.
  if stated := list(getattr(compiler_params, "dimension_semantics", None) or ()):
    semantics = ["parallel" if a in old.vmapped_dims else stated.pop(0) for a in range(len(sizes))]
    compiler_params = dataclasses.replace(compiler_params, dimension_semantics=tuple(semantics))
  return grid.replace(vmapped_dims=()), compiler_params


def _prefetching(grid: Any, ref: Any) -> Any:
  """`grid` with `ref` as its first prefetched scalar, which index maps take after the steps."""
  rank = len(grid.grid)
  indices, _ = grid.index_map_tree.unflatten(grid.index_map_avals)
  return grid.replace(
    index_map_avals=(*grid.index_map_avals[:rank], ref, *grid.index_map_avals[rank:]),
    index_map_tree=jax.tree.structure(((*indices[:rank], 0, *indices[rank:]), {})),
    num_index_operands=grid.num_index_operands + 1,
  )


def _index_map(jaxpr: Jaxpr, number: int, grid: Any, split: Splits, prefetch: bool) -> Jaxpr:
  """A split dimension is indexed by the local step, and any other as by the global one."""
  rank = len(grid.grid)

  def index_map(*args: Any) -> list[Any]:
    steps, scalars = list(args[:rank]), list(args[rank:])
    if split and prefetch:
      offsets = scalars.pop(0)
      for n, (axis, _) in enumerate(split):  # A padded step fetches the last real step's blocks.
        steps[axis.number] = jnp.minimum(steps[axis.number] + offsets[n], axis.steps - 1)
    indices = evaluate.run(jaxpr, steps + scalars)
    for axis, _ in split:
      if walk := axis.walks[number]:
        indices[walk.dim] = args[axis.number]
    return indices

  return jax_internals.simplified(jax_internals.trace(index_map, grid.index_map_avals))


def _kernel(jaxpr: Jaxpr, avals: Sequence[Any], old: Any, grid: Any, split: Splits) -> Jaxpr:
  """The body with global positions, which does nothing at a padded step."""
  visible = positions.visible_axes(grid)

  def kernel(*refs: Any) -> list[Any]:
    if not split:
      return evaluate.run(jaxpr, refs)
    steps = {axis: pl.program_id(n) for n, axis in enumerate(visible)}
    real: Any = True
    for n, (axis, part) in enumerate(split):
      steps[axis.number] += refs[0][n]
      if part.chunk * part.group.size > axis.steps:
        real &= steps[axis.number] < np.int32(axis.steps)

    def renumber(eqn: JaxprEqn, _: list[Any]) -> list[Any] | None:
      if eqn.primitive.name == "num_programs":  # Of an axis with a dynamic size.
        return [pl.num_programs(visible.index(positions.visible_axes(old)[eqn.params["axis"]]))]
      axis = positions.grid_axis_of(eqn, old)
      return None if axis is None else [steps[axis]]

    @pl.when(real)
    def _() -> None:
      evaluate.run(jaxpr, refs[1:], renumber)

    def fill_padding() -> None:
      """No result depends on it, but a sanitized run wants every output written."""
      for ref in refs[1:][old.slice_block_ops][old.num_inputs :]:
        ref[...] = jnp.zeros(ref.shape, ref.dtype)

    if real is not True:
      pl.when(~real)(fill_padding)

    return []

  traced = jax_internals.simplified(jax_internals.trace(kernel, avals))
  return traced.replace(debug_info=jaxpr.debug_info.with_unknown_names())
