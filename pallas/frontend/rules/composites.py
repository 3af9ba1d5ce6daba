"""Elementwise primitives that have no op in the IR, as JAX functions of those that do."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Function = Callable[..., jax.Array]


def at_least_f32(f: Function) -> Function:
  """Computes a function of narrow floats in f32, so that it rounds once."""

  @functools.wraps(f)
  def widened(*operands: jax.Array, **params: Any) -> jax.Array:
    dtype = operands[0].dtype
    wide = dtype if dtype == np.float64 else np.float32
    return f(*jnp.broadcast_arrays(*(x.astype(wide) for x in operands)), **params).astype(dtype)

  return widened


def _bits(x: jax.Array, kind: str = "uint") -> jax.Array:
  return lax.bitcast_convert_type(x, jnp.dtype(f"{kind}{jnp.finfo(x.dtype).bits}"))


def integer_pow(x: jax.Array, *, y: int) -> jax.Array:
  """Squares and multiplies from the lowest bit of `y` up, which fixes how the result rounds."""
  if y <= 0:
    return jnp.ones_like(x) / integer_pow(x, y=-y) if y else jnp.ones_like(x)
  squares = [x]
  while len(squares) < y.bit_length():
    squares.append(squares[-1] * squares[-1])
  return functools.reduce(lax.mul, (square for i, square in enumerate(squares) if y >> i & 1))


def total_order_key(x: jax.Array) -> jax.Array:
  """Integers in the order -NaN, -inf, ..., -0, +0, ..., +inf, +NaN."""
  if not jnp.issubdtype(x.dtype, jnp.floating):
    return x
  bits = _bits(x, "int")
  return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def nextafter(x: jax.Array, toward: jax.Array) -> jax.Array:
  """Works on the bits, where subnormals are not flushed."""
  x, toward = jnp.broadcast_arrays(x, toward)
  here, there = _bits(x), _bits(toward)
  zero, one, sign = np.array([0, 1, 1 << (jnp.finfo(x.dtype).bits - 1)], here.dtype)
  size, goal = here ^ (here & sign), there ^ (there & sign)
  shrinks = (goal < size) | ((here ^ there) >= sign)
  moved = jnp.where(shrinks, here - one, here + one)
  moved = jnp.where(size == zero, (there & sign) | one, moved)
  if x.dtype.name.endswith("fnuz"):  # The code of -0 is NaN.
    moved = jnp.where(shrinks & (size == one), zero, moved)
  moved = jnp.where((here == there) | ((size | goal) == zero), there, moved)
  return jnp.where(jnp.isnan(x) | jnp.isnan(toward), np.nan, moved.view(x.dtype))


def reduce_precision(x: jax.Array, *, exponent_bits: int, mantissa_bits: int) -> jax.Array:
  """Rounds to nearest even, then takes what the exponent cannot hold to zero or infinity."""
  info = jnp.finfo(x.dtype)
  if info.bits < 16:  # XLA's choice of a wider type decides what counts as subnormal.
    wide = x.astype(np.float16 if info.nexp <= 5 else np.float32)
    wide = reduce_precision(wide, exponent_bits=exponent_bits, mantissa_bits=mantissa_bits)
    return wide.astype(x.dtype)
  bits = _bits(x)
  sign = bits & np.array(1 << (info.bits - 1), bits.dtype)
  size = bits ^ sign
  if (dropped := info.nmant - mantissa_bits) > 0:
    under_half, is_odd = (1 << (dropped - 1)) - 1, (size >> dropped) & 1
    size = ((size + under_half + is_odd) >> dropped) << dropped
  if exponent_bits < info.nexp:
    bias, reach = (1 << (info.nexp - 1)) - 1, (1 << (exponent_bits - 1)) - 1
    exponent, infinity = size >> info.nmant, np.array(np.inf, x.dtype).view(bits.dtype)
    size = jnp.where(exponent > bias + reach, infinity, jnp.where(exponent > bias - reach, size, 0))
  return jnp.where(jnp.isnan(x), x, (size | sign).view(x.dtype))


@at_least_f32
def asin(x: jax.Array) -> jax.Array:
  return lax.atan2(x, lax.sqrt((1 - x) * (1 + x)))


@at_least_f32
def acos(x: jax.Array) -> jax.Array:
  return lax.atan2(lax.sqrt((1 - x) * (1 + x)), x)


def atan(x: jax.Array) -> jax.Array:
  return lax.atan2(x, jnp.ones_like(x))


def _or_half_exp(size: jax.Array, moderate: jax.Array) -> jax.Array:
  """`moderate`, or e^size / 2 where e^size alone is about to overflow."""
  root = lax.exp(size * 0.5)
  return jnp.where(size < math.log(jnp.finfo(size.dtype).max) - 1, moderate, 0.5 * root * root)


@at_least_f32
def sinh(x: jax.Array) -> jax.Array:
  grown = lax.expm1(abs(x))
  return jnp.copysign(_or_half_exp(abs(x), 0.5 * (grown + grown / (grown + 1))), x)


@at_least_f32
def cosh(x: jax.Array) -> jax.Array:
  grown = lax.exp(abs(x))
  return _or_half_exp(abs(x), 0.5 * grown + 0.5 / grown)


def _or_log_of_twice(size: jax.Array, excess: jax.Array) -> jax.Array:
  """log(1 + excess), or log(2 size) where the two agree and `excess` may have overflowed."""
  large = size > 2.0**30
  value = lax.log1p(jnp.where(large, size - 1, excess))
  return jnp.where(large, value + math.log(2), value)


@at_least_f32
def asinh(x: jax.Array) -> jax.Array:
  size = abs(x)
  return jnp.copysign(_or_log_of_twice(size, size + x * x / (1 + lax.sqrt(1 + x * x))), x)


@at_least_f32
def acosh(x: jax.Array) -> jax.Array:
  return _or_log_of_twice(x, x - 1 + lax.sqrt(x - 1) * lax.sqrt(x + 1))


@at_least_f32
def atanh(x: jax.Array) -> jax.Array:
  return jnp.copysign(0.5 * lax.log1p(2 * abs(x) / (1 - abs(x))), x)


# B(2k) / (2k)!, from the Bernoulli numbers B.
_EULER_MACLAURIN = [
  bernoulli / math.factorial(2 * k)
  for k, bernoulli in enumerate(
    (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798), 1
  )
]


@at_least_f32
def zeta(s: jax.Array, q: jax.Array) -> jax.Array:
  """Hurwitz's sum of (q + k)^-s: the first terms, then the Euler-Maclaurin formula for the rest."""
  terms = 12
  head = lax.fori_loop(0, terms, lambda k, total: total + (q + k) ** -s, jnp.zeros_like(q))
  a = q + terms
  series, rising = 0.5 + a / (s - 1), s / a
  for k, coefficient in enumerate(_EULER_MACLAURIN):
    series += coefficient * rising
    rising *= (s + 2 * k + 1) * (s + 2 * k + 2) / (a * a)
  first = a**-s
  total = head + jnp.where(first == 0, a ** (1 - s) / (s - 1), first * series)
  total = jnp.where((s < 1) | ((q <= 0) & (s != lax.floor(s))), np.nan, total)
  at_pole = (q <= 0) & (q == lax.floor(q))
  total = jnp.where(at_pole, jnp.where(s % 2 == 0, np.inf, np.nan), total)
  return jnp.where(s == 1, np.inf, total)


@at_least_f32
def polygamma(m: jax.Array, x: jax.Array) -> jax.Array:
  value = (2 * (m % 2) - 1) * lax.exp(lax.lgamma(m + 1)) * lax.zeta(m + 1, x)
  return jnp.where((m < 0) | (m != lax.floor(m)), np.nan, jnp.where(m == 0, lax.digamma(x), value))
