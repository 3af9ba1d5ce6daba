"""What a call behaves as: a chip, one of JAX's interpreters, or `jax.lax` on the CPU.

They differ where a kernel reads out of range, converts a NaN, aliases buffers and so on. It is
decided once for each call, and rules ask `ctx.semantics`.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from smalti.mosaic import ir
from smalti.pallas.chips import Chip
from smalti.pallas.compat import backends
from smalti.pallas.compat.backends import Backend


class Target(enum.Enum):
  """Each value names it in messages."""

  MOSAIC_TPU = "a TPU"
  MOSAIC_GPU = "a GPU under Mosaic GPU"
  TRITON = "a GPU under Triton"
  HLO_INTERPRETER = "JAX's `interpret=True`"
  TPU_INTERPRETER = "JAX's TPU interpreter"
  GPU_INTERPRETER = "JAX's GPU interpreter"
  CPU = "the CPU"


_CHIPS = {
  Backend.MOSAIC_TPU: Target.MOSAIC_TPU,
  Backend.MOSAIC_GPU: Target.MOSAIC_GPU,
  Backend.TRITON: Target.TRITON,
}
_INTERPRETERS = {
  Backend.MOSAIC_TPU: Target.TPU_INTERPRETER,
  Backend.MOSAIC_GPU: Target.GPU_INTERPRETER,
}


@dataclasses.dataclass(frozen=True)
class Semantics:
  target: Target = Target.CPU  # What decides the results.
  # The language of the kernel, whatever the target. None if neither the call nor a chip says.
  backend: Backend | None = None
  chip: Chip | None = None  # The virtual chip, which an interpreted call may have too.
  interpreter_params: Any = None  # Of the TPU or GPU interpreter, when that is the target.
  cores: int = 1  # Of a TPU, between which the grid of a `pallas_call` is split.
  sanitize: bool = False
  for_time: bool = False  # No result is wanted, so a chip's own instructions are not emulated.
  strict: bool = False  # Whether what the chip would refuse or drop is refused or dropped here.

  @property
  def on_chip(self) -> bool:
    return self.target in _CHIPS.values()

  @property
  def fill(self) -> ir.Fill:
    """What stands for whatever is undefined: new memory, padding, and a read out of range."""
    if self.target is Target.HLO_INTERPRETER:
      return ir.Fill.LEAST
    asked = getattr(self.interpreter_params, "uninitialized_memory", None)
    return ir.Fill.ZERO if self.target is Target.CPU or asked == "zero" else ir.Fill.POISON

  @property
  def clamps(self) -> bool:
    """Whether an index out of range is moved into it. The sanitizer is there to report those."""
    return self.target is Target.HLO_INTERPRETER and not self.sanitize

  def on_one_core(self) -> Semantics:
    """For those who ask about the grid as a whole."""
    return dataclasses.replace(self, cores=1)

  @staticmethod
  def of_call(params: Mapping[str, Any], chip: Chip | None) -> Semantics:
    """For a call with these parameters: the interpreter that it asks for, or else the chip."""
    interpret = params["interpret"]
    if simulated := backends.simulated_by(interpret):
      written_for = backends.backend_of(params) or simulated
      cores = interpret.num_cores_per_device if simulated is Backend.MOSAIC_TPU else 1
      return Semantics(_INTERPRETERS[simulated], written_for, chip, interpret, cores)
    if chip is not None and not interpret:
      return Semantics.of_chip(params, chip)
    backend = backends.backend_of(params, chip.platform if chip else None)
    return Semantics(Target.HLO_INTERPRETER if interpret else Target.CPU, backend, chip)

  @staticmethod
  def of_chip(params: Mapping[str, Any], chip: Chip) -> Semantics:
    """For the call as `chip` runs it, whatever interpreter it asks for."""
    backend = backends.backend_of(params, chip.platform)
    assert backend is not None
    cores = chip.cores if backend.platform == chip.platform == "tpu" else 1
    return Semantics(_CHIPS[backend], backend, chip, cores=cores)
