"""`emit_pipeline` as a primitive, which it is only under `jax_use_emit_pipeline_primitive`."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from smalti.pallas.compat import probe

# Its module brings in the whole of JAX's TPU lowering.
_to_jaxpr = probe.function("jax._src.pallas.mosaic.pipeline:emit_pipeline_to_jaxpr")


def expand(
  avals: Sequence[Any],
  params: Mapping[str, Any],
  axis_names: Sequence[Hashable] | None,
  axis_sizes: Sequence[Any],
) -> Any:
  """A jaxpr of copies and a loop around `pipeline_body`, in a grid or mesh of these axes."""
  return _to_jaxpr(avals, grid_names=axis_names, grid_sizes=axis_sizes, **params)


@dataclasses.dataclass(frozen=True)
class Body:
  """The operands of a `pipeline_body`. Its jaxpr takes `scalars`, and then `windows`."""

  scalars: Sequence[Any]
  windows: Sequence[Any]
  program_ids: Sequence[Any]  # What its `program_id`s give, if JAX has left any in it.

  @staticmethod
  def of(jaxpr: Any, tree: Any, leaves: Sequence[Any]) -> Body:
    step, consts, windows = tree.unflatten(leaves)
    # From 0.12.1 it always takes the step, and its queries of the grid have been answered.
    takes_step = len(jaxpr.constvars) + len(jaxpr.invars) > len(consts) + len(windows)
    scalars = [*consts, *(jax.tree.leaves(step) if takes_step else ())]
    return Body(scalars, windows, () if isinstance(step, tuple) else step.index)


def takes_short_blocks() -> bool:
  """Whether JAX lets a TPU's block in VMEM have 1, 2 or 4 rows, which its copies then retile."""
  if jax.__version_info__ < (0, 12, 2):
    return False
  return probe.require("jax._src.pallas.mosaic.lowering:is_libtpu_at_least")("0.0.54")
