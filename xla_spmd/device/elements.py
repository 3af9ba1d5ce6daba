"""Element types: the values that fill padding, and views of data that collectives can carry."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.xla_spmd.planner._planner import Fill, Reduction

IDENTITY = {
  Reduction.SUM: Fill.ZERO,
  Reduction.PRODUCT: Fill.ONE,
  Reduction.MAX: Fill.LOWEST,
  Reduction.MIN: Fill.HIGHEST,
  Reduction.AND: Fill.ALL_BITS,
  Reduction.OR: Fill.ZERO,
  Reduction.XOR: Fill.ZERO,
}


def is_key(dtype: Any) -> bool:
  return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_float(dtype: Any) -> bool:
  return jnp.issubdtype(dtype, jnp.floating)


def is_narrow_float(dtype: Any) -> bool:
  """Whether sums of it are accumulated in f32."""
  return is_float(dtype) and dtype.itemsize < 4


def on_data(function: Callable[..., jax.Array], x: Any, *others: Any) -> jax.Array:
  """Applies `function`; to PRNG keys, as their integers, which have more trailing dimensions."""
  if not is_key(jax.typeof(x).dtype):
    return function(x, *others)
  data = function(*map(jax.random.key_data, (x, *others)))
  return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))


def fill_value(fill: Fill, dtype: Any) -> np.ndarray:
  if fill in (Fill.ZERO, Fill.ONE):
    return np.array(fill == Fill.ONE, dtype)
  if dtype == np.bool_:
    return np.array(fill != Fill.LOWEST)
  if fill == Fill.ALL_BITS:
    return ~np.zeros((), dtype)
  if jnp.issubdtype(dtype, jnp.integer):
    info = jnp.iinfo(dtype)
    return np.array(info.min if fill == Fill.LOWEST else info.max, dtype)
  sign = -1 if fill == Fill.LOWEST else 1
  if jnp.issubdtype(dtype, jnp.complexfloating):
    return np.array(complex(sign * np.inf, sign * np.inf), dtype)
  infinity = np.array(sign * np.inf).astype(dtype)
  return infinity if np.isinf(infinity) else np.array(sign * jnp.finfo(dtype).max, dtype)


def zeros(shape: tuple[int, ...], dtype: Any) -> jax.Array:
  return lax.full(shape, 0, dtype) if not is_key(dtype) else jnp.zeros(shape, dtype)


def is_scalar_cell(ref: Any) -> bool:
  """Whether a kernel's ref is one element of scalar memory, which on a TPU takes no arrays."""
  return ref.size == 1 and "smem" in str(jax.typeof(ref).memory_space)


def fill(ref: Any, value: np.ndarray) -> None:
  """Stores `value` in all of a kernel's ref."""
  if is_scalar_cell(ref):
    ref[(0,) * ref.ndim] = value
  else:
    ref[...] = jnp.full(ref.shape, value)


def positions(shape: tuple[int, ...], dim: int, start: Any = 0) -> jax.Array:
  """`start`, `start + 1`, ... along `dim`, ready to broadcast against `shape`."""
  line = tuple(size if d == dim else 1 for d, size in enumerate(shape))
  return lax.broadcasted_iota(np.int32, line, dim) + start


def select(keep: Any, x: Any, otherwise: Any) -> jax.Array:
  """`jnp.where` for one dtype. `keep` is matched to the leading dimensions of `x`."""
  shape = jnp.shape(x)
  keep = lax.broadcast_in_dim(keep, shape, tuple(range(np.ndim(keep))))
  return lax.select(keep, x, jnp.broadcast_to(otherwise, shape))


def zero_unless(keep: Any, x: jax.Array) -> jax.Array:
  return on_data(lambda data: select(keep, data, np.zeros((), data.dtype)), x)


def mask(x: jax.Array, dim: int, start: Any, size: int, value: Any) -> jax.Array:
  """Puts `value` where `x`, which holds the elements from `start` on, is outside [0, size)."""
  at = positions(x.shape, dim, start)
  return select((at >= 0) & (at < size), x, value)


def through_bits(add: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
  """Applies a sum in which one term is not zero, so that every bit of that term survives."""

  def on_numbers(x: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
      return lax.complex(on_numbers(x.real), on_numbers(x.imag))
    if x.dtype == np.bool_:
      return add(x.astype(np.uint8)) != 0
    bits = jax.dtypes.itemsize_bits(x.dtype)
    if bits < 8:
      return on_numbers(x.astype(np.float32)).astype(x.dtype)
    return lax.bitcast_convert_type(add(lax.bitcast_convert_type(x, f"uint{bits}")), x.dtype)

  return on_data(on_numbers, x)


def to_ordered(x: jax.Array, nan: Fill) -> jax.Array:
  """Integers in the order of the floats `x`, with NaN as the `nan` extreme."""
  if x.dtype.itemsize < 2:
    x = x.astype(np.float32)
  bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
  return jnp.where(jnp.isnan(x), fill_value(nan, bits.dtype), _flip_negatives(bits))


def from_ordered(keys: jax.Array, dtype: Any) -> jax.Array:
  """The inverse of `to_ordered`. Both extremes are the bits of a NaN."""
  wide = dtype if dtype.itemsize == keys.dtype.itemsize else np.float32
  return lax.bitcast_convert_type(_flip_negatives(keys), wide).astype(dtype)


def _flip_negatives(bits: jax.Array) -> jax.Array:
  return jnp.where(bits < 0, bits ^ fill_value(Fill.HIGHEST, bits.dtype), bits)
