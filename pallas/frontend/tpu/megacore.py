"""Splits a `pallas_call`'s grid between the cores of a chip, where the kernel depends on them.

Every other kernel is scheduled as on a chip that has one core.
"""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.chips import Chip
from smalti.pallas.compat.jax_internals import jax_core, state_types
from smalti.pallas.frontend import avals, peers
from smalti.pallas.frontend.semantics import Semantics

_CORES = 2  # Of every chip that has more than one.


@dataclasses.dataclass(frozen=True)
class Share:
  """The part of the grid that one core runs."""

  starts: Sequence[ir.Value]
  sizes: Sequence[ir.Value]
  state: Mapping[Hashable, Any] = dataclasses.field(default_factory=dict)  # For the context.

  def prefetched(self, b: Builder, operand: ir.Value) -> ir.Value:
    """A scalar-prefetch operand as this core has it: each core has a copy of its own."""
    if peers.Core not in self.state:
      return operand
    own = b.alloc(operand.shape, operand.dtype, memory.buffer(operand).name, ir.Space.SMEM)
    b.copy(own, operand, operand.shape)
    return own


def _addresses_cores(jaxpr: Any, axis_name: Hashable) -> bool:
  for eqn in jaxpr.eqns:
    device_id = None
    if eqn.primitive.name == "semaphore_signal":
      device_id, core_index = eqn.params["args_tree"].unflatten(eqn.invars)[3:5]
      if core_index is not None:
        return True
    elif eqn.primitive.name == "dma_start":
      device_id = eqn.params["tree"].unflatten(eqn.invars)[-1]
    if isinstance(device_id, Mapping) and not {axis_name, (axis_name,)}.isdisjoint(device_id):
      return True
  return any(_addresses_cores(inner, axis_name) for inner in jax_core.subjaxprs(jaxpr))


def _tracks_copies_on_each_core(jaxpr: Any, mapping: Any, chip: Chip | None) -> bool:
  """Whether the chip has two cores, and the kernel has semaphores and writes prefetched scalars.

  That is how a kernel remembers which copies are in flight, counting on each core to start afresh.
  """
  if chip is None or chip.platform != "tpu" or chip.cores < _CORES:
    return False
  scalars = jaxpr.invars[mapping.slice_index_ops]
  writes = any(state_types.WriteEffect(var) in jaxpr.effects for var in scalars)
  return writes and any(avals.is_semaphore(var.aval.dtype) for var in jaxpr.invars)


@contextlib.contextmanager
def share(
  b: Builder,
  params: Mapping[str, Any],
  semantics: Semantics,
  sizes: Sequence[ir.Value],
  declared: Sequence[str | None],
) -> Iterator[Share]:
  """Leaves `b` where each core runs. Cores take consecutive runs of the first parallel axis."""
  starts, sizes = [b.index(0)] * len(sizes), list(sizes)
  jaxpr, mapping = params["jaxpr"], params["grid_mapping"]
  names = mapping.grid_names or [None] * len(sizes)
  parallel = [a for a, claim in enumerate(declared) if claim in ("parallel", "core_parallel")]
  axis = next((a for a in parallel if (sizes[a].known or 0) > 1), None)
  if axis is None or not (
    _addresses_cores(jaxpr, names[axis])
    or _tracks_copies_on_each_core(jaxpr, mapping, semantics.chip)
  ):
    yield Share(starts, sizes)
    return
  steps = sizes[axis].known or 0
  count = min(steps, max(_CORES, getattr(semantics.interpreter_params, "num_cores_per_device", 1)))
  with b.fork(count) as core:
    run = -(-steps // count)
    starts[axis] = b.mul(core, run)
    sizes[axis] = b.apply("min", b.sub(steps, starts[axis]), run)
    state: dict[Hashable, Any] = {peers.Core: peers.Core(names[axis], core, count, b.region)}
    yield Share(starts, sizes, state)
