"""Refuses to hand a kernel to a real accelerator, unchecked, while the sanitizer is on."""

from collections.abc import Callable, Sequence
from typing import Any

from smalti.pallas.compat import patches
from smalti.pallas.frontend import grid_call
from smalti.pallas.integration import observers, settings, virtual_chip


def install() -> None:
  patches.ACCELERATOR_LOWERING.wrap(_lower)


def _lower(jax_rule: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Sequence[Any]:
  if settings.sanitizes() and (platform := _accelerator(ctx.module_context)):
    kernel = grid_call.kernel_of_call(params)
    raise RuntimeError(
      f"The sanitizer is on, but kernel `{kernel.name}` at {kernel.loc} is about to run on a "
      f"real {platform.upper()}, where nothing checks it. Run it on the CPU, with "
      "JAX_PLATFORMS=cpu or with its arguments on a CPU device, or turn the sanitizer off."
    )
  observers.show_kernel(ctx, params)
  return jax_rule(ctx, *operands, **params)


def _accelerator(module: Any) -> str | None:
  """The platform that will run `module`. None if it is only lowered, as to export or check it."""
  if module.backend is None or module.lowering_parameters.for_export:
    return None
  platform = virtual_chip.real_platform(module.backend.local_devices()[0])
  return None if platform == "cpu" else platform
