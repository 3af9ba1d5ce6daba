"""Moves an array to another mesh, from device to device.

`jax.device_put` goes through the host when shards are cut differently, and cannot change padding.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from smalti.jaxlib_ext.arrays import geometry, uneven


def to_other_devices(x: Any, sharding: jax.sharding.Sharding) -> jax.Array:
  """The padded form of `x` under `sharding`. This process must hold all that its devices need."""
  holders: dict[geometry.Box, dict[Any, jax.Array]] = {}
  indices = geometry.indices(x.shape, x.sharding)
  for shard in uneven.storage(x).addressable_shards:
    box = geometry.box_of(indices[shard.device], x.shape)
    holders.setdefault(box, {})[shard.device] = shard.data

  padded = geometry.padded_shape(x.shape, sharding)
  buffers = []
  with jax.set_mesh(None):
    for device, index in geometry.indices(x.shape, sharding).items():
      if device not in sharding.addressable_devices:
        continue
      wanted, pieces, starts = geometry.box_of(index, x.shape), [], []
      for box, copies in holders.items():
        common = tuple(map(_overlap, wanted, box))
        if all(common):
          source = copies[device] if device in copies else next(iter(copies.values()))
          piece = _cut(source, _offsets(common, box), tuple(map(len, common)))
          pieces.append(jax.device_put(piece, device))
          starts.append(_offsets(common, wanted))
      shard = _paste(pieces, starts, sharding.shard_shape(padded), x.dtype)
      buffers.append(jax.device_put(shard, geometry.on_device(device, sharding.memory_kind)))
    moved = jax.make_array_from_single_device_arrays(padded, sharding, buffers, dtype=x.dtype)
    is_weak = jax.typeof(uneven.storage(x)).weak_type
    return jax.jit(_weakly_typed, out_shardings=sharding)(moved) if is_weak else moved


def _weakly_typed(x: jax.Array) -> jax.Array:
  return jnp.full(x.shape, x.dtype.type(0).item()).at[...].set(x)


def _overlap(a: range, b: range) -> range:
  return range(max(a.start, b.start), min(a.stop, b.stop))


def _offsets(inner: geometry.Box, outer: geometry.Box) -> tuple[int, ...]:
  return tuple(a.start - b.start for a, b in zip(inner, outer))


_cut = jax.jit(jax.lax.dynamic_slice, static_argnums=2)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _paste(
  pieces: Sequence[jax.Array], starts: Any, shape: geometry.Shape, dtype: Any
) -> jax.Array:
  shard = jnp.zeros(shape, dtype)
  for piece, start in zip(pieces, starts):
    shard = jax.lax.dynamic_update_slice(shard, piece, start)
  return shard
