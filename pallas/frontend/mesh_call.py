"""Lowers a `pl.kernel` or `core_map`: its operands here, and its body as the kind of mesh says."""

from collections.abc import Mapping, Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import sparsecore
from smalti.pallas.frontend import avals, call_parameters, grid_call, lowering, names, nesting, refs
from smalti.pallas.frontend.interface import Interface
from smalti.pallas.frontend.launchers import Call, launcher, launcher_of
from smalti.pallas.frontend.semantics import Semantics


@launcher("Mesh")
def _launch_on_gpu(call: Call) -> None:
  if getattr(call.mesh, "core_type", None) != "gpu":
    raise avals.Unsupported(f"a mesh of type {type(call.mesh).__name__} is not supported")
  from smalti.pallas.frontend.gpu import launch  # It brings in the whole of JAX's Mosaic GPU.

  launch.launch(call)


def lower(
  in_avals: Sequence[avals.Aval],
  out_avals: Sequence[avals.Aval],
  params: Mapping[str, Any],
  semantics: Semantics,
) -> Interface:
  nesting.admit(params)
  call_parameters.require_known(params, semantics)
  programs = list(zip(params["meshes"], params["jaxprs"]))
  if len(programs) > 1 and not sparsecore.is_involved(params):
    raise avals.Unsupported("it has a body for each of several meshes, and none is a SparseCore's")
  jaxpr = params["jaxprs"][0]
  kernel = grid_call.new_kernel(jaxpr, params["name"])
  aliases = dict(params["input_output_aliases"])
  interface = Interface(kernel, list(in_avals), out_avals, aliases, semantics)
  interface.configure(params["compiler_params"])
  b = Builder(kernel.body, kernel.loc)
  arguments = list(zip((v.aval for v in jaxpr.invars), names.of_refs(jaxpr)))
  inputs, count = len(in_avals), len(in_avals) + len(out_avals)

  def operand(i: int, aval: avals.Aval, name: str) -> lowering.Lowered:
    if not avals.is_ref(aval):
      return b.load(interface.input(i, name, ir.Space.SMEM))
    space = avals.memory_space(aval)
    if i < inputs:
      return refs.Strided(interface.input(i, name, space))
    return refs.Strided(interface.output(i - inputs, name, space))

  operands = [operand(i, *argument) for i, argument in enumerate(arguments[:count])]
  ctx = lowering.Context(b, interface)
  calls = [Call(ctx, mesh, body, operands, arguments[count:]) for mesh, body in programs]
  if sparsecore.is_involved(params):
    from smalti.pallas.frontend.sparsecore import launch  # As in `all_rules.py`.

    launch.launch(calls)
  else:
    launcher_of(calls[0].mesh)(calls[0])
  interface.finish()
  return interface
