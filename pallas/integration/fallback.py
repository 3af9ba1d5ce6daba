"""Hands a kernel that cannot be compiled to one of JAX's interpreters, if that would be right."""

import contextvars
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.extend.core import subjaxprs
from jax.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo

from smalti.mosaic.ir import errors
from smalti.pallas.compat import interpreters, launches, patches
from smalti.pallas.frontend import avals
from smalti.pallas.frontend.semantics import Semantics, Target
from smalti.pallas.integration import settings

_ADVICE = "`smalti.enable(..., fallback=True)` hands such kernels to JAX's interpreter."
# What the interpreters run without complaint, and to another result than the chip's.
_MISINTERPRETED = {
  "prng_random_bits": "it has no generator, and would draw zeros",
  "prng_seed": "it has no generator, and would draw zeros",
  "stochastic_round": "it does not round as the chip does",
}

# Whether JAX's own rule is lowering a kernel, which it may do by way of another call.
interpreting = contextvars.ContextVar("interpreting", default=False)


def _jaxprs(params: Mapping[str, Any]) -> list[Any]:
  """The kernel's bodies, and all that are nested in them."""
  found = [*(params.get("jaxprs") or [params["jaxpr"]])]
  for jaxpr in found:
    found.extend(subjaxprs(jaxpr))
  return found


def _meshes(params: Mapping[str, Any]) -> Sequence[Any]:
  return params.get("meshes") or [params.get("mesh")]


def _interpreter(params: Mapping[str, Any], semantics: Semantics) -> Any:
  """The caller's own choice, or else the simplest that knows what the kernel uses."""
  if params["interpret"]:
    return params["interpret"]
  if semantics.target is Target.MOSAIC_GPU:
    return interpreters.gpu_parameters()
  values = (v for jaxpr in _jaxprs(params) for eqn in jaxpr.eqns for v in eqn.outvars)
  refs = [v.aval for v in (*_jaxprs(params)[0].invars, *values) if avals.is_ref(v.aval)]
  # `interpret=True` would fetch an aliased output's block, and so let a broken kernel pass.
  aliases = semantics.target is Target.MOSAIC_TPU and params["input_output_aliases"]
  on_cores = any(map(launches.is_tensor_core_mesh, _meshes(params)))
  if aliases or on_cores or any(avals.is_semaphore(ref.dtype) for ref in refs):
    return interpreters.tpu_parameters()
  return True


def _objection(params: Mapping[str, Any], semantics: Semantics) -> str | None:
  """Why the interpreter would run the kernel, and be wrong."""
  if semantics.strict:
    return "under `strict`, a pass must mean a pass on the chip"
  cores = [getattr(mesh, "core_type", None) for mesh in _meshes(params)]
  cores.append(getattr(params["compiler_params"], "kernel_type", None))
  if any(getattr(core, "name", "").startswith("SC_") for core in cores):
    return "it does not know a SparseCore's subcores and memories"
  if params["interpret"]:
    return None  # That interpreter's answer is the one asked for.
  used = {eqn.primitive.name for jaxpr in _jaxprs(params) for eqn in jaxpr.eqns}
  return next((reason for name, reason in _MISINTERPRETED.items() if name in used), None)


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
    if current is None or not (current.fallback or interpreting.get()):
      return out_avals, effects
    semantics = current.semantics(params)
    if _interpreter(params, semantics) is not True:
      try:
        frontend(in_avals, out_avals, params, semantics)
      except (avals.Unsupported, errors.UnsupportedError):
        effects = {*effects, interpreters.ORDERED_EFFECT}
    return out_avals, effects

  return with_order


def lower(
  error: errors.UnsupportedError,
  current: settings.Settings,
  jax_rule: Callable[..., Sequence[Any]],
  ctx: Any,
  operands: Sequence[Any],
  params: Mapping[str, Any],
) -> Sequence[Any]:
  """Lowers the call as an interpreter does, or raises `error` with what can be done about it.

  Without `fallback` that is only a trial, whose operations go with the module that has failed.
  """
  semantics = current.semantics(params)
  objection = _objection(params, semantics)
  if not current.fallback:
    ctx = ctx.replace(
      tokens_in=mlir.TokenSet({interpreters.ORDERED_EFFECT: stablehlo.create_token()})
    )
  if objection is None:
    token = interpreting.set(True)
    try:
      results = jax_rule(ctx, *operands, **{**params, "interpret": _interpreter(params, semantics)})
    except Exception as failure:
      reason = str(failure).strip().partition("\n")[0][:200]
      objection = f"it fails with `{type(failure).__name__}: {reason}`"
    finally:
      interpreting.reset(token)
  if objection is not None:
    raise errors.UnsupportedError(
      f"{error} Nor can JAX's interpreter take it: {objection}."
    ) from None
  if not current.fallback:
    raise errors.UnsupportedError(f"{error} {_ADVICE}") from None
  unchecked = " The sanitizer does not check it there." if current.sanitize else ""
  warnings.warn(f"{error} Running it in JAX's interpreter instead.{unchecked}", stacklevel=1)
  return results
