"""Has each module that calls kernels on several devices rewritten, once JAX has lowered it.

A lowering rule sees one call, and JAX has no hook for a finished module.
"""

import functools
from typing import Any

from smalti.jaxlib_ext.lockstep import rewrite
from smalti.pallas.compat.jax_internals import mlir
from smalti.pallas.integration import settings


def install() -> None:
  lower_module = mlir.lower_jaxpr_to_module

  @functools.wraps(lower_module)
  def in_lockstep(*args: Any, **options: Any) -> Any:
    lowered = lower_module(*args, **options)
    to_run = not options["lowering_parameters"].for_export and "cpu" in options["platforms"]
    may_splice_kernels = to_run and settings.is_on()
    rewrite.run(lowered, options["axis_context"], may_splice_kernels=may_splice_kernels)
    return lowered

  mlir.lower_jaxpr_to_module = in_lockstep
