"""What stands in a program that is lowered only to be looked at, and can never run."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core
from jax.interpreters import mlir

from smalti.pallas.compat import modules

TARGET = "smalti_checked"


def rule(ctx: Any, *operands: Any, **_: Any) -> Sequence[Any]:
  """Lowers any primitive."""
  ctx.set_tokens_out(ctx.tokens_in)
  return modules.custom_call(ctx, TARGET, operands)


def value(aval: Any) -> Any:
  return _value_p.bind(aval=aval)


def array(like: Any) -> jax.Array:
  return value(jax.core.ShapedArray(like.shape, like.dtype))


_value_p = jax.extend.core.Primitive("smalti_placeholder")
_value_p.def_abstract_eval(lambda *, aval: aval)
mlir.register_lowering(_value_p, rule)
