"""Finds the equations that take the arrays of a `pl.kernel`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from smalti.xla_spmd.jaxprs import evaluate
from smalti.xla_spmd.rules.rule import Operation


class Use(NamedTuple):
  eqn: JaxprEqn
  # For each of its operands: which of the call's operands and results it is, if any.
  tensors: Sequence[int | None]
  enclosing: tuple[str, ...]  # The primitives around it.


def in_kernel(op: Operation) -> Iterator[Use]:
  """Every equation that `evaluate.run` binds. An aliased result counts as its operand."""
  (jaxpr,) = op.params["jaxprs"]
  return _uses(jaxpr, canonical(op), ())


def canonical(op: Operation) -> list[int]:
  """For each operand and then each result, its own number or that of the operand aliased to it."""
  tensors = list(range(len(op.operands) + len(op.results)))
  for source, result in op.params["input_output_aliases"].items():
    tensors[len(op.operands) + result] = source
  return tensors


def _uses(jaxpr: Jaxpr, given: Sequence[int | None], enclosing: tuple[str, ...]) -> Iterator[Use]:
  env = dict(zip(jaxpr.invars, given))
  for eqn in jaxpr.eqns:
    tensors = [env.get(x) if isinstance(x, Var) else None for x in eqn.invars]
    bodies = evaluate.bodies(eqn, tensors)
    if bodies is None:
      yield Use(eqn, tensors, enclosing)
    for body, passed in bodies or ():
      yield from _uses(body, passed, (*enclosing, eqn.primitive.name))
