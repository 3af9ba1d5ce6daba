"""Decides what the sanitizer checks in a kernel, from the settings and the call's `interpret`."""

import dataclasses

from smalti.jaxlib_ext.runtime import _runtime
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.checks import Checks
from smalti.pallas.compat import interpreters, patches
from smalti.pallas.frontend.interface import Interface
from smalti.pallas.frontend.semantics import Semantics, Target
from smalti.pallas.integration.settings import Settings


def configure(interface: Interface, current: Settings) -> None:
  """Leaves the checks in the kernel's attributes, and so in its cache key."""
  semantics = interface.semantics
  checks = _as_interpreter(semantics) if semantics.interpreter_params else None
  if current.sanitize:
    on_gpu = semantics.backend is not None and semantics.backend.platform == "gpu"
    # With no chip to say, a kernel is taken for a TPU's, unless it has a GPU's atomics.
    has_atomics = any(
      isinstance(op, ops.Access) and op.atomic for op in interface.kernel.body.walk()
    )
    checks = dataclasses.replace(
      checks or Checks(),
      thorough=True,
      races="raise",
      parallel_steps=True,
      every_axis_parallel=on_gpu,
      revisits=not (on_gpu or has_atomics),
    )
  if checks is None:
    return
  interface.kernel.checks = checks
  for op in interface.kernel.body.ops:
    if isinstance(op, ops.Operand) and op.index in interface.aliases:
      op.aliased = True


class _RaceState:
  """Stands in for the interpreter's, which test suites ask after a call."""

  @property
  def races_found(self) -> bool:
    return _runtime.race_found()


_RACE_STATE = _RaceState()
# Those that a call has asked for. Its executable may run again after Smalti has been off.
_race_flags: set[patches.Patch] = set()


def install() -> None:
  for patch in list(_race_flags):
    patch.apply(lambda *_: _RACE_STATE)


def _as_interpreter(semantics: Semantics) -> Checks:
  """What JAX's own interpreter would raise with these parameters, and no more."""
  params, on_tpu = semantics.interpreter_params, semantics.target is Target.TPU_INTERPRETER
  if params.detect_races:
    _race_flags.add(patches.TPU_RACES if on_tpu else patches.GPU_RACES)
    install()
  # With padded bounds, how far a read may overhang depends on the chip. Any distance is let pass.
  strict = (
    params.out_of_bounds_reads == "raise" and getattr(params, "buffer_bounds", "") != "padded"
  )
  return Checks(
    races=interpreters.on_race(params) if params.detect_races else None,
    parallel_steps=on_tpu and params.detect_races and params.num_cores_or_threads > 1,
    revisits=on_tpu,
    out_of_bounds_reads="raise" if strict else "fill",
  )
