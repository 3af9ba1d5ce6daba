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
from smalti.pallas.frontend.lowering import COMMON, COMPLEX, RULES, Context, Lowered, rule, traced

# These treat both parts alike, or are defined by other primitives.
_PART_BY_PART = """
  add add_any addupdate broadcast_in_dim broadcast_to concatenate cond copy cumsum dma_start
  dma_wait dynamic_slice dynamic_update_slice empty gather get integer_pow neg optimization_barrier
  pad reduce_sum reshape rev roll run_scoped run_state scan scatter-add scatter-sub select_n slice
  split squeeze stack stage stop_gradient sub swap tile transpose triangular_solve cholesky
  custom_linear_solve unstack while
"""


@rule(*_PART_BY_PART.split(), *calls.PRIMITIVES, dialect=COMPLEX)
def _as_for_reals(ctx: Context, *args: Lowered, **params: Any) -> Any:
  return RULES[COMMON][ctx.eqn.primitive.name](ctx, *args, **params)


@rule("scatter", dialect=COMPLEX)
def _scatter(ctx: Context, *args: ir.Value, update_jaxpr: Any = None, **params: Any) -> ir.Value:
  if update_jaxpr is not None:
    raise avals.Unsupported("complex numbers can be scattered to set or to add, and no more")
  return _as_for_reals(ctx, *args, **params)


@rule("real", "imag", dialect=COMPLEX)
def _part(ctx: Context, x: ir.Value) -> ir.Value:
  index = int(ctx.eqn.primitive.name == "imag")
  return ctx.b.reshape(ctx.b.slice_dim(x, x.rank - 1, index, 1), ctx.out.shape)


@rule("complex", dialect=COMPLEX)
def _complex(ctx: Context, *parts: ir.Value) -> ir.Value:
  b, shape = ctx.b, ctx.out.shape[:-1]
  return b.concatenate([b.reshape(b.broadcast(x, shape), (*shape, 1)) for x in parts], len(shape))


@traced("convert_element_type", dialect=COMPLEX)
def _convert(x: jax.Array, *, new_dtype: Any, **_: Any) -> jax.Array:
  if new_dtype == jnp.bool_:
    return x != 0
  if not jnp.issubdtype(new_dtype, jnp.complexfloating):
    return x.real.astype(new_dtype)
  part = jnp.finfo(new_dtype).dtype
  return lax.complex(x.real.astype(part), x.imag.astype(part))


def _bilinear(product: Any, x: jax.Array, y: jax.Array) -> jax.Array:
  return lax.complex(
    product(x.real, y.real) - product(x.imag, y.imag),
    product(x.real, y.imag) + product(x.imag, y.real),
  )


@traced("dot_general", dialect=COMPLEX)
def _dot(
  x: jax.Array, y: jax.Array, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> jax.Array:
  dtype = preferred_element_type or jnp.result_type(x, y)
  product = functools.partial(lax.dot_general, dimension_numbers=dimension_numbers)
  return _bilinear(product, x.astype(dtype), y.astype(dtype))


def _divide(x: jax.Array, y: jax.Array) -> jax.Array:
  """Multiplies both by a scaled conjugate of `y`, whose own square could overflow."""
  scale = jnp.maximum(abs(y.real), abs(y.imag))
  unit = lax.complex(y.real / scale, -y.imag / scale)
  above, below = jnp.where(scale == 0, x, x * unit), jnp.where(scale == 0, 0, (y * unit).real)
  return lax.complex(above.real / below, above.imag / below)


def _sqrt(x: jax.Array) -> jax.Array:
  large = lax.sqrt(0.5 * abs(x) + 0.5 * abs(x.real))
  small = jnp.where(large == 0, 0, abs(x.imag) / (2 * large))
  real, imag = jnp.where(x.real < 0, small, large), jnp.where(x.real < 0, large, small)
  return lax.complex(real, jnp.copysign(imag, x.imag))


def _times(wave: jax.Array, growth: jax.Array) -> jax.Array:
  """A product that a `wave` of zero decides, even if `growth` has overflowed."""
  return wave * jnp.where((wave == 0) & jnp.isinf(growth), jnp.sign(growth), growth)


def _exp(x: jax.Array) -> jax.Array:
  """A part may be finite though the size is not, so a size that overflows is applied in halves."""
  size, root = lax.exp(x.real), lax.exp(x.real / 2)
  first, second = jnp.where(jnp.isinf(size), root, size), jnp.where(jnp.isinf(size), root, 1)
  return lax.complex(*(_times(_times(f(x.imag), first), second) for f in (lax.cos, lax.sin)))


def _sin(x: jax.Array) -> jax.Array:
  a, b = x.real, x.imag
  return lax.complex(_times(lax.sin(a), lax.cosh(b)), _times(lax.cos(a), lax.sinh(b)))


def _cos(x: jax.Array) -> jax.Array:
  a, b = x.real, x.imag
  return lax.complex(_times(lax.cos(a), lax.cosh(b)), -_times(lax.sin(a), lax.sinh(b)))


_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
  "abs": lambda x: jnp.hypot(x.real, x.imag),
  "conj": lambda x: lax.complex(x.real, -x.imag),
  "cos": _cos,
  "div": _divide,
  "eq": lambda x, y: (x.real == y.real) & (x.imag == y.imag),
  "exp": _exp,
  "log": lambda x: lax.complex(lax.log(abs(x)), lax.atan2(x.imag, x.real)),
  "mul": functools.partial(_bilinear, jnp.multiply),
  "ne": lambda x, y: (x.real != y.real) | (x.imag != y.imag),
  "sin": _sin,
  "sqrt": _sqrt,
  "square": lambda x: x * x,
}


@rule(*_FUNCTIONS, dialect=COMPLEX)
def _function(ctx: Context, *xs: ir.Value, **_: Any) -> ir.Value:
  return ctx.trace(_FUNCTIONS[ctx.eqn.primitive.name], *xs)
