"""Lowers a `pallas_call`: its grid, blocks, scratch and body."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import interpreters, launches
from smalti.pallas.compat.backends import Backend
from smalti.pallas.frontend import (
  avals,
  blocks,
  call_parameters,
  locations,
  lowering,
  names,
  nesting,
  refs,
)
from smalti.pallas.frontend.interface import Interface
from smalti.pallas.frontend.scratch import allocate
from smalti.pallas.frontend.semantics import Semantics, Target
from smalti.pallas.frontend.tpu import megacore


def new_kernel(jaxpr: Any, name: str | None) -> ir.Kernel:
  return ir.Kernel(*names.of_kernel(jaxpr, name))


def kernel_of_call(params: Mapping[str, Any]) -> ir.Kernel:
  """An empty kernel with the name and place of one that any primitive launches."""
  return new_kernel(params.get("jaxpr") or params["jaxprs"][0], params["name"])


def lower(
  in_avals: Sequence[avals.Aval],
  out_avals: Sequence[avals.Aval],
  params: Mapping[str, Any],
  semantics: Semantics,
) -> Interface:
  nesting.admit(params)
  call_parameters.require_known(params, semantics)
  declared = _declared_semantics(params["compiler_params"], params["grid_mapping"])
  lower_as = functools.partial(_lower, in_avals, out_avals, params, semantics, declared)
  return lower_as(megacore.plan(params, semantics, declared, lambda: lower_as(None).kernel))


def _lower(
  in_avals: Sequence[avals.Aval],
  out_avals: Sequence[avals.Aval],
  params: Mapping[str, Any],
  semantics: Semantics,
  declared: tuple[str | None, ...],
  split: megacore.Split | None,
) -> Interface:
  jaxpr, mapping = params["jaxpr"], params["grid_mapping"]
  kernel = new_kernel(jaxpr, params["name"])
  first = mapping.num_dynamic_grid_bounds
  aliases = {first + i: j for i, j in params["input_output_aliases"]}
  uses = [blocks.Use.of(jaxpr, var) for var in jaxpr.invars]
  first_output = mapping.num_index_operands + mapping.num_inputs
  copied = {}  # From an input to the output that merely starts with its contents.
  if semantics.target is Target.HLO_INTERPRETER and not interpreters.shares_aliased_arrays():
    copied = {i: j for i, j in aliases.items() if uses[i - first] != blocks.Use(False, False)}
    aliases = {i: j for i, j in aliases.items() if i not in copied}
  interface = Interface(kernel, list(in_avals), out_avals, aliases, semantics)
  interface.configure(params["compiler_params"])
  b = Builder(kernel.body, kernel.loc)
  arguments = list(zip((v.aval for v in jaxpr.invars), names.of_grid_refs(jaxpr, mapping)))

  if any(isinstance(n, int) and n < 0 for n in mapping.grid):
    raise ValueError(f"Kernel `{kernel.name}` at {kernel.loc} has a negative size in its grid.")
  if any(aval.shape for aval in in_avals[:first]):
    raise ValueError(f"Kernel `{kernel.name}` at {kernel.loc} has an array as a size in its grid.")
  bounds = (b.load(interface.input(i, "a grid size", ir.Space.SMEM)) for i in range(first))
  sizes = [b.index(n if isinstance(n, int) else next(bounds)) for n in mapping.grid]
  scalars = [
    refs.Strided(interface.input(first + i, name, ir.Space.SMEM))
    for i, (_, name) in enumerate(arguments[: mapping.num_index_operands])
  ]
  windowed = arguments[mapping.slice_block_ops]
  for i, j in copied.items():
    (in_aval, in_name), (out_aval, out_name) = arguments[i - first], arguments[first_output + j]
    source = interface.input(i, in_name, avals.memory_space(in_aval))
    b.copy(interface.output(j, out_name, avals.memory_space(out_aval)), source, source.shape)

  with contextlib.ExitStack() as scopes:
    share = scopes.enter_context(megacore.share(b, sizes, split))
    scalars = [refs.Strided(share.prefetched(b, ref.value)) for ref in scalars]
    scratch = [allocate(b, aval, name) for aval, name in arguments[len(scalars) + len(windowed) :]]
    steps = scopes.enter_context(b.grid(share.sizes, declared))
    ids = [b.convert(b.add(i, start), dtypes.I32) for i, start in zip(steps, share.starts)]
    own_axes = [axis for axis in range(len(ids)) if axis not in mapping.vmapped_dims]
    ctx = lowering.Context(
      b,
      interface,
      program_ids=[ids[axis] for axis in own_axes],
      num_programs=[b.convert(sizes[axis], dtypes.I32) for axis in own_axes],
      axis_indices=dict(zip(launches.grid_names(mapping) or (), ids)),
      axis_sizes=dict(zip(launches.grid_names(mapping) or (), mapping.grid)),
      state=share.state,
    )
    partners = {i - first: first_output + j for i, j in aliases.items()}
    partners |= {j: i for i, j in partners.items()}
    windows = []
    for i, ((aval, name), block) in enumerate(zip(windowed, mapping.block_mappings), len(scalars)):
      is_output, space = i >= first_output, avals.memory_space(aval)
      if is_output:
        array = interface.output(i - first_output, name, space)
      else:
        array = interface.input(first + i, name, space)
      alias = uses[partners[i]] if partners.get(i, -1) >= len(scalars) else None
      argument = blocks.Argument(name, space, array, block.block_shape, is_output, uses[i], alias)
      place = locations.of_function(block.index_map_jaxpr)
      b.loc = kernel.loc if locations.is_library(place.file) else place
      indices = blocks.by_dimension(block, ctx.lower(block.index_map_jaxpr, *ids, *scalars))
      windows.append(blocks.lower(b, argument, indices, semantics))
    b.loc = kernel.loc
    if semantics.target is Target.HLO_INTERPRETER:  # It drops a step's writes to these.
      scalars = [_copied(b, ref) if use.writes else ref for ref, use in zip(scalars, uses)]
    if semantics.backend is Backend.MOSAIC_GPU or semantics.target is Target.GPU_INTERPRETER:
      from smalti.pallas.frontend.gpu import launch  # It brings in the whole of JAX's Mosaic GPU.

      launch.run_step(ctx, jaxpr, [*scalars, *windows, *scratch], [name for _, name in arguments])
    else:
      ctx.lower(jaxpr, *scalars, *windows, *scratch)
  if semantics.backend is not Backend.MOSAIC_TPU:
    from smalti.pallas.frontend.triton import launch as triton_launch  # As in `all_rules.py`.

    triton_launch.schedule(b, semantics, params["compiler_params"])
  interface.finish()
  return interface


def _copied(b: Builder, ref: refs.Strided) -> refs.Strided:
  own = b.alloc(ref.shape, ref.dtype, memory.buffer(ref.value).name, ir.Space.SMEM)
  b.copy(own, ref.value, ref.shape)
  return refs.Strided(own)


def _declared_semantics(compiler_params: Any, mapping: Any) -> tuple[str | None, ...]:
  """What the author claims of each grid axis: 'parallel', 'arbitrary', or nothing."""
  claims = iter(getattr(compiler_params, "dimension_semantics", None) or ())
  declared = [
    None if a in mapping.vmapped_dims else next(claims, None) for a in range(len(mapping.grid))
  ]
  return tuple(claim and str(getattr(claim, "value", claim)).lower() for claim in declared)
