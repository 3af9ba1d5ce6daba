"""`device_put` and the `make_array_*` functions, for even and uneven shards alike."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from smalti.jaxlib_ext.arrays import _buffers, geometry, operations, transfer, uneven
from smalti.jaxlib_ext.arrays.uneven import UnevenArray


def make_array_from_single_device_arrays(
  shape: Sequence[int],
  sharding: Sharding,
  arrays: Iterable[jax.Array],
  *,
  dtype: Any = None,
  check_replicas: bool = False,
) -> jax.Array | UnevenArray:
  """Builds an array from one buffer for each addressable device.

  Args:
    shape: The shape of the whole array.
    sharding: Its sharding, which need not divide `shape`.
    arrays: The shards, without padding, in any order. Full-sized ones are not copied.
    dtype: The dtype that they must have. By default, the one that most of them have.
    check_replicas: Whether to check that this process's replicas hold the same bits.

  Raises:
    ValueError: With a line for each device whose buffer is wrong, missing or repeated.
  """
  shape = _as_shape(shape)
  padded = geometry.padded_shape(shape, sharding)
  if isinstance(arrays, jax.Array) or not isinstance(arrays, Iterable):
    raise TypeError(f"`arrays` must be a sequence of arrays, found {type(arrays).__name__}")
  numbers: dict[geometry.Box, int] = {}
  slots = [
    (device, tuple(map(len, box)), numbers.setdefault(box, len(numbers)))
    for device, box in _boxes(_addressable_indices(shape, sharding), shape).items()
  ]
  if dtype is not None:
    dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
  buffers = _buffers.check_and_arrange(
    list(arrays), slots, "" if dtype is None else str(dtype), _same_bits if check_replicas else None
  )
  if padded != shape:
    with jax.set_mesh(None):
      buffers = [_pad_on_its_device(b, sharding.shard_shape(padded)) for b in buffers]
  array = jax.make_array_from_single_device_arrays(padded, sharding, buffers, dtype=dtype)
  return uneven.wrap(shape, sharding, array)


def make_array_from_callback(
  shape: Sequence[int], sharding: Sharding, callback: Callable[[geometry.Index], Any]
) -> jax.Array | UnevenArray:
  """Builds an array from `callback(index)`, called once for each distinct addressable shard.

  `index` is a tuple of slices into the whole array. It never reaches past `shape`, and may be
  empty.
  """
  shape = _as_shape(shape)
  padded = geometry.padded_shape(shape, sharding)
  indices = _addressable_indices(shape, sharding)
  boxes = _boxes(indices, shape)
  distinct = dict(zip(boxes.values(), indices.values()))
  parts = {box: callback(index) for box, index in distinct.items()}
  on_host = all(
    isinstance(part, np.ndarray) and part.shape == tuple(map(len, box))
    for box, part in parts.items()
  )
  if on_host and padded != shape:  # Padding on the host saves compiling a program for each device.
    for box, part in parts.items():
      parts[box] = np.zeros(sharding.shard_shape(padded), part.dtype)
      parts[box][tuple(map(slice, part.shape))] = part
  buffers = [jax.device_put(_as_array(parts[box]), device) for device, box in boxes.items()]
  array = make_array_from_single_device_arrays(padded if on_host else shape, sharding, buffers)
  return uneven.wrap(shape, sharding, uneven.storage(array))


def device_put(x: Any, sharding: Any) -> Any:
  """Shards `x`, like `jax.device_put`, whether or not `sharding` divides its shape.

  `x` may be a pytree, and `sharding` a prefix of it.
  """
  return jax.tree.map(lambda s, tree: jax.tree.map(lambda leaf: _put(leaf, s), tree), sharding, x)


def _put(x: Any, sharding: Any) -> jax.Array | UnevenArray:
  if isinstance(sharding, jax.Device):
    sharding = geometry.on_device(sharding)
  shape = tuple(np.shape(x))
  padded = geometry.padded_shape(shape, sharding)
  source = uneven.storage(x)
  if np.shape(source) == shape == padded:
    return jax.device_put(source, sharding)
  if isinstance(x, jax.core.Tracer):
    auto = sharding.update(mesh=geometry.with_auto_axes(sharding.mesh))
    return jax.lax.with_sharding_constraint(x, auto)
  if not isinstance(source, jax.Array):
    return make_array_from_callback(shape, sharding, np.asarray(x).__getitem__)
  if isinstance(x, UnevenArray):
    x._check_not_deleted()
  held = x.sharding
  if source.shape == padded and _same_parts(held, sharding, padded):
    moved = source
  elif isinstance(held, NamedSharding) and held.mesh == getattr(sharding, "mesh", None):
    moved = uneven.storage(operations.reshard(x, sharding.spec))
  else:
    if isinstance(held, NamedSharding) and not held.is_fully_addressable:
      x = operations.reshard(x, jax.P())  # Between meshes, only this process's devices can copy.
    moved = transfer.to_other_devices(x, sharding)
  return uneven.wrap(shape, sharding, jax.device_put(moved, sharding))


def _same_parts(a: Sharding, b: Sharding, shape: geometry.Shape) -> bool:
  return a.devices_indices_map(shape) == b.devices_indices_map(shape)


_resize = jax.jit(uneven.resize, static_argnums=1)


def _pad_on_its_device(buffer: jax.Array, shape: geometry.Shape) -> jax.Array:
  if buffer.shape == shape:
    return buffer
  (device,) = buffer.devices()
  # The result of padding an empty buffer would otherwise land on the default device.
  return jax.device_put(_resize(jax.device_put(buffer, device), shape), device)


def _boxes(indices: dict[Any, geometry.Index], shape: geometry.Shape) -> dict[Any, geometry.Box]:
  return {device: geometry.box_of(index, shape) for device, index in indices.items()}


def _addressable_indices(shape: geometry.Shape, sharding: Sharding) -> dict[Any, geometry.Index]:
  mine = sharding.addressable_devices
  return {d: index for d, index in geometry.indices(shape, sharding).items() if d in mine}


def _as_shape(shape: Sequence[int]) -> geometry.Shape:
  sizes = tuple(map(operator.index, shape))
  if any(size < 0 for size in sizes):
    raise ValueError(f"the shape {sizes} has a negative size")
  return sizes


def _as_array(part: Any) -> Any:
  return np.asarray(part) if isinstance(part, list | tuple) else part


def _same_bits(a: jax.Array, b: jax.Array) -> bool:
  if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
    a, b = jax.random.key_data(a), jax.random.key_data(b)
  return np.asarray(a).tobytes() == np.asarray(b).tobytes()
