"""What Smalti shares with JAX's interpreters of kernels."""

from typing import Any

from jax._src import callback
from jax._src.pallas import core as pallas_core

from smalti.pallas.compat import probe

# A call that declares it never overlaps another that does.
ORDERED_EFFECT = callback._OrderedIOEffect

# Each brings in its whole backend.
tpu_parameters = probe.function("jax.experimental.pallas.tpu:InterpretParams")
gpu_parameters = probe.function("jax._src.pallas.mosaic_gpu.interpret.params:InterpretGPUParams")


def on_race(params: Any) -> Any:
  """`raise` or `warn`. Before 0.12 there is no choice: an interpreter only prints a race."""
  return getattr(params, "on_race", "warn")


def shares_aliased_arrays() -> bool:
  """Whether, under `interpret=True`, an input sees what is written to the output that aliases it.

  Before 0.11.2, the output only starts as a copy of it.
  """
  interpret = probe.require("jax._src.pallas.hlo_interpreter:pallas_call_hlo_interpret")
  return "alias_input_written" in interpret.__code__.co_cellvars


def debug_checks_enabled() -> Any:
  """Whether `pl.enable_debug_checks` is on."""
  return pallas_core.debug_checks_enabled()
