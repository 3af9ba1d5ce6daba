"""Has each module that calls kernels on several devices rewritten, once JAX has lowered it.

A lowering rule sees one call, and JAX has no hook for a finished module.
"""

from collections.abc import Callable
from typing import Any

from smalti.jaxlib_ext import call
from smalti.pallas.compat import patches
from smalti.pallas.integration import settings


def install() -> None:
  patches.MODULE_LOWERING.wrap(_in_lockstep)


def _in_lockstep(lower_module: Callable[..., Any], *args: Any, **options: Any) -> Any:
  lowered = lower_module(*args, **options)
  if call.device_count(options["axis_context"]) == 1:
    return lowered
  from smalti.jaxlib_ext.lockstep import rewrite  # Most programs have one device.

  to_run = not options["lowering_parameters"].for_export and "cpu" in options["platforms"]
  may_splice_kernels = to_run and settings.is_on()
  rewrite.run(lowered, options["axis_context"], may_splice_kernels=may_splice_kernels)
  return lowered
