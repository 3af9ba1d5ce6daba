"""Lowers a `pl.kernel` or `core_map`: its operands here, and its body as the kind of mesh says."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import avals, grid_call, lowering, names, refs
from smalti.pallas.frontend.interface import Interface
from smalti.pallas.frontend.semantics import Semantics


@dataclasses.dataclass(frozen=True)
class Call:
  """`jaxpr` is to run on every member of `mesh`. It takes `operands`, and then `scratch`."""

  ctx: lowering.Context
  mesh: Any
  jaxpr: Any
  operands: Sequence[lowering.Lowered]  # Whole arrays, and scalars that the kernel closes over.
  scratch: Sequence[tuple[avals.Aval, str]]  # Types and names. Who shares it is up to the mesh.


Launcher = Callable[[Call], None]

# By the name of the mesh's class, so that a backend's modules are only imported by its users.
LAUNCHERS: dict[str, Launcher] = {}


def launcher(*meshes: str) -> Callable[[Launcher], Launcher]:
  def register(function: Launcher) -> Launcher:
    LAUNCHERS.update(dict.fromkeys(meshes, function))
    return function

  return register


@launcher("Mesh")
def _launch_on_gpu(call: Call) -> None:
  if getattr(call.mesh, "core_type", None) != "gpu":
    raise avals.Unsupported(f"a mesh of type {type(call.mesh).__name__} is not supported")
  from smalti.pallas.frontend.gpu import launch  # It brings in the whole of JAX's Mosaic GPU.

  launch.launch(call)


def _launcher_of(mesh: Any) -> Launcher:
  for kind in type(mesh).__mro__:
    if kind.__name__ in LAUNCHERS:
      return LAUNCHERS[kind.__name__]
  raise avals.Unsupported(f"a mesh of type {type(mesh).__name__} is not supported")


def lower(
  in_avals: Sequence[avals.Aval],
  out_avals: Sequence[avals.Aval],
  params: Mapping[str, Any],
  semantics: Semantics,
) -> Interface:
  programs = list(zip(params["meshes"], params["jaxprs"]))
  for mesh, _ in programs:
    grid_call.reject_sparse_core(getattr(mesh, "core_type", None))
  if len(programs) > 1:
    raise avals.Unsupported("it has a body for each of several meshes")
  ((mesh, jaxpr),) = programs
  launch = _launcher_of(mesh)
  kernel = grid_call.new_kernel(jaxpr, params["name"])
  aliases = dict(params["input_output_aliases"])
  interface = Interface(kernel, list(in_avals), out_avals, aliases, semantics)
  interface.configure(params["compiler_params"])
  b = Builder(kernel.body, kernel.loc)
  arguments = list(zip((v.aval for v in jaxpr.invars), names.of_refs(jaxpr)))
  inputs, count = len(in_avals), len(in_avals) + len(out_avals)

  def operand(i: int, aval: avals.Aval, name: str) -> lowering.Lowered:
    if not avals.is_ref(aval):
      return b.load(interface.input(i, name, "smem"))
    space = avals.memory_space(aval)
    if i < inputs:
      return refs.Strided(interface.input(i, name, space))
    return refs.Strided(interface.output(i - inputs, name, space))

  operands = [operand(i, *argument) for i, argument in enumerate(arguments[:count])]
  launch(Call(lowering.Context(b, interface), mesh, jaxpr, operands, arguments[count:]))
  interface.finish()
  return interface
