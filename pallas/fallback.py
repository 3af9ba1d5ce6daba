"""Hands a kernel that cannot be compiled to whichever of JAX's interpreters can run it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from smalti.mosaic import errors
from smalti.pallas import avals, jax_internals
from smalti.pallas.jax_internals import jax_core, mlir


def _uses_semaphores(jaxpr: Any) -> bool:
  made = (v for eqn in jaxpr.eqns for v in eqn.outvars)
  refs = [v.aval for v in (*jaxpr.invars, *made) if avals.is_ref(v.aval)]
  inner = jax_core.subjaxprs(jaxpr)
  return any(avals.is_semaphore(ref.dtype) for ref in refs) or any(map(_uses_semaphores, inner))


def _interpreter(params: dict[str, Any]) -> Any:
  """The caller's own choice, or else the simplest that knows what the kernel uses."""
  if params["interpret"]:
    return params["interpret"]
  meshes = params.get("meshes") or [params.get("mesh")]
  on_cores = any(isinstance(mesh, jax_internals.tpu_core.TensorCoreMesh) for mesh in meshes)
  if on_cores or any(map(_uses_semaphores, params.get("jaxprs") or [params["jaxpr"]])):
    return jax_internals.tpu_interpret_params()
  return True


def lower(
  error: errors.UnsupportedError,
  jax_rule: Callable[..., Sequence[Any]],
  ctx: Any,
  operands: Sequence[Any],
  params: dict[str, Any],
) -> Sequence[Any]:
  reason = str(error).partition(" `smalti.enable")[0]
  warnings.warn(f"{reason} Running it in JAX's interpreter instead.", stacklevel=1)
  # A simulator orders its callbacks with a token. The call was traced without one, so it gets its own.
  tokens = {jax_internals.ordered_io_effect: mlir.create_token(), **dict(ctx.tokens_in.items())}
  inner = ctx.replace(tokens_in=mlir.TokenSet(tokens), tokens_out=None)
  results = jax_rule(inner, *operands, **{**params, "interpret": _interpreter(params)})
  ctx.set_tokens_out(inner.tokens_out.subset(list(ctx.tokens_in.effects())))
  return results
