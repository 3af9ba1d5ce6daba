"""`UnevenArray`: a sharded array whose sharding does not divide its shape."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from smalti.jaxlib_ext.arrays import geometry


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
  """What one device holds, as in `jax.Shard`. The last shards may be short or empty."""

  device: Any
  index: geometry.Index
  replica_id: int
  _padded: jax.Array = dataclasses.field(repr=False)
  _shape: geometry.Shape = dataclasses.field(repr=False)

  @functools.cached_property
  def data(self) -> jax.Array:
    if self._padded.shape == self._shape:
      return self._padded
    with jax.set_mesh(None):
      return jax.lax.slice(self._padded, (0,) * len(self._shape), self._shape)


class UnevenArray:
  """A sharded array whose last shards are short or empty.

  It comes from `smalti.partition`, `smalti.device_put` or `smalti.make_array_*`, and can be passed
  to the first two or read with `np.asarray`. It is no pytree and has no arithmetic, so that nothing
  can count its padding by mistake.
  """

  __module__ = "smalti"
  __slots__ = ("_padded", "_shape", "_sharding", "__weakref__")

  def __init__(self, shape: geometry.Shape, sharding: jax.NamedSharding, padded: jax.Array):
    self._shape = shape
    self._sharding = sharding
    self._padded = padded  # Its padding holds anything.

  @property
  def shape(self) -> geometry.Shape:
    return self._shape

  @property
  def ndim(self) -> int:
    return len(self._shape)

  @property
  def dtype(self) -> np.dtype:
    return self._padded.dtype

  @property
  def sharding(self) -> jax.NamedSharding:
    return self._sharding

  @property
  def addressable_shards(self) -> list[Shard]:
    indices = geometry.indices(self._shape, self._sharding)
    shards = []
    for shard in self._padded.addressable_shards:
      index = indices[shard.device]
      shape = geometry.shape_of(index, self._shape)
      shards.append(Shard(shard.device, index, shard.replica_id, shard.data, shape))
    return shards

  def block_until_ready(self) -> "UnevenArray":
    self._padded.block_until_ready()
    return self

  def delete(self) -> None:
    self._padded.delete()

  def is_deleted(self) -> bool:
    return self._padded.is_deleted()

  def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    whole = np.asarray(self._padded)[tuple(map(slice, self._shape))]
    return np.asarray(whole, dtype, copy=copy)

  def __repr__(self) -> str:
    return f"UnevenArray(shape={self._shape}, dtype={self.dtype}, sharding={self._sharding})"


def wrap(shape: geometry.Shape, sharding: Any, padded: jax.Array) -> jax.Array | UnevenArray:
  """The array of `shape` that `padded` stores."""
  return padded if padded.shape == shape else UnevenArray(shape, sharding, padded)


def storage(x: Any) -> Any:
  """The inverse of `wrap`."""
  return x._padded if isinstance(x, UnevenArray) else x


def resize(x: jax.Array, shape: geometry.Shape) -> jax.Array:
  """Cuts or pads each dimension at its end."""
  if x.shape == shape:
    return x
  if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
    data = jax.random.key_data(x)
    data = resize(data, shape + data.shape[x.ndim :])
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
  x = jax.lax.slice(x, (0,) * x.ndim, tuple(map(min, x.shape, shape)))
  if x.shape == shape:
    return x
  growth = [(0, new - old, 0) for old, new in zip(x.shape, shape)]
  return jax.lax.pad(x, np.zeros((), x.dtype), growth)
