"""Splits the blocks of a `plgpu.kernel`.

The compiler finds the dimensions that each grid axis tiles, from all the kernel's accesses. On one
device the kernel has a smaller grid and sees its global position. Each access to a split array has
the start of the device's part taken from its index.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr, JaxprEqn

from smalti.xla_spmd.jaxprs import evaluate, jax_internals
from smalti.xla_spmd.kernels import grid_slices, positions, uses
from smalti.xla_spmd.kernels.grid_slices import Axis, LocalCall
from smalti.xla_spmd.rules.rule import Operation


@dataclasses.dataclass(frozen=True)
class _Access:
  """Where an equation has a ref to global memory, and the transforms that it applies to it."""

  ref: int
  tree: str  # The parameter that holds their structure.
  first_leaf: int

  @staticmethod
  def of(eqn: JaxprEqn) -> "_Access | None":
    match eqn.primitive.name:
      case "get" | "load":
        return _Access(0, "tree", 1)
      case "swap" | "store" | "addupdate":
        return _Access(0, "tree", 2)
      case "async_prefetch":
        return _Access(0, "ref_transforms_treedef", 1)
      case "copy_gmem_to_smem":
        return _Access(0, "src_transforms_treedef", 2 + eqn.params.get("has_barrier", True))
      case "copy_smem_to_gmem":
        first = 2 + eqn.params["src_transforms_treedef"].num_leaves
        return _Access(1, "dst_transforms_treedef", first)
    return None

  def leaves(self, eqn: JaxprEqn) -> slice:
    return slice(self.first_leaf, self.first_leaf + eqn.params[self.tree].num_leaves)

  def transforms(self, eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    return eqn.params[self.tree].unflatten(operands[self.leaves(eqn)])


def verdicts(op: Operation) -> list[tuple[Axis, str | None]] | str:
  (mesh,), (jaxpr,) = op.params["meshes"], op.params["jaxprs"]
  facts = grid_slices.facts_of(op.target, op.name, op.operands, op.results, op.params)
  if facts.failure or not mesh.grid:
    return facts.failure or "it has no grid of blocks"
  if not positions.can_renumber(jaxpr):
    return positions.CANNOT_RENUMBER
  found, tensors = [], uses.canonical(op)
  every_use = list(uses.in_kernel(op))
  aliases = list(op.params["input_output_aliases"].items())
  for number, (steps, tilings) in enumerate(zip(mesh.grid, facts.tilings)):
    fixed = {
      tensor
      for eqn, operands, _ in every_use
      for position, tensor in enumerate(operands)
      if tensor is not None and (t := tilings[tensor]) and not _can_rebase(eqn, position, t.dim)
    }
    axis = Axis(number, steps, [None if n in fixed else t for n, t in zip(tensors, tilings)])
    found.append((axis, grid_slices.obstacle(op, axis, facts, aliases)))
  return found


def local_mesh(mesh: Any, call: LocalCall) -> Any:
  return dataclasses.replace(mesh, grid=call.grid(mesh.grid))


def run(call: LocalCall, refs: Sequence[Any], offsets_ref: Any) -> None:
  """A `mesh_call.Body`."""
  params = call.site.eqn.params
  (mesh,), (jaxpr,) = params["meshes"], params["jaxprs"]
  tensors = {id(ref): n for n, ref in enumerate(refs[: len(call.operands) + len(call.results)])}

  def run_with_offsets(body: Jaxpr, *args: Any) -> list[Any]:
    with jax_internals.context_of(body.eqns[0]):
      offsets = {run.axis.number: offsets_ref[n] for n, run in enumerate(call.runs)}

    def override(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any] | None:
      if (axis := _grid_axis_of(eqn, mesh)) in offsets:
        return [evaluate.bind(eqn, operands, {})[0] + offsets[axis]]
      access = _Access.of(eqn)
      if access is None or (tensor := tensors.get(id(operands[access.ref]))) is None:
        return None
      transforms = access.transforms(eqn, operands)
      for run in call.runs:
        if tiling := run.axis.tilings[tensor]:
          start = offsets[run.axis.number] * np.int32(tiling.block)
          transforms = _rebased(transforms, tiling.dim, start, refs[tensor].shape[tiling.dim])
      operands[access.leaves(eqn)], tree = jax.tree.flatten(transforms)
      return evaluate.bind(eqn, operands, {access.tree: tree})

    return evaluate.run(body, args, override)

  # `plgpu.kernel` puts its author's function in a scope, by which messages find its names.
  if [eqn.primitive.name for eqn in jaxpr.eqns] == ["run_scoped"]:
    evaluate.run(jaxpr, refs, lambda eqn, args: evaluate.in_scope(eqn, args, run_with_offsets))
  else:
    run_with_offsets(jaxpr, *refs)


def _grid_axis_of(eqn: JaxprEqn, mesh: Any) -> int | None:
  if eqn.primitive.name == "axis_index" and eqn.params["axis_name"] in mesh.grid_names:
    return mesh.grid_names.index(eqn.params["axis_name"])
  return eqn.params["axis"] if eqn.primitive.name == "program_id" else None


def _can_rebase(eqn: JaxprEqn, position: int, dim: int) -> bool:
  access = _Access.of(eqn)
  if access is None or access.ref != position:
    return False
  return _path(access.transforms(eqn, eqn.invars), dim) is not None


def _path(transforms: Sequence[Any], dim: int) -> list[int] | None:
  """Where `dim` is in each transform, as far as the first that does not take all of it.

  None if one of those is other than an index of slices and scalars.
  """
  path = []
  for transform in transforms:
    if getattr(transform, "int_indexer_shape", None) != ():
      return None
    path.append(dim)
    index = transform.indices[dim]
    numbers = (index.start, index.size, index.stride) if isinstance(index, pl.Slice) else ()
    if not all(isinstance(n, int) for n in numbers) or numbers != (0, transform.shape[dim], 1):
      return path
    dim = sum(isinstance(earlier, pl.Slice) for earlier in transform.indices[:dim])
  return None


def _rebased(transforms: Sequence[Any], dim: int, start: Any, size: int) -> Any:
  """`transforms` for a ref that holds only `size` elements of `dim`, from `start` on."""
  path, changed = _path(transforms, dim), list(transforms)
  assert path is not None
  for n, d in enumerate(path):
    indices, shape = list(transforms[n].indices), list(transforms[n].shape)
    if n + 1 < len(path):
      indices[d] = pl.Slice(0, size)
    elif isinstance(indices[d], pl.Slice):
      indices[d] = pl.Slice(indices[d].start - start, indices[d].size, indices[d].stride)
    else:
      indices[d] -= start
    shape[d] = size
    changed[n] = dataclasses.replace(transforms[n], indices=tuple(indices), shape=tuple(shape))
  return tuple(changed) if isinstance(transforms, tuple) else changed
