"""Where a kernel asks for its position in the grid."""

from typing import Any

from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn

from smalti.xla_spmd.jaxprs import evaluate

CANNOT_RENUMBER = "it asks for its grid position inside a construct that cannot be rewritten"


def visible_axes(grid: Any) -> list[int]:
  """The grid axes that the kernel numbers: those that `vmap` did not add."""
  return [axis for axis in range(len(grid.grid)) if axis not in grid.vmapped_dims]


def grid_axis_of(eqn: JaxprEqn, grid: Any) -> int | None:
  """The grid axis whose position `eqn` asks for, if it does."""
  if eqn.primitive.name == "program_id":
    return visible_axes(grid)[eqn.params["axis"]]
  if eqn.primitive.name == "axis_index" and eqn.params["axis_name"] in (grid.grid_names or ()):
    # Counted from the end, since an older JAX has no entry for an axis that `vmap` has added.
    return len(grid.grid) - len(grid.grid_names) + grid.grid_names.index(eqn.params["axis_name"])
  return None


def can_renumber(kernel: Jaxpr) -> bool:
  """Whether every `program_id` is where `evaluate.run` reaches it."""
  return not any(
    inner.primitive.name in ("program_id", "num_programs", "axis_index")
    for eqn in evaluate.equations(kernel)
    if evaluate.bodies(eqn, list(eqn.invars)) is None
    for jaxpr in core.jaxprs_in_params(eqn.params)
    for inner in evaluate.equations(jaxpr)
  )
