"""Calls a `pl.kernel` or `plgpu.kernel` on one device's part of its arrays.

Such a kernel addresses whole arrays by itself. On a GPU its blocks are split (`gpu_blocks.py`), and
on a TPU the steps of its `emit_pipeline` (`pipelines.py`).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from smalti.xla_spmd.jaxprs import evaluate, jax_internals
from smalti.xla_spmd.kernels import gpu_blocks, grid_slices, pipelines
from smalti.xla_spmd.kernels.grid_slices import LocalCall
from smalti.xla_spmd.rules.rule import Operation, Rule, register, replicated, shape_of

# Runs the kernel on its refs, given a ref to the offsets of the call's runs.
Body = Callable[[LocalCall, Sequence[Any], Any], None]


@register("mpmd_map")
def _mesh_call(op: Operation) -> Rule:
  meshes, jaxprs = op.params["meshes"], op.params["jaxprs"]
  name = op.params["name"] or jaxprs[0].debug_info.func_name
  if len(meshes) > 1:
    return replicated(op, f"the kernel {name} has a body for each of several meshes")
  if meshes[0].core_type == "gpu":
    bind = functools.partial(_bind, body=gpu_blocks.run, is_grid=True)
    return grid_slices.rule(op, name, gpu_blocks.verdicts(op), bind)
  if not pipelines.is_for_tensor_cores(meshes[0]):
    return replicated(op, f"the kernel {name} is for cores whose steps cannot be split")
  verdicts, accumulators = pipelines.verdicts(op)
  bind = functools.partial(_bind, body=pipelines.run, is_grid=False)
  return grid_slices.rule(op, name, verdicts, bind, accumulators)


def _bind(call: LocalCall, *, body: Body, is_grid: bool) -> list[Any]:
  """The offsets become the last operand. `is_grid` says that the runs are of the mesh's grid."""
  params, operands = call.site.eqn.params, list(call.operands)
  (mesh,), (jaxpr,), count = params["meshes"], params["jaxprs"], len(operands)
  arrays = [*map(jax.typeof, operands), *call.results]
  avals = [
    jax_internals.on_this_mesh(aval, shape_of(array), array.dtype if n >= count else None)
    for n, (aval, array) in enumerate(zip(jaxpr.in_avals, arrays))
  ]
  avals += map(jax_internals.on_this_mesh, jaxpr.in_avals[len(arrays) :])
  changes = {}
  if call.runs:
    operands.append(call.offsets())
    offsets = jax_internals.AbstractRef(jax.typeof(operands[-1]), mesh.default_memory_space)
    avals.insert(count, offsets)
    changes["metadata"] = call.metadata(count, is_grid=is_grid)
    mesh = gpu_blocks.local_mesh(mesh, call) if is_grid else mesh

  def kernel(*refs: Any) -> list[Any]:
    if not call.runs:
      return evaluate.run(jaxpr, refs)
    body(call, [*refs[:count], *refs[count + 1 :]], refs[count])
    return []

  with jax_internals.inside_kernel_on(mesh):
    traced = jax_internals.trace(kernel, avals)
  traced = jax_internals.named_like(traced, jaxpr, {count: "grid offsets"} if call.runs else {})
  return call.site.bind(
    *operands, meshes=(mesh,), jaxprs=(traced,), out_avals=tuple(call.results), **changes
  )
