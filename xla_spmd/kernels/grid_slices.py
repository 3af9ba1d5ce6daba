"""Calls a `pallas_call` on one device's slice of its grid.

The kernel gets one more ref, with the offset of each split axis. Adding it keeps the global meaning
of `program_id`; `num_programs` is a constant in the traced kernel, and so keeps its own.

All devices run one kernel, which skips the steps past the end of the grid. Where a block overhangs
its array, the last device runs a second one instead, on arrays that end where the whole ones do.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr, JaxprEqn

from smalti.jaxlib_ext.arrays import uneven
from smalti.jaxlib_ext.jaxprs.grids import GridSlice, Tiling
from smalti.xla_spmd.jaxprs import evaluate, jax_internals
from smalti.xla_spmd.kernels import positions
from smalti.xla_spmd.rules import edges
from smalti.xla_spmd.rules.rule import Site, Split, shape_of


@dataclasses.dataclass(frozen=True)
class Axis:
  """A grid axis that can be split."""

  number: int
  steps: int
  tilings: Sequence[Tiling | None]  # For each operand, and then each result.


@dataclasses.dataclass(frozen=True)
class Backend:
  """What the rewriting needs to know of the compiler that the kernel goes to."""

  prefetches_scalars: bool  # The GPU backends do not.
  is_mosaic_gpu: bool


@dataclasses.dataclass(frozen=True)
class _Run:
  """The steps of an axis that one device runs."""

  axis: Axis
  split: Split
  steps: int
  is_padded: bool  # Whether some device's last steps are past the end of the grid.


def call(
  site: Site, operands: Sequence[Any], split: Sequence[tuple[Axis, Split]], backend: Backend
) -> list[Any]:
  whole = [shape_of(var.aval) for var in (*site.eqn.invars, *site.eqn.outvars)]
  overhanging = [
    (axis, part)
    for axis, part in split
    if any(t and shape[t.dim] % t.block for t, shape in zip(axis.tilings, whole))
  ]

  def run(is_last: Sequence[bool]) -> list[Any]:
    shapes = [list(shape) for shape in (*map(jnp.shape, operands), *site.shapes)]
    runs = {a.number: _Run(a, s, s.chunk, s.chunk * s.group.size > a.steps) for a, s in split}
    for (axis, part), last in zip(overhanging, is_last):
      first = part.last * part.chunk
      runs[axis.number] = _Run(axis, part, axis.steps - first if last else part.chunk, False)
      for local, shape, tiling in zip(shapes, whole, axis.tilings):
        if last and tiling:
          local[tiling.dim] = shape[tiling.dim] - first * tiling.block
    cut = [x if not s else uneven.resize(x, tuple(s)) for x, s in zip(operands, shapes)]
    results = _bind(site, cut, shapes[len(cut) :], list(runs.values()), backend)
    return list(map(uneven.resize, results, site.shapes))

  return edges.without_padding(site, [part for _, part in overhanging], run)


def _bind(
  site: Site,
  operands: list[Any],
  out_shapes: Sequence[Sequence[int]],
  runs: Sequence[_Run],
  backend: Backend,
) -> list[Any]:
  params = site.eqn.params
  old = params["grid_mapping"]
  grid, compiler_params = _local_grid(old, params["compiler_params"], runs)
  avals = [jax_internals.on_this_mesh(aval) for aval in params["jaxpr"].in_avals]
  shapes = [*map(jnp.shape, operands[len(operands) - old.num_inputs :]), *out_shapes]
  first_block = len(operands) - old.num_inputs
  changes: dict[str, Any] = {}

  # The offsets come last among the prefetched scalars, or else last among the inputs, so that the
  # kernel's own keep their numbers in messages.
  at = old.num_index_operands + (0 if backend.prefetches_scalars else old.num_inputs)
  own_mappings = []
  if runs:
    offsets = jnp.stack([run.split.start() for run in runs])
    position = old.num_dynamic_grid_bounds + at
    operands = [*operands[:position], offsets, *operands[position:]]
    if backend.prefetches_scalars:
      avals.insert(at, jax_internals.prefetched_ref(offsets))
      grid = _prefetching(grid, avals[at])
    else:
      own_mappings = [jax_internals.whole_array_mapping(offsets, grid, backend.is_mosaic_gpu)]
      avals.insert(at, own_mappings[0].block_aval)
      grid = grid.replace(num_inputs=old.num_inputs + 1)
    aliases = params["input_output_aliases"]
    changes["input_output_aliases"] = tuple((i + (i >= at), o) for i, o in aliases)
    changes["metadata"] = metadata(site.eqn, [run.axis for run in runs], position)

  with grid.trace_env():
    mappings = [
      mapping.replace(
        array_aval=jax_internals.on_this_mesh(mapping.array_aval, shape),
        block_aval=jax_internals.on_this_mesh(mapping.block_aval),
        index_map_jaxpr=_index_map(mapping.index_map_jaxpr, first_block + n, grid, runs, backend),
      )
      for n, (mapping, shape) in enumerate(zip(old.block_mappings, shapes))
    ]
    mappings[old.num_inputs : old.num_inputs] = own_mappings
    kernel = _kernel(params["jaxpr"], avals, at, old, grid, runs)

  return site.bind(
    *operands,
    jaxpr=kernel,
    compiler_params=compiler_params,
    grid_mapping=grid.replace(block_mappings=tuple(mappings)),
    out_avals=tuple(map(jax_internals.on_this_mesh, params["out_avals"], out_shapes)),
    **changes,
  )


def metadata(eqn: JaxprEqn, axes: Sequence[Axis], offsets: int) -> Any:
  """The `metadata` of `eqn` once `axes` are split, and their offsets are the operand `offsets`."""
  shapes = [shape_of(var.aval) for var in (*eqn.invars, *eqn.outvars)]
  tilings = list(zip(*(axis.tilings for axis in axes)))
  shapes.insert(offsets, (len(axes),))
  tilings.insert(offsets, (None,) * len(axes))
  part = GridSlice(tuple(axis.number for axis in axes), offsets, tuple(shapes), tuple(tilings))
  return jax_internals.FrozenDict({**(eqn.params["metadata"] or {}), **part.to_metadata()})


def _local_grid(old: Any, compiler_params: Any, runs: Sequence[_Run]) -> tuple[Any, Any]:
  """The grid mapping of one device's steps, and the compiler parameters that go with it."""
  sizes = list(old.grid)
  for run in runs:
    sizes[run.axis.number] = run.steps
  grid = old.replace(
    grid=tuple(sizes),
    index_map_avals=tuple(map(jax_internals.on_this_mesh, old.index_map_avals)),
    scratch_avals=tuple(map(jax_internals.on_this_mesh, old.scratch_avals)),
  )
  if not any(run.is_padded and run.axis.number in old.vmapped_dims for run in runs):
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
  jaxpr: Jaxpr, tensor: int, grid: Any, runs: Sequence[_Run], backend: Backend
) -> Jaxpr:
  """A split dimension is indexed by the local step, and any other as by the global one."""
  rank = len(grid.grid)

  def index_map(*args: Any) -> list[Any]:
    steps, scalars = list(args[:rank]), list(args[rank:])
    if runs and backend.prefetches_scalars:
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
  return traced.replace(debug_info=jaxpr.debug_info.with_unknown_names())


