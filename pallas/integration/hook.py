"""Registers Smalti's CPU lowering of kernels with JAX. While Smalti is off, JAX's own runs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from smalti.mosaic.ir import errors, printer
from smalti.pallas.compat import launches, patches, unused_results
from smalti.pallas.frontend import all_rules, avals, grid_call, lowering, mesh_call  # noqa: F401
from smalti.pallas.frontend.interface import Interface
from smalti.pallas.frontend.semantics import Semantics
from smalti.pallas.integration import (
  accelerators,
  breakpoints,
  broadcast_operands,
  collector,
  compiler_options,
  custom_call,
  dot_rounding,
  dropped_outputs,
  fallback,
  grid_origins,
  inline_calls,
  nan_checks,
  observers,
  outer_refs,
  sanitizing,
  serialized,
  settings,
  source_lines,
  virtual_chip,
  whole_module,
)  # noqa: F401

Frontend = Callable[
  [Sequence[avals.Aval], Sequence[avals.Aval], Mapping[str, Any], Semantics], Interface
]

# How each primitive that launches a kernel becomes tile IR.
FRONTENDS: dict[Any, Frontend] = {
  launches.GRID_CALL: grid_call.lower,
  launches.MESH_CALL: mesh_call.lower,
}


def install() -> None:
  """Applies every patch of JAX but those of a virtual chip."""
  patches.KERNEL_LOWERING.apply(
    lambda place, original: functools.partial(_lower, FRONTENDS[place.key], original)
  )
  patches.INTERPRETER_EFFECTS.wrap(_interpreter_effects)
  fallback.install(FRONTENDS)
  accelerators.install()
  breakpoints.install()
  compiler_options.install()
  dot_rounding.install()
  inline_calls.install()
  nan_checks.install()
  observers.install()
  outer_refs.install()
  sanitizing.install()
  serialized.install()
  source_lines.install()
  whole_module.install()


def uninstall() -> None:
  patches.undo(patches.OF_THE_HOOKS)


def _interpreter_effects(original: Callable[[Any], Any], interpret: Any) -> Any:
  """JAX's simulators order their calls with a token. Compiled kernels need none."""
  return original(interpret if settings.current() is None else False)


@collector.paused()
def _lower(
  frontend: Frontend, original: Callable[..., Any], ctx: Any, *operands: Any, **params: Any
) -> Sequence[Any]:
  current = settings.current()
  # An exported module must run without Smalti, as one that JAX's interpreter has lowered does.
  exported = ctx.module_context.lowering_parameters.for_export
  if current is None or fallback.interpreting.get() or (exported and params["interpret"] is True):
    return original(ctx, *operands, **params)
  if current.strict and virtual_chip.is_for_host(ctx):
    if not params["interpret"]:
      return original(ctx, *operands, **params)  # It raises, as it does beside a real chip.
    current = dataclasses.replace(current, chip=None, strict=False)
  for observe in observers.OF_CALLS:
    observe(ctx, operands, params)
  # Like calls in a module share one kernel, whether or not JAX's cache stands in front of this.
  sources = tuple(map(broadcast_operands.source_shape, operands))
  compiled = ctx.module_context.cached_primitive_lowerings
  dropped = (
    unused_results.of_kernel(params["jaxpr"]) if frontend is grid_call.lower else frozenset()
  )
  call = tuple(ctx.avals_in), sources, dropped, tuple(sorted(params.items()))
  key = frontend, ctx.jaxpr_eqn_ctx, call
  if key in compiled:
    return compiled[key](ctx, *operands)
  observers.show_kernel(ctx, params)
  try:
    try:
      if exported:
        raise avals.Unsupported(
          "`jax.export` cannot hold Smalti's machine code. Export it for its chip, as with "
          "`platforms=['tpu']`, or pass `interpret=True` to export JAX's interpretation of it"
        )
      interface = frontend(ctx.avals_in, ctx.avals_out, params, current.semantics(params))
    except avals.Unsupported as reason:
      kernel = grid_call.kernel_of_call(params)
      raise lowering.unsupported(f"kernel `{kernel.name}`", kernel.loc, str(reason)) from None
  except errors.UnsupportedError as error:
    return fallback.lower(error, current, original, ctx, operands, params)
  if params["debug"]:
    jaxprs = params.get("jaxprs") or [params["jaxpr"]]
    print(*jaxprs, printer.to_text(interface.kernel), sep="\n\n")
  grid_origins.add(interface, params)
  dropped_outputs.make_scratch(interface, dropped)
  sanitizing.configure(interface, current)
  nan_checks.configure(interface)
  broadcast_operands.narrow(interface, sources)
  compiled[key] = custom_call.rule(interface, params.get("metadata"))
  return compiled[key](ctx, *operands)
