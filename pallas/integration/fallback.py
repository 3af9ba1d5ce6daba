"""Hands a kernel that cannot be compiled to whichever of JAX's interpreters can run it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.extend.core import subjaxprs

from smalti.mosaic.ir import errors
from smalti.pallas.compat import interpreters, launches, patches
from smalti.pallas.frontend import avals
from smalti.pallas.integration import settings


def _uses_semaphores(jaxpr: Any) -> bool:
  made = (v for eqn in jaxpr.eqns for v in eqn.outvars)
  refs = [v.aval for v in (*jaxpr.invars, *made) if avals.is_ref(v.aval)]
  inner = subjaxprs(jaxpr)
  return any(avals.is_semaphore(ref.dtype) for ref in refs) or any(map(_uses_semaphores, inner))


def _interpreter(params: dict[str, Any]) -> Any:
  """The caller's own choice, or else the simplest that knows what the kernel uses."""
  if params["interpret"]:
    return params["interpret"]
  meshes = params.get("meshes") or [params.get("mesh")]
  on_cores = any(map(launches.is_tensor_core_mesh, meshes))
  if on_cores or any(map(_uses_semaphores, params.get("jaxprs") or [params["jaxpr"]])):
    return interpreters.tpu_parameters()
  return True


def install(frontends: Mapping[Any, Callable[..., Any]]) -> None:
  patches.KERNEL_EFFECTS.apply(lambda place, original: _ordering(original, frontends[place.owner]))


def _ordering(abstract_eval: Callable[..., Any], frontend: Callable[..., Any]) -> Any:
  """JAX's simulators keep global state, so calls that will reach one must not overlap.

  An ordered effect sees to that, and is declared as a call is traced. It also passes one call's
  error on to the next, so only a kernel that fails a trial lowering gets it.
  """

  def with_order(*in_avals: avals.Aval, **params: Any) -> Any:
    out_avals, effects = abstract_eval(*in_avals, **params)
    current = settings.current()
    if current is not None and current.fallback and _interpreter(params) is not True:
      try:
        frontend(in_avals, out_avals, params, current.semantics(params))
      except (avals.Unsupported, errors.UnsupportedError):
        effects = {*effects, interpreters.ORDERED_EFFECT}
    return out_avals, effects

  return with_order


def lower(
  error: errors.UnsupportedError,
  jax_rule: Callable[..., Sequence[Any]],
  ctx: Any,
  operands: Sequence[Any],
  params: dict[str, Any],
) -> Sequence[Any]:
  reason = str(error).partition(" `smalti.enable")[0]
  unchecked = " The sanitizer does not check it there." if settings.sanitizes() else ""
  warnings.warn(f"{reason} Running it in JAX's interpreter instead.{unchecked}", stacklevel=1)
  return jax_rule(ctx, *operands, **{**params, "interpret": _interpreter(params)})
