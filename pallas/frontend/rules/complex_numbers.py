"""Rules for equations that touch complex numbers, whose two parts make a trailing dimension."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from smalti.jaxlib_ext.jaxprs import calls
from smalti.mosaic import ir
from smalti.pallas.frontend import avals
from smalti.pallas.frontend.lowering import COMPLEX, RULES, Context, Lowered, rule, traced
from smalti.pallas.frontend.rules import complex_functions

# These treat both parts alike, or are defined by other primitives.
_PART_BY_PART = """
  add add_any addupdate broadcast_in_dim broadcast_to concatenate cond copy cumsum dma_start
  dma_wait dynamic_slice dynamic_update_slice empty gather get integer_pow neg optimization_barrier
  pad reduce_sum reshape rev roll run_scoped run_state scan scatter scatter-add scatter-sub select_n
  slice split squeeze stack stage stop_gradient sub swap tile transpose triangular_solve cholesky
  custom_linear_solve unstack while
"""


def _as_for_reals(ctx: Context, *args: Lowered, **params: Any) -> Any:
  """Stands in the table as it is, since the common rule checks the parameters."""
  if ctx.eqn.primitive.name == "scatter" and params.get("update_jaxpr") is not None:
    raise avals.Unsupported("complex numbers can be scattered to set or to add, and no more")
  return ctx.lower_commonly(*args)


RULES[COMPLEX].update(dict.fromkeys([*_PART_BY_PART.split(), *calls.PRIMITIVES], _as_for_reals))


@rule("real", "imag", dialect=COMPLEX)
def _part(ctx: Context, x: ir.Value) -> ir.Value:
  index = int(ctx.eqn.primitive.name == "imag")
  return ctx.b.reshape(ctx.b.slice_dim(x, x.rank - 1, index, 1), ctx.out.shape)


@rule("complex", dialect=COMPLEX)
def _complex(ctx: Context, *parts: ir.Value) -> ir.Value:
  b, shape = ctx.b, ctx.out.shape[:-1]
  return b.concatenate([b.reshape(b.broadcast(x, shape), (*shape, 1)) for x in parts], len(shape))


@traced("convert_element_type", dialect=COMPLEX, ignores="sharding weak_type")
def _convert(x: jax.Array, *, new_dtype: Any) -> jax.Array:
  if new_dtype == jnp.bool_:
    return x != 0
  if not jnp.issubdtype(new_dtype, jnp.complexfloating):
    return x.real.astype(new_dtype)
  part = jnp.finfo(new_dtype).dtype
  return lax.complex(x.real.astype(part), x.imag.astype(part))


@traced("dot_general", dialect=COMPLEX, ignores="out_sharding")
def _dot(
  x: jax.Array, y: jax.Array, *, dimension_numbers: Any, precision: Any, preferred_element_type: Any
) -> jax.Array:
  dtype = preferred_element_type or jnp.result_type(x, y)
  product = functools.partial(
    lax.dot_general, dimension_numbers=dimension_numbers, precision=precision
  )
  return complex_functions.bilinear(product, x.astype(dtype), y.astype(dtype))


_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
  "abs": complex_functions.magnitude,
  "conj": lambda x: lax.complex(x.real, -x.imag),
  "cos": complex_functions.cos,
  "div": complex_functions.divide,
  "eq": lambda x, y: (x.real == y.real) & (x.imag == y.imag),
  "exp": complex_functions.exp,
  "log": complex_functions.log,
  "mul": functools.partial(complex_functions.bilinear, jnp.multiply),
  "ne": lambda x, y: (x.real != y.real) | (x.imag != y.imag),
  "sin": complex_functions.sin,
  "sqrt": complex_functions.sqrt,
  "square": complex_functions.square,
}


@rule(*_FUNCTIONS, dialect=COMPLEX, ignores="accuracy input_dtype", assumes={"out_dtype": None})
def _function(ctx: Context, *xs: ir.Value) -> ir.Value:
  return ctx.trace(_FUNCTIONS[ctx.eqn.primitive.name], *xs)
