"""Splits the steps of the `emit_pipeline` in a TPU's `pl.kernel`.

Every device runs all that stands around the pipeline, which must touch no array that is split. The
pipeline's steps are those of a `pallas_call` whose scratch is what the body closes over, and that
call is what the compiler is asked about.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr, JaxprEqn

from smalti.jaxlib_ext.jaxprs import calls
from smalti.jaxlib_ext.jaxprs.grids import GridFacts, Tiling
from smalti.xla_spmd.jaxprs import evaluate, jax_internals
from smalti.xla_spmd.kernels import grid_slices, index_maps, uses
from smalti.xla_spmd.kernels.accumulators import Accumulators
from smalti.xla_spmd.kernels.grid_slices import Axis, LocalCall
from smalti.xla_spmd.rules.rule import Operation

_OPTIONS = (
  "core_axis core_axis_name dimension_semantics no_pipelining output_wait_read_only tiling "
  "trace_scopes"
).split()


def is_for_tensor_cores(mesh: Any) -> bool:
  return getattr(mesh.core_type, "name", None) == "TC"


def may_be_in(jaxpr: Jaxpr) -> bool:
  """Whether `jaxpr` calls a `pl.kernel` for a TPU, with copies that may be a pipeline's."""
  return any(
    inner.primitive.name == "dma_start"
    for eqn in evaluate.equations(jaxpr)
    if eqn.primitive.name == "mpmd_map" and is_for_tensor_cores(eqn.params["meshes"][0])
    for inner in evaluate.equations(eqn.params["jaxprs"][0])
  )


@dataclasses.dataclass(frozen=True)
class _Pipeline:
  """An `emit_pipeline` equation, and something for each of its operands."""

  eqn: JaxprEqn
  operands: Sequence[Any]

  @property
  def mapping(self) -> Any:
    return self.eqn.params["grid_mapping"]

  @property
  def parts(self) -> Any:
    return self.eqn.params["args_tree"].unflatten(self.operands)

  @property
  def arrays(self) -> list[Any]:
    """What each block mapping is of: an operand, or a view of one."""
    refs = self.eqn.params["refs_tree"].unflatten(self.parts.refs_flat)
    return jax.tree.leaves(refs, is_leaf=lambda x: hasattr(x, "transforms"))

  def is_used(self, position: int) -> bool:
    """Of the body's arguments: a step's indices, its number, and then the grid's sizes."""
    body = self.eqn.params["body_jaxpr"]
    return any(x is body.invars[position] for eqn in body.eqns for x in eqn.invars)

  def run_body(
    self,
    consts: Sequence[Any],
    steps: Sequence[Any],
    blocks: Sequence[Any],
    override: evaluate.Override | None,
  ) -> None:
    sizes = [jnp.int32(pl.num_programs(axis)) for axis in range(len(steps))]
    body = jax_internals.without_consts(self.eqn.params["body_jaxpr"])
    evaluate.run(body, [*consts, *steps, jnp.int32(0), *sizes, *blocks], override)


