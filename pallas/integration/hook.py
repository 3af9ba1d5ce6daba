"""Registers Smalti's CPU lowering of kernels with JAX. While Smalti is off, JAX's own runs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from smalti.mosaic.ir import errors, printer
from smalti.pallas.compat.jax_internals import mlir, mpmd, pallas_call, pallas_core
from smalti.pallas.frontend import all_rules, avals, grid_call, lowering, mesh_call  # noqa: F401
from smalti.pallas.frontend.interface import Interface
from smalti.pallas.frontend.semantics import Semantics
from smalti.pallas.integration import (
  accelerators,
  broadcast_operands,
  custom_call,
  fallback,
  inline_calls,
  nan_checks,
  outer_refs,
  sanitizing,
  settings,
  source_lines,
  whole_module,
)  # noqa: F401

Frontend = Callable[
  [Sequence[avals.Aval], Sequence[avals.Aval], Mapping[str, Any], Semantics], Interface
]

# How each primitive that launches a kernel becomes tile IR.
FRONTENDS: dict[Any, Frontend] = {
  pallas_call.pallas_call_p: grid_call.lower,
  mpmd.mpmd_map_p: mesh_call.lower,
}
# Each is shown the context and parameters of every kernel that is about to be compiled.
OBSERVERS: list[Callable[[Any, Mapping[str, Any]], None]] = []


@functools.cache
def install() -> None:
  outer_refs.install()
  inline_calls.install()
  whole_module.install()
  source_lines.install()
  for primitive, frontend in FRONTENDS.items():
    original = mlir._lowerings[primitive].rule
    rule = functools.partial(_lower, frontend, original)
    mlir.register_lowering(primitive, rule, platform="cpu")
    fallback.order_simulated_calls(primitive, frontend)
    nan_checks.install(primitive)
    accelerators.install(primitive)

  # JAX's simulators order their calls with a token, through which one kernel's error would fail
  # every later call. Compiled kernels need none.
  simulator_effects = pallas_core.get_interpret_effects

  def effects(interpret: Any) -> Any:
    return simulator_effects(interpret if settings.current() is None else False)

  pallas_core.get_interpret_effects = effects


def _lower(
  frontend: Frontend, original: Callable[..., Any], ctx: Any, *operands: Any, **params: Any
) -> Sequence[Any]:
  current = settings.current()
  # An exported module must run without Smalti, as one that JAX's interpreter has lowered does.
  exported = ctx.module_context.lowering_parameters.for_export
  if current is None or (exported and params["interpret"] is True):
    return original(ctx, *operands, **params)
  # Like calls in a module share one kernel, whether or not JAX's cache stands in front of this.
  sources = tuple(map(broadcast_operands.source_shape, operands))
  compiled = ctx.module_context.cached_primitive_lowerings
  key = frontend, ctx.jaxpr_eqn_ctx, tuple(ctx.avals_in), sources, tuple(sorted(params.items()))
  if key in compiled:
    return compiled[key](ctx, *operands)
  for observe in OBSERVERS:
    observe(ctx, params)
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
    if not current.fallback:
      raise
    return fallback.lower(error, original, ctx, operands, params)
  if params["debug"]:
    jaxprs = params.get("jaxprs") or [params["jaxpr"]]
    print(*jaxprs, printer.to_text(interface.kernel), sep="\n\n")
  sanitizing.configure(interface, current)
  broadcast_operands.narrow(interface, sources)
  compiled[key] = custom_call.rule(interface)
  return compiled[key](ctx, *operands)