def _kernel(
  jaxpr: Jaxpr, avals: Sequence[Any], at: int, old: Any, grid: Any, runs: Sequence[_Run]
) -> Jaxpr:
  """The body with global positions, which does nothing at a padded step.

  `avals` are the types of its refs, of which the one `at` holds the offsets if there are `runs`.
  """
  visible = positions.visible_axes(grid)

  def kernel(*all_refs: Any) -> list[Any]:
    if not runs:
      return evaluate.run(jaxpr, all_refs)
    refs = [*all_refs[:at], *all_refs[at + 1 :]]
    steps = {axis: pl.program_id(n) for n, axis in enumerate(visible)}
    real: Any = True
    for n, run in enumerate(runs):
      if run.axis.number in steps:
        steps[run.axis.number] += all_refs[at][n]
      if run.is_padded:
        real &= steps[run.axis.number] < np.int32(run.axis.steps)

    def renumber(eqn: JaxprEqn, _: list[Any]) -> list[Any] | None:
      if eqn.primitive.name == "num_programs":  # Of an axis with a dynamic size.
        return [pl.num_programs(visible.index(positions.visible_axes(old)[eqn.params["axis"]]))]
      axis = positions.grid_axis_of(eqn, old)
      return None if axis is None else [steps[axis]]

    @pl.when(real)
    def _() -> None:
      evaluate.run(jaxpr, refs, renumber)

    def fill_padding() -> None:
      """No result depends on it, but a sanitized run wants every output written."""
      for ref in refs[old.slice_block_ops][old.num_inputs :]:
        ref[...] = jnp.zeros(ref.shape, ref.dtype)

    if real is not True:
      pl.when(~real)(fill_padding)

    return []

  traced = jax_internals.simplified(jax_internals.trace(kernel, avals))
  return jax_internals.named_like(traced, jaxpr, {at: "grid offsets"} if runs else {})