def verdicts(op: Operation) -> tuple[list[tuple[Axis, str | None]] | str, Accumulators | None]:
  every_use = list(uses.in_kernel(op))
  found = [use for use in every_use if use.eqn.primitive.name == "emit_pipeline"]
  if not found or not jax_internals.reads_pipelines():
    return "there is no `emit_pipeline`, or none that JAX can trace as a primitive", None
  if found[1:]:
    return "there is more than one `emit_pipeline`", None
  ((eqn, tensors, enclosing),) = found
  pipeline = _Pipeline(eqn, range(len(tensors)))
  mapping, grid = pipeline.mapping, pipeline.mapping.grid
  if not calls.PRIMITIVES.union(["run_scoped"]).issuperset(enclosing):
    return "its `emit_pipeline` is in a loop or a branch", None
  if pipeline.parts.dynamic_grid_spec or pipeline.parts.allocations is not None:
    return "its `emit_pipeline` has a dynamic grid, or buffers that it is given", None
  if mapping.vmapped_dims or pipeline.is_used(len(grid)):
    return "its `emit_pipeline` is vmapped, or counts its steps", None

  # An array can be split only if the pipeline's blocks are all that touches it.
  positions = [array if isinstance(array, int) else None for array in pipeline.arrays]
  touched = {tensor for n, tensor in enumerate(tensors) if n not in positions}
  touched.update(tensor for use in every_use if use.eqn is not eqn for tensor in use.tensors)
  blocked = [None if n is None else tensors[n] for n in positions]
  by_axis = [
    [index_maps.tiling(block, number, steps) for block in mapping.block_mappings]
    for number, steps in enumerate(grid)
  ]
  facts, refs = _facts(op, eqn, by_axis)
  if facts.failure:
    return facts.failure, None
  accumulators = None
  results = uses.canonical(op)[len(op.operands) :]
  # An accumulator stands for a result only if it is the one block of it that the pipeline writes.
  if blocked[mapping.num_inputs :] == results and not op.params["input_output_aliases"]:
    if facts.accumulation and touched.union(blocked[: mapping.num_inputs]).isdisjoint(results):
      accumulators = Accumulators.of(facts.accumulation, refs, mapping.num_inputs)
  if accumulators is None:
    facts = dataclasses.replace(facts, accumulation=None)

  def verdict(number: int, tilings: Sequence[Tiling | None]) -> tuple[Axis, str | None]:
    def tiling_of(tensor: int) -> Tiling | None:
      ways = {tiling for own, tiling in zip(blocked, tilings) if own == tensor}
      return ways.pop() if len(ways) == 1 and tensor not in touched else None

    axis = Axis(number, grid[number], list(map(tiling_of, uses.canonical(op))))
    if pipeline.is_used(len(grid) + 1 + number):
      return axis, "is shared by cores, and the body asks for its size"
    obstacle = grid_slices.obstacle(op, axis, facts, ())
    return axis, obstacle or index_maps.revisits(mapping, number)

  return [verdict(*pair) for pair in enumerate(by_axis)], accumulators


@dataclasses.dataclass(frozen=True)
class _Scratch:
  aval: Any

  def get_ref_aval(self) -> Any:
    is_ref = isinstance(self.aval, jax_internals.AbstractRef)
    return self.aval if is_ref else jax_internals.AbstractRef(self.aval)


def _facts(
  op: Operation, eqn: JaxprEqn, by_axis: Sequence[Sequence[Tiling | None]]
) -> tuple[GridFacts, Sequence[Any]]:
  """What is proved of the `pallas_call` that is like the pipeline, and the types of its refs."""
  from jax.experimental.pallas import tpu  # The kernel's author has imported it already.

  pipeline = _Pipeline(eqn, [jax_internals.on_this_mesh(x.aval) for x in eqn.invars])
  mapping, consts = pipeline.mapping, pipeline.parts.body_consts
  count = len(mapping.block_mappings)

  def spec(n: int, block: Any) -> pl.BlockSpec:
    """It stays at zero in a dimension that no axis tiles, which can only add dependences."""
    axes = {t.dim: axis for axis, tilings in enumerate(by_axis) if (t := tilings[n])}
    shape = [getattr(size, "block_size", None) for size in block.block_shape]
    return pl.BlockSpec(
      shape, lambda *steps: tuple(steps[axes[d]] if d in axes else 0 for d in range(len(shape)))
    )

  def kernel(*refs: Any) -> None:
    given = [
      ref if isinstance(aval, jax_internals.AbstractRef) else ref[...]
      for ref, aval in zip(refs[count:], consts)
    ]
    steps = [pl.program_id(axis) for axis in range(len(mapping.grid))]
    pipeline.run_body(given, steps, refs[:count], None)

  specs = [spec(*pair) for pair in enumerate(mapping.block_mappings)]
  arrays = [
    jax.ShapeDtypeStruct(block.array_aval.shape, block.array_aval.dtype)
    for block in mapping.block_mappings
  ]
  scratch: list[Any] = list(map(_Scratch, consts))
  like = pl.pallas_call(
    kernel,
    arrays[mapping.num_inputs :],
    grid=mapping.grid,
    in_specs=specs[: mapping.num_inputs],
    out_specs=specs[mapping.num_inputs :],
    scratch_shapes=scratch,
    compiler_params=tpu.CompilerParams(dimension_semantics=eqn.params["dimension_semantics"]),
  )
  try:
    jaxpr = jax.make_jaxpr(like)(*arrays[: mapping.num_inputs])
  except (NameError, NotImplementedError, TypeError, ValueError) as error:
    return GridFacts("mosaic", f"the steps of its `emit_pipeline` cannot be analysed: {error}"), ()
  (call,) = (e for e in evaluate.equations(jaxpr) if e.primitive.name == "pallas_call")
  inputs, outputs = ([var.aval for var in side] for side in (call.invars, call.outvars))
  facts = grid_slices.facts_of(op.target, "pallas_call", inputs, outputs, call.params)
  return facts, call.params["jaxpr"].in_avals


