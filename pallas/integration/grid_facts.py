"""Proves for the partitioner which steps of a kernel's grid can run on different devices.

Nothing is compiled, so it serves kernels for real chips too, and while Smalti is off.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from smalti.jaxlib_ext.jaxprs import grids
from smalti.mosaic import ir
from smalti.mosaic.analysis import accumulation, independence, memory
from smalti.mosaic.analysis.independence import Cause
from smalti.mosaic.cpu import pipeline
from smalti.mosaic.ir import errors, ops
from smalti.mosaic.passes import forward_scalars
from smalti.pallas.compat import backends
from smalti.pallas.frontend import avals, names
from smalti.pallas.frontend.interface import Interface
from smalti.pallas.frontend.semantics import Semantics
from smalti.pallas.integration import hook, settings


def analyze(
  primitive: str,
  in_avals: Sequence[Any],
  out_avals: Sequence[Any],
  params: Mapping[str, Any],
  platform: str,
) -> grids.GridFacts:
  """A `grids.Analysis`."""
  current = settings.current()
  semantics = current.semantics(params) if current else Semantics.of_call(params, None)
  backend = semantics.backend or backends.backend_of(params, platform)
  nothing = grids.GridFacts(backend.value if backend else None)
  frontend = next(lower for known, lower in hook.FRONTENDS.items() if known.name == primitive)
  try:
    interface = frontend(
      in_avals, out_avals, params, dataclasses.replace(semantics.on_one_core(), backend=backend)
    )
  except (avals.Unsupported, errors.UnsupportedError, TypeError, ValueError) as error:
    # If the kernel is at fault, whatever compiles it will say so.
    reason = str(error).partition(". `smalti.enable")[0]
    return dataclasses.replace(nothing, failure=f"its steps cannot be analysed: {reason}")

  arrays = _arrays(interface, len(in_avals))
  forward_scalars.run(interface.kernel)
  pipeline.schedule(interface.kernel)
  grid = next((op for op in interface.kernel.body.ops if isinstance(op, ops.Grid)), None)
  if grid is None:
    return dataclasses.replace(nothing, failure=independence.ON_CORES)
  vmapped = getattr(params.get("grid_mapping"), "vmapped_dims", ())

  def is_harmless(found: independence.Dependence) -> bool:
    """Devices may print in any order, and `vmap` promises that no scratch passes along its axis."""
    return found.cause is Cause.PRINT or (found.cause is Cause.SCRATCH and found.axis in vmapped)

  ordered = independence.dependences(grid, is_harmless)
  reasons = [f"must run in order: {d.reason}" if d else None for d in ordered]
  by_array = [independence.tilings(grid, x) if x else [None] * len(reasons) for x in arrays]
  tilings = tuple(tuple(t and grids.Tiling(*t) for t in row) for row in zip(*by_array))
  if backend is backends.Backend.MOSAIC_GPU:
    for array, own in list(zip(arrays, by_array))[len(in_avals) :]:
      for axis, tiling in enumerate(own):
        if array and tiling and _may_spill(grid, array, tiling[0]):
          reasons[axis] = "would leave a store contiguous, and a GPU does not clip its overhang"
  summed = None
  # A GPU's blocks run at once, so those that accumulate in one place race.
  is_in_order = params["interpret"] is True or not backend or backend.platform == "tpu"
  if primitive == "pallas_call" and is_in_order and any(reasons) and not interface.aliases:
    summed = _accumulation(grid, reasons, arrays[len(in_avals) :], params)
  return grids.GridFacts(nothing.backend, None, tuple(reasons), tilings, summed)


def _may_spill(grid: ops.Grid, array: ir.Value, dim: int) -> bool:
  """Whether a store could run on into the next row, were `dim` no longer than its window."""
  overhung = independence.overhung_dims(grid, array)
  return any(d < dim and math.prod(array.shape[:d]) > 1 for d in overhung)


def _arrays(interface: Interface, num_inputs: int) -> list[ir.Value | None]:
  """The ref of each operand and then each result. An aliased pair has one."""
  refs = {op.index: op.result for op in interface.kernel.body.ops if isinstance(op, ops.Operand)}
  sources = {output: source for source, output in interface.aliases.items()}
  outputs = [sources.get(n, len(interface.in_avals) + n) for n in range(len(interface.out_avals))]
  return [refs.get(index) for index in (*range(num_inputs), *outputs)]


def _accumulation(
  grid: ops.Grid,
  reasons: Sequence[str | None],
  results: Sequence[ir.Value | None],
  params: Mapping[str, Any],
) -> grids.Accumulation | None:
  found = accumulation.find(grid)
  if found is None or any(reasons[: found.axes[0]]):
    return None
  if any("parallel" in (grid.declared[axis] or "") for axis in found.axes):
    return None  # So do a TPU's cores.
  called = names.of_grid_refs(params["jaxpr"], params["grid_mapping"])
  buffers = [found.accumulators[x] for x in results if x and x in found.accumulators]
  held = [memory.buffer(root).name for root in buffers]
  if len(held) < len(results) or any(called.count(name) != 1 for name in held):
    return None
  return grids.Accumulation(found.axes, found.kind, tuple(map(called.index, held)))
