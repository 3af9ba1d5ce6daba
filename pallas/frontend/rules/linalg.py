"""Rules for triangular solves and Cholesky factors, as loops that finish one row at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from smalti.pallas.frontend.lowering import traced


def _row(x: jax.Array, i: jax.Array) -> jax.Array:
  return lax.dynamic_slice_in_dim(x, i, 1, -2)


def _entry(row: jax.Array, i: jax.Array) -> jax.Array:
  return lax.dynamic_slice_in_dim(row, i, 1, -1)


@traced("triangular_solve")
def _triangular_solve(
  a: jax.Array,
  rhs: jax.Array,
  *,
  left_side: bool,
  lower: bool,
  transpose_a: bool,
  conjugate_a: bool,
  unit_diagonal: bool,
) -> jax.Array:
  if rhs.size == 0:
    return rhs
  a, n = a.conj() if conjugate_a else a, a.shape[-1]
  if transpose_a == left_side:  # x a = rhs is the transpose of a' x' = rhs'.
    a, lower = a.mT, not lower
  rhs = rhs if left_side else rhs.mT
  known = jnp.tril(a, -1) if lower else jnp.triu(a, 1)

  def step(count: jax.Array, x: jax.Array) -> jax.Array:
    i = count if lower else n - 1 - count
    row = _row(rhs, i) - _row(known, i) @ x
    row = row if unit_diagonal else row / _entry(_row(a, i), i)
    return lax.dynamic_update_slice_in_dim(x, row, i, -2)

  x = lax.fori_loop(0, n, step, jnp.zeros_like(rhs))
  return x if left_side else x.mT


@traced("cholesky")
def _cholesky(a: jax.Array) -> jax.Array:
  """Builds the factor's transpose. As in JAX, a matrix that has no factor gives all NaN."""
  if a.size == 0:
    return a
  n = a.shape[-1]

  def step(i: jax.Array, upper: jax.Array) -> jax.Array:
    row = _row(a.mT, i) - _row(upper.mT, i).conj() @ upper
    row = jnp.where(jnp.arange(n) >= i, row / lax.sqrt(_entry(row, i).real), 0)
    return lax.dynamic_update_slice_in_dim(upper, row, i, -2)

  factor = lax.fori_loop(0, n, step, jnp.zeros_like(a)).mT
  return jnp.where(jnp.isnan(factor).any((-2, -1), keepdims=True), jnp.nan, factor)
