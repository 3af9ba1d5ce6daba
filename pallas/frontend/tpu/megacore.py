"""Splits a `pallas_call`'s grid between the cores of a TPU.

A chip with two cores gives each a consecutive run of the first `parallel` axis. A core has its own
scratch, semaphores, blocks, prefetched scalars and random generator, and they start afresh. So
what one step leaves for the next does not reach the first step of the second core.

Steps that are proved independent cannot tell how they are split, and are left to the CPU's threads.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend.core import subjaxprs

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu import pipeline
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import launches, operands
from smalti.pallas.frontend import peers
from smalti.pallas.frontend.semantics import Semantics


@dataclasses.dataclass(frozen=True)
class Split:
  axis: int
  name: Hashable
  cores: int


def plan(
  params: Mapping[str, Any],
  semantics: Semantics,
  declared: Sequence[str | None],
  lower_whole: Callable[[], ir.Kernel],
) -> Split | None:
  """How to split the call, if its kernel could tell. `lower_whole` lowers it for one core."""
  mapping = params["grid_mapping"]
  sizes = [n if isinstance(n, int) else None for n in mapping.grid]
  names = launches.grid_names(mapping) or [None] * len(sizes)

  def along(axis: int, cores: int) -> Split:
    return Split(axis, names[axis], min(cores, sizes[axis] or cores))

  long = [axis for axis, size in enumerate(sizes) if size not in (0, 1)]
  parallel = [axis for axis in long if declared[axis] in ("parallel", "core_parallel")]
  if parallel and _addresses_cores(params["jaxpr"], names[parallel[0]]):
    return along(parallel[0], max(semantics.cores, 2))  # Such a kernel has no meaning on one.
  if semantics.on_chip:  # JAX declares the axes that `vmap` adds as parallel.
    parallel = [axis for axis in long if axis in parallel or axis in mapping.vmapped_dims]
  if not parallel or semantics.cores == 1 or _is_independent(lower_whole(), parallel[0]):
    return None
  return along(parallel[0], semantics.cores)


def _is_independent(kernel: ir.Kernel, axis: int) -> bool:
  """Whether nothing passes along `axis` in a core's own memory.

  An independent axis inside it shows that too: whatever passed would pass along that one as well.
  """
  pipeline.schedule(kernel)
  grids = [op for op in kernel.body.ops if isinstance(op, ops.Grid)]
  return all(
    any(free and size.known != 1 for free, size in zip(grid.independent[axis:], grid.sizes[axis:]))
    for grid in grids
  )


def _addresses_cores(jaxpr: Any, axis_name: Hashable) -> bool:
  for eqn in jaxpr.eqns:
    device_id = None
    if eqn.primitive.name == "semaphore_signal":
      signal = operands.SemaphoreSignal.of(eqn.params["args_tree"], eqn.invars)
      if signal.core_index is not None:
        return True
      device_id = signal.device_id
    elif eqn.primitive.name == "dma_start":
      device_id = operands.DmaStart.of(eqn.params["tree"], eqn.invars).device_id
    if isinstance(device_id, Mapping) and not {axis_name, (axis_name,)}.isdisjoint(device_id):
      return True
  return any(_addresses_cores(inner, axis_name) for inner in subjaxprs(jaxpr))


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


@contextlib.contextmanager
def share(b: Builder, sizes: Sequence[ir.Value], split: Split | None) -> Iterator[Share]:
  """Leaves `b` where each core runs. The caller makes the grid there."""
  starts, sizes = [b.index(0)] * len(sizes), list(sizes)
  if split is None:
    yield Share(starts, sizes)
    return
  steps = sizes[split.axis]
  run = b.apply("div", b.add(steps, split.cores - 1), split.cores)
  with b.fork(split.cores) as core:
    starts[split.axis] = b.mul(core, run)
    sizes[split.axis] = b.clamp(b.sub(steps, starts[split.axis]), 0, run)
    yield Share(starts, sizes, {peers.Core: peers.Core(split.name, core, split.cores, b.region)})
    (grid,) = (op for op in b.region.ops if isinstance(op, ops.Grid))
    grid.starts = starts
