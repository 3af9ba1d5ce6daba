"""The primitives that launch a kernel."""

from typing import Any

from jax._src.pallas import mpmd, pallas_call
from jax._src.pallas.mosaic import core as tpu_core

GRID_CALL: Any = pallas_call.pallas_call_p
MESH_CALL: Any = mpmd.mpmd_map_p  # Of `pl.kernel`, `plgpu.kernel` and `core_map`.


def is_tensor_core_mesh(mesh: object) -> bool:
  return isinstance(mesh, tpu_core.TensorCoreMesh)


def discharged_avals(arguments: tuple[Any, ...]) -> Any:
  """The types of a launch's operands, from the positional arguments of its discharge rule."""
  return getattr(arguments[0], "in_avals", arguments[0])  # From 0.11.1 they come in a context.


def grid_names(mapping: Any) -> tuple[Any, ...] | None:
  """A name for each axis of a named grid. One that `vmap` has added, at the front, has None."""
  names = mapping.grid_names  # An older JAX leaves those out.
  return names and (*[None] * (len(mapping.grid) - len(names)), *names)
