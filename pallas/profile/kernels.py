"""Lowers a kernel as far as the profiler reads it: to tile IR, as the chip would see it."""

import collections
import dataclasses
from collections.abc import Hashable, Mapping

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.ir import errors, ops, rewrite
from smalti.mosaic.passes import simplify
from smalti.pallas.check.calls import Call
from smalti.pallas.chips import Chip
from smalti.pallas.frontend import avals, names
from smalti.pallas.frontend.semantics import Semantics, Target
from smalti.pallas.integration import hook
from smalti.pallas.profile import slicing
from smalti.pallas.report.diagnostics import Place


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
  """It holds nothing of JAX's, so that it can be pickled."""

  name: str
  place: Place
  ir: ir.Kernel
  target: Target
  on_sparse_core: bool
  steering: Mapping[int, str]  # The names of the call's operands that its control follows from.
  devices: int  # How many must be simulated, since they differ or wait for each other.
  positions: Mapping[int, np.ndarray]  # The operands that give each device its place in the mesh.
  single_buffered: frozenset[ops.Block]


class Cache:
  """Gives one kernel for all the calls of it on the same shapes, however often it was traced."""

  def __init__(self, chip: Chip) -> None:
    self._chip = chip
    self._lowered: dict[Hashable, list[tuple[Call, Kernel]]] = collections.defaultdict(list)

  def lower(self, call: Call) -> Kernel:
    # Printing a large kernel for its identity takes long, so most are told apart without that.
    alike = self._lowered[call.name, call.place, call.devices, *call.in_avals, *call.out_avals]
    for other, kernel in alike:
      if other.params == call.params or other.identity == call.identity:
        return kernel
    alike.append((call, lower(call, self._chip)))
    return alike[-1][1]


def lower(call: Call, chip: Chip) -> Kernel:
  if call.platform not in (None, chip.platform):
    raise ValueError(
      f"`{call.name}` at {call.place} is a {call.platform.upper()} kernel, and {chip} is not one "  # type: ignore[union-attr]
      "of those. Name a chip that it is written for."
    )
  semantics = dataclasses.replace(Semantics.of_chip(call.params, chip), for_time=True)
  try:
    with call.context():
      frontend = hook.FRONTENDS[call.primitive]
      interface = frontend(call.in_avals, call.out_avals, call.params, semantics)
  except (avals.Unsupported, errors.UnsupportedError) as error:
    reason = str(error).partition(" `smalti.enable")[0]
    message = f"Cannot profile kernel `{call.name}` at {call.place}: {reason}"
    raise errors.UnsupportedError(message) from None
  kernel = interface.kernel
  # A chip makes none of the checks that the frontend has added.
  rewrite.rewrite(kernel.body, lambda b, op: [] if isinstance(op, ops.Check) else None)
  simplify.run(kernel)

  deciding = [slicing.steering, *[slicing.addresses] * (chip.platform == "gpu")]
  needed = slicing.Slicer(kernel).slice(
    x for op in kernel.body.walk() for decides in deciding for x in decides(op)
  )
  operands = [op for op in kernel.body.ops if isinstance(op, ops.Operand) and op.result in needed]
  inputs = {op.index: op.name for op in operands if op.role == "input"}
  own = {index: name for index, name in inputs.items() if index < len(call.in_avals)}
  sizes = dict(call.devices.shape) if call.devices.manual_axes else {}
  places = dict(zip((f"axis {axis!r}" for axis in sizes), np.indices(tuple(sizes.values()))))
  positions = {index: places[name].ravel() for index, name in inputs.items() if index not in own}
  return Kernel(
    call.name,
    call.place,
    kernel,
    semantics.target,
    call.on_sparse_core,
    own,
    devices=call.devices.size if sizes and (kernel.collective or positions) else 1,
    positions=positions,
    single_buffered=_single_buffered(call, kernel),
  )


def _single_buffered(call: Call, kernel: ir.Kernel) -> frozenset[ops.Block]:
  mappings = getattr(call.grid_mapping, "block_mappings", ())
  modes = [m.pipeline_mode for m in mappings]
  if not any(modes):
    return frozenset()
  called = names.of_grid_refs(call.jaxpr, call.grid_mapping)[call.grid_mapping.slice_block_ops]
  single = {name for name, mode in zip(called, modes) if mode and mode.buffer_count == 1}
  return frozenset(
    op for op in kernel.body.walk() if isinstance(op, ops.Block) and op.name in single
  )
