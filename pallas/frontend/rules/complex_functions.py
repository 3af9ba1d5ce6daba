"""Elementwise functions of complex numbers, as JAX functions of their parts.

They follow JAX at zeros, infinities and branch cuts, and no step overflows unless the result does.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Parts = tuple[jax.Array, jax.Array]


def bilinear(product: Callable[..., jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
  return lax.complex(
    product(x.real, y.real) - product(x.imag, y.imag),
    product(x.real, y.imag) + product(x.imag, y.real),
  )


def _where(condition: jax.Array, if_true: Parts, if_false: Parts) -> Parts:
  real, imag = (jnp.where(condition, *pair) for pair in zip(if_true, if_false))
  return real, imag


def _direction(part: jax.Array) -> jax.Array:
  """1 for an infinite part and 0 for any other, with its sign."""
  return jnp.copysign(jnp.isinf(part).astype(part.dtype), part)


def divide(x: jax.Array, y: jax.Array) -> jax.Array:
  """Smith's method, which never squares `y`. Where that gives only NaN, the limit is taken."""
  (a, b), (c, d) = (x.real, x.imag), (y.real, y.imag)
  steep = abs(c) < abs(d)
  small, large = _where(steep, (c, d), (d, c))
  ratio = small / large
  above = _where(steep, (a * ratio + b, b * ratio - a), (a + b * ratio, b - a * ratio))
  below = large + small * ratio
  quotient = above[0] / below, above[1] / below

  def scaled(size: float, a: jax.Array, b: jax.Array, c: jax.Array, d: jax.Array) -> Parts:
    return size * (a * c + b * d), size * (b * c - a * d)

  vanishes = jnp.isfinite(a) & jnp.isfinite(b) & (jnp.isinf(c) | jnp.isinf(d))
  diverges = (jnp.isinf(a) | jnp.isinf(b)) & jnp.isfinite(c) & jnp.isfinite(d)
  pole = jnp.copysign(np.inf, c)
  limit = _where(vanishes, scaled(0, a, b, _direction(c), _direction(d)), quotient)
  limit = _where(diverges, scaled(np.inf, _direction(a), _direction(b), c, d), limit)
  limit = _where((c == 0) & (d == 0), (pole * a, pole * b), limit)
  return lax.complex(*_where(jnp.isnan(quotient[0]) & jnp.isnan(quotient[1]), limit, quotient))


def _larger_and_ratio(x: jax.Array) -> Parts:
  """The size of the larger part, and that of the other as a fraction of it."""
  large, small = jnp.maximum(abs(x.real), abs(x.imag)), jnp.minimum(abs(x.real), abs(x.imag))
  return large, jnp.where(large == small, 1, small / large)


def magnitude(x: jax.Array) -> jax.Array:
  large, ratio = _larger_and_ratio(x)
  infinite = jnp.isinf(x.real) | jnp.isinf(x.imag)  # Even if the other part is NaN.
  return jnp.where(infinite, np.inf, large * lax.sqrt(1 + ratio * ratio))


def sqrt(x: jax.Array) -> jax.Array:
  size, ratio = _larger_and_ratio(x)
  real_share = jnp.where(abs(x.real) < abs(x.imag), ratio, 1)
  large = lax.sqrt(size) * lax.sqrt(0.5 * (lax.sqrt(1 + ratio * ratio) + real_share))
  small = jnp.where(size == 0, 0, abs(x.imag) / (2 * large))
  small = jnp.where(jnp.isinf(x.imag), large, small)
  real, imag = _where(x.real < 0, (small, large), (large, small))
  return lax.complex(real, jnp.where(x.imag < 0, -imag, imag))


def log(x: jax.Array) -> jax.Array:
  large, ratio = _larger_and_ratio(x)
  small = jnp.minimum(abs(x.real), abs(x.imag))
  # Near the unit circle the two terms of the general formula cancel.
  near = 0.5 * lax.log1p((large - 1) * (large + 1) + small * small)
  far = lax.log(large) + 0.5 * lax.log1p(ratio * ratio)
  is_near = (large > math.sqrt(0.5)) & (large < 2)
  return lax.complex(jnp.where(is_near, near, far), lax.atan2(x.imag, x.real))


def exp(x: jax.Array) -> jax.Array:
  """A part may be finite though the size is not, so a size that overflows is applied in halves."""
  size, root = lax.exp(x.real), lax.exp(x.real / 2)
  first, second = _where(jnp.isinf(size), (root, root), (size, jnp.ones_like(size)))
  real, imag = (wave(x.imag) * first * second for wave in (lax.cos, lax.sin))
  # As in C, a size of exactly zero or infinity stays so in a direction that is unknown.
  is_lost = jnp.isinf(x.real) & ~jnp.isfinite(x.imag)
  real, imag = _where(is_lost, (size, 0 * size), (real, imag))
  return lax.complex(real, jnp.where(x.imag == 0, 0, imag))


def _cosh_and_sinh(x: jax.Array) -> Parts:
  """These overflow as soon as e^|x| does, a little before they must, and so do JAX's."""
  up, down = 0.5 * lax.expm1(x), 0.5 * lax.expm1(-x)
  return 1 + (up + down), up - down


def sin(x: jax.Array) -> jax.Array:
  cosh, sinh = _cosh_and_sinh(x.imag)
  return lax.complex(jnp.where(x.real == 0, 0, lax.sin(x.real) * cosh), lax.cos(x.real) * sinh)


def cos(x: jax.Array) -> jax.Array:
  cosh, sinh = _cosh_and_sinh(x.imag)
  return lax.complex(lax.cos(x.real) * cosh, jnp.where(x.real == 0, 0, -lax.sin(x.real) * sinh))


def square(x: jax.Array) -> jax.Array:
  a, b = x.real, x.imag
  cancels = jnp.isfinite(a) & (abs(a) == abs(b))  # Even if their sum overflows.
  return lax.complex(jnp.where(cancels, 0, (a - b) * (a + b)), 2 * (a * b))
