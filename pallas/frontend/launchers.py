"""The table of how a kernel's body is launched on each kind of mesh. Each backend adds its own."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from smalti.pallas.frontend import avals, lowering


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


def launcher_of(mesh: Any) -> Launcher:
  for kind in type(mesh).__mro__:
    if kind.__name__ in LAUNCHERS:
      return LAUNCHERS[kind.__name__]
  raise avals.Unsupported(f"a mesh of type {type(mesh).__name__} is not supported")