def run(call: LocalCall, refs: Sequence[Any], offsets_ref: Any) -> None:
  """A `mesh_call.Body`."""
  from jax.experimental.pallas import tpu

  def with_offsets(in_smem: Any) -> None:
    tpu.sync_copy(offsets_ref, in_smem)
    offsets = {run.axis.number: in_smem[n] for n, run in enumerate(call.runs)}

    def override(eqn: JaxprEqn, operands: list[Any]) -> list[Any] | None:
      if eqn.primitive.name != "emit_pipeline":
        return None
      _emit(_Pipeline(eqn, operands), call, refs, offsets)
      return []

    evaluate.run(call.site.eqn.params["jaxprs"][0], refs, override)

  pl.run_scoped(with_offsets, tpu.SMEM(offsets_ref.shape, offsets_ref.dtype))


def _emit(
  pipeline: _Pipeline, call: LocalCall, refs: Sequence[Any], offsets: dict[int, Any]
) -> None:
  """The pipeline over this device's steps. `refs` are the kernel's own."""
  from jax.experimental.pallas import tpu

  mapping, parts = pipeline.mapping, pipeline.parts
  grid, map_consts = call.grid(mapping.grid), iter(parts.all_index_map_consts)

  def in_whole(local: Sequence[Any]) -> list[Any]:
    return [step + offsets[a] if a in offsets else step for a, step in enumerate(local)]

  def spec(block: Any, array: Any) -> pl.BlockSpec:
    jaxpr = block.index_map_jaxpr
    consts = list(itertools.islice(map_consts, len(jaxpr.consts)))
    tensor = next((n for n, ref in enumerate(refs) if ref is array), len(refs))

    def index_map(*local: Any) -> Any:
      indices = evaluate.run(jax_internals.without_consts(jaxpr), [*consts, *in_whole(local)])
      for run in call.runs:
        if tensor < len(run.axis.tilings) and (tiling := run.axis.tilings[tensor]):
          indices[tiling.dim] = local[run.axis.number]
      return block.index_map_out_tree.unflatten(indices)

    return dataclasses.replace(block.to_block_spec(), index_map=index_map)

  def body(*blocks: Any) -> None:
    local = [pl.program_id(axis) for axis in range(len(grid))]
    steps = in_whole(local)

    def step(override: evaluate.Override | None) -> None:
      pipeline.run_body(parts.body_consts, steps, blocks, override)

    if call.accumulators:
      own = [*blocks, *parts.body_consts]
      call.accumulators.step(step, own, grid, dict(enumerate(local)), dict(enumerate(steps)))
    else:
      step(None)

  specs = list(map(spec, mapping.block_mappings, pipeline.arrays))
  options = {name: pipeline.eqn.params[name] for name in _OPTIONS if name in pipeline.eqn.params}
  inputs, outputs = specs[: mapping.num_inputs], specs[mapping.num_inputs :]
  with jax_internals.pipelines_as_primitives():
    tpu.emit_pipeline(body, grid=grid, in_specs=inputs, out_specs=outputs, **options)(
      *pipeline.arrays
    )
