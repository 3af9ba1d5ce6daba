"""What it takes to walk a whole traced function, whichever release of JAX traced it."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax._src.state import discharge
from jax._src.state import types as state_types
from jax.extend import core
from jax.interpreters import partial_eval


def jaxpr_of(traced: Any) -> Any:
  """In plain primitives, without dead code, and with its constants."""
  closed = getattr(traced, "lojax", traced).jaxpr
  live, _ = partial_eval.dce_jaxpr(closed.jaxpr, True, instantiate=True)
  return core.ClosedJaxpr(live, closed.consts)


def parts(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
  """The jaxpr itself, and the values that come with it for its `constvars`."""
  return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def without_refs(jaxpr: Any) -> Any:
  """It takes arrays in place of refs, and gives what those end up holding after its results."""
  inner, consts = parts(jaxpr)
  variables = [*inner.invars, *(v for eqn in inner.eqns for v in eqn.outvars)]
  has_refs = any(isinstance(v.aval, state_types.AbstractRef) for v in variables)
  if has_refs or any(eqn.primitive.name == "run_state" for eqn in inner.eqns):
    return discharge.discharge_state(core.ClosedJaxpr(inner, consts))
  return jaxpr


def platform_index(eqn: Any, platform: str) -> int:
  """The branch of `lax.platform_dependent` that serves `platform`. The default comes last."""
  choices = eqn.params["platforms"]
  return next((i for i, each in enumerate(choices) if platform in (each or ())), len(choices) - 1)


def bind(primitive: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> Any:
  """Applies `primitive` with the parameters of an equation."""
  return primitive.bind(*operands, **primitive.get_bind_params(dict(params)))
