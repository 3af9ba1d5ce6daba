"""Fourier transforms. A transformed dimension is needed whole, so its shards move to another.

Where no other dimension is large enough to take them, the transform is rewritten as smaller ones
that have one. That is done only if the plan finds a transformed dimension sharded.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smalti.xla_spmd.rules.rule import Dim, Expansion, Operation, Rule, Site, factors_of, register

_ALONG_ONE_AXIS: dict[str, Callable[..., jax.Array]] = {
  "FFT": jnp.fft.fft,
  "IFFT": jnp.fft.ifft,
  "RFFT": jnp.fft.rfft,
  "IRFFT": jnp.fft.irfft,
}


@register("fft")
def _fft(op: Operation) -> Rule:
  shape, lengths = op.operands[0].shape, tuple(op.params["fft_lengths"])
  kind, batch = op.params["fft_type"].name, shape[: len(shape) - len(lengths)]
  devices = op.target.mesh.size
  dims: list[Dim | None] = [*map(Dim, range(len(batch))), *[None] * len(lengths)]
  if batch and _can_take_shards(max(batch), max(lengths), devices):
    dims[len(batch) :] = [Dim(batch.index(max(batch)), lends=True)] * len(lengths)

  def rewrite(specs: Sequence[jax.P]) -> Expansion | None:
    is_sharded = any(any(tuple(spec)[len(batch) :]) for spec in specs)
    if dims[-1] or not is_sharded or math.prod(lengths) == 1:
      return None
    if len(lengths) > 1:
      return Expansion(functools.partial(_axis_by_axis, kind, lengths))
    return Expansion(functools.partial(_from_complex, kind, lengths[0], devices))

  def lower(site: Site, x: jax.Array) -> list[jax.Array]:
    """Unless a reshape follows, XLA's CPU gives it the layout of a collective, and then fails."""
    return [site.bind(x[None])[0][0]]

  return Rule(factors_of(batch), [dims, dims], lower, rewrite=rewrite)


def _can_take_shards(size: int, length: int, devices: int) -> bool:
  """Whether a dimension of `size` keeps about as many devices busy as one of `length` does."""
  return size >= max(2, min(devices, length // 4))


def _axis_by_axis(kind: str, lengths: Sequence[int], x: jax.Array) -> jax.Array:
  """Only the last axis is real. It goes first, unless the real numbers are the result."""
  others = _ALONG_ONE_AXIS[kind.replace("R", "")]
  if kind != "IRFFT":
    x = _ALONG_ONE_AXIS[kind](x, lengths[-1])
  for axis in range(-2, -len(lengths) - 1, -1):
    x = others(x, axis=axis)
  return jnp.fft.irfft(x, lengths[-1]) if kind == "IRFFT" else x


def _from_complex(kind: str, n: int, devices: int, x: jax.Array) -> jax.Array:
  """Any transform of the last axis, in terms of the forward one of complex numbers."""
  if kind == "RFFT":
    return _forward(lax.complex(x, jnp.zeros_like(x)), devices)[..., : n // 2 + 1]
  if kind == "IRFFT":
    x = jnp.concatenate([x, jnp.flip(x[..., 1 : (n + 1) // 2], -1).conj()], -1)
  if kind == "FFT":
    return _forward(x, devices)
  y = _forward(x.conj(), devices).conj() / n
  return y.real if kind == "IRFFT" else y


def _forward(x: jax.Array, devices: int) -> jax.Array:
  """Cooley and Tukey's step: transforms of the columns of a matrix, and then of its rows."""
  *batch, n = x.shape
  rows = next(d for d in range(math.isqrt(n), 0, -1) if n % d == 0)
  if not _can_take_shards(rows, n // rows, devices):
    return _by_convolution(x, devices)
  x = jnp.fft.fft(x.reshape(*batch, rows, n // rows), axis=-2)
  i, j = (lax.broadcasted_iota(np.uint32, x.shape, x.ndim - d) for d in (2, 1))
  x = jnp.fft.fft(x * _root_of_unity(i * j, n, x.dtype))
  return x.swapaxes(-1, -2).reshape(*batch, n)


def _by_convolution(x: jax.Array, devices: int) -> jax.Array:
  """Bluestein's method, for a length with no factor near its square root."""
  *batch, n = x.shape
  m = 1 << (2 * n - 2).bit_length()

  def chirp(k: jax.Array) -> jax.Array:
    return _root_of_unity(_square_modulo(k, 2 * n), 2 * n, x.dtype)

  k = lax.broadcasted_iota(np.uint32, (*[1] * len(batch), m), len(batch))
  distance = jnp.minimum(k, m - k)
  weights = chirp(jnp.minimum(distance, n))
  signal = jnp.pad(x * weights[..., :n], [*[(0, 0)] * len(batch), (0, m - n)])
  product = _forward(signal, devices) * _forward(
    jnp.where(distance < n, weights.conj(), 0), devices
  )
  return _forward(product.conj(), devices).conj()[..., :n] * weights[..., :n] / m


def _root_of_unity(power: jax.Array, n: int, dtype: Any) -> jax.Array:
  """exp(-2 pi i power / n)"""
  angle = power.astype(np.finfo(dtype).dtype) * (-2 * math.pi / n)
  return lax.complex(jnp.cos(angle), jnp.sin(angle))


def _square_modulo(k: jax.Array, modulus: int) -> jax.Array:
  """For k below the modulus, a few bits at a time so that nothing passes 32 of them."""
  width, result = max(1, 31 - modulus.bit_length()), jnp.zeros_like(k)
  for shift in reversed(range(0, modulus.bit_length(), width)):
    result = ((result << width) + k * ((k >> shift) & (2**width - 1))) % np.uint32(modulus)
  return result
