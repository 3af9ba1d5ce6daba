"""Traces a jaxpr afresh on one device, loops and branches included, with some ops replaced."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn

from smalti.jaxlib_ext.jaxprs import calls
from smalti.xla_spmd.jaxprs import jax_internals

# Returns an equation's results, or None to leave it as it is.
Override = Callable[[JaxprEqn, list[Any]], Sequence[Any] | None]

T = TypeVar("T")


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
  """All equations, however deeply nested."""
  for eqn in jaxpr.eqns:
    yield eqn
    for inner in core.jaxprs_in_params(eqn.params):
      yield from equations(inner)


def while_parts(eqn: JaxprEqn, args: list[T]) -> tuple[list[T], list[T], list[T]]:
  """The constants of a while loop's condition, those of its body, and its carry."""
  first = eqn.params["cond_nconsts"]
  second = first + eqn.params["body_nconsts"]
  return args[:first], args[first:second], args[second:]


def scan_parts(eqn: JaxprEqn, args: list[T]) -> tuple[list[T], list[T], list[T]]:
  """The constants of a scan, its carry, and what it scans over."""
  consts, carries = jax_internals.scan_counts(eqn)
  return args[:consts], args[consts : consts + carries], args[consts + carries :]


def scan_like(
  eqn: JaxprEqn, body: Callable[..., Any], carry: list[Any], xs: list[Any]
) -> list[Any]:
  options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
  carry, ys = lax.scan(body, carry, xs, **options)
  return [*carry, *ys]


def bind(eqn: JaxprEqn, operands: Sequence[Any], changes: Mapping[str, Any]) -> list[jax.Array]:
  params = {**eqn.params, **changes}
  for name in ("sharding", "out_sharding"):  # These describe the whole array.
    if name in params:
      params[name] = None
  results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
  return list(results) if eqn.primitive.multiple_results else [results]


def bodies(eqn: JaxprEqn, args: list[T]) -> list[tuple[Jaxpr, list[T]]] | None:
  """The jaxprs in `eqn` that `run` traces afresh, each with what its first arguments are given.

  None if it binds `eqn` as it is.
  """
  params = eqn.params
  match eqn.primitive.name:
    case name if name in calls.PRIMITIVES:
      return [(calls.body(params), args)]
    case "cond":
      return [(branch, args[1:]) for branch in params["branches"]]
    case "while" if not params["cond_jaxpr"].out_avals[0].shape:
      cond_consts, body_consts, _ = while_parts(eqn, args)
      return [(params["cond_jaxpr"], cond_consts), (params["body_jaxpr"], body_consts)]
    case "scan" if not any(_is_ref(x.aval) for x in scan_parts(eqn, list(eqn.invars))[2]):
      return [(params["jaxpr"], scan_parts(eqn, args)[0])]
    case "run_scoped":
      return [(jax_internals.without_consts(params["jaxpr"]), args)]
    case "run_state" if all(params["is_initialized"]):
      return [(params["jaxpr"], args)]
    case "mpmd_map" if _is_nested_map(eqn):
      return [(params["jaxprs"][0], args)]
  return None


def run(jaxpr: Jaxpr, args: Sequence[Any], override: Override | None = None) -> list[Any]:
  env = dict(zip(jax_internals.inputs(jaxpr), [*jax_internals.consts(jaxpr), *args], strict=True))

  def read(atom: Any) -> Any:
    return jax_internals.literal(atom) if isinstance(atom, core.Literal) else env[atom]

  for eqn in jaxpr.eqns:
    operands = [read(atom) for atom in eqn.invars]
    with jax_internals.context_of(eqn):
      results = override(eqn, operands) if override else None
      if results is None:
        results = _apply(eqn, operands, override)
    env.update(zip(eqn.outvars, results, strict=True))
  return [read(atom) for atom in jaxpr.outvars]


