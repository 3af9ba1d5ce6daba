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


def debug_checks_enabled() -> Any:
  """Whether `pl.enable_debug_checks` is on."""
  return pallas_core.debug_checks_enabled()
