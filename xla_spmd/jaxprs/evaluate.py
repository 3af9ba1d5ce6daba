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

RETRACED = {*calls.PRIMITIVES, "cond", "scan", "while", "run_scoped"}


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


def run(jaxpr: Jaxpr, args: Sequence[Any], override: Override | None = None) -> list[Any]:
  env = dict(zip(jaxpr.all_invars, [*jaxpr.consts, *args], strict=True))

  def read(atom: Any) -> Any:
    return atom.val if isinstance(atom, core.Literal) else env[atom]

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
    case "run_scoped":
      scope = jax_internals.without_consts(params["jaxpr"])  # The operands are its constants.
      refs = [jax_internals.on_this_mesh(aval) for aval in scope.in_avals[len(args) :]]
      inner = jax_internals.trace(lambda *refs: call(scope, *args, *refs), refs)
      return bind(
        eqn, inner.consts, {"jaxpr": jax_internals.named_like(inner, params["jaxpr"], {})}
      )
  return bind(eqn, args, {})