def _apply(eqn: JaxprEqn, args: list[Any], override: Override | None) -> Sequence[Any]:
  params = eqn.params

  def call(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    return run(jaxpr, args, override)

  match eqn.primitive.name:
    case name if name in calls.PRIMITIVES:
      return call(calls.body(params), *args)
    case "reshard":  # On one device there is nothing to move.
      return args
    case "cond":
      branches = [lambda b=b: call(b, *args[1:]) for b in params["branches"]]
      return jax_internals.switch_like(eqn, args[0], branches)
    case "while" if not params["cond_jaxpr"].out_avals[0].shape:
      cond_consts, body_consts, carry = while_parts(eqn, args)
      return lax.while_loop(
        lambda carry: call(params["cond_jaxpr"], *cond_consts, *carry)[0],
        lambda carry: call(params["body_jaxpr"], *body_consts, *carry),
        carry,
      )
    case "scan":
      consts, carry, xs = scan_parts(eqn, args)

      def body(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = call(params["jaxpr"], *consts, *carry, *x)
        return results[: len(carry)], results[len(carry) :]

      return scan_like(eqn, body, carry, xs)
    case "custom_partitioning":
      return call(params["call"], *args)
    case "run_scoped":
      return in_scope(eqn, args, call)
    case "run_state" if all(params["is_initialized"]):
      return _with_state(eqn, args, call)
    case "mpmd_map" if _is_nested_map(eqn):
      with jax_internals.inside_kernel_on(params["meshes"][0]):
        inner = jax_internals.trace(lambda: call(params["jaxprs"][0], *args), [])
      inner = jax_internals.with_line_of(inner, params["jaxprs"][0])
      return bind(eqn, inner.consts, {"jaxprs": (jax_internals.without_consts(inner),)})
  return bind(eqn, args, {})


def in_scope(eqn: JaxprEqn, args: Sequence[Any], call: Callable[..., list[Any]]) -> list[Any]:
  """A `run_scoped` whose body is `call(jaxpr, *args, *refs)`."""
  scope = jax_internals.without_consts(eqn.params["jaxpr"])  # The operands are its constants.
  refs = [jax_internals.on_this_mesh(aval) for aval in scope.in_avals[len(args) :]]
  inner = jax_internals.trace(lambda *refs: call(scope, *args, *refs), refs)
  return bind(eqn, inner.consts, {"jaxpr": jax_internals.named_like(inner, scope, {})})


def _is_ref(aval: Any) -> bool:
  return isinstance(aval, jax_internals.AbstractRef)


def _is_nested_map(eqn: JaxprEqn) -> bool:
  """Whether an `mpmd_map` only closes over refs and scalars, as one over a kernel's warps does."""
  jaxprs = eqn.params["jaxprs"]
  same_kinds = [_is_ref(x.aval) for x in eqn.invars] == list(map(_is_ref, jaxprs[0].in_avals))
  return len(jaxprs) == 1 and same_kinds


def _with_state(eqn: JaxprEqn, args: Sequence[Any], call: Callable[..., list[Any]]) -> list[Any]:
  """A `run_state`. Its body closes over the operands that are refs already."""
  jaxpr = eqn.params["jaxpr"]
  values = [n for n, var in enumerate(eqn.invars) if not _is_ref(var.aval)]

  def filled(own: Sequence[Any]) -> list[Any]:
    given = dict(zip(values, own, strict=True))
    return [given.get(*pair) for pair in enumerate(args)]

  avals = [jax_internals.on_this_mesh(jaxpr.in_avals[n]) for n in values]
  inner = jax_internals.trace(lambda *refs: call(jaxpr, *filled(refs)), avals)
  operands = [*inner.consts, *(args[n] for n in values)]
  changes = {
    "jaxpr": jax_internals.hoist_consts_to_refs(inner),
    "which_linear": (False,) * len(operands),
    "is_initialized": (True,) * len(operands),
  }
  return filled(bind(eqn, operands, changes)[len(inner.consts) :])
