"""`UnevenArray`: a sharded array whose sharding does not divide its shape."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from smalti.jaxlib_ext.arrays import geometry, operations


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


class _Explained(type):
  """JAX refuses an argument by printing its type, so the type says what to do."""

  def __repr__(cls) -> str:
    return "<class 'smalti.UnevenArray': use smalti.partition for jax.jit, or around this call>"


class UnevenArray(operations.Operations, metaclass=_Explained):
  """A sharded array whose last shards are short or empty.

  It has the operators, indexing, methods and attributes of a `jax.Array`, and their results stay
  sharded. JAX's functions take it inside `smalti.partition`. It is no pytree, and nothing can see
  its padding.
  """

  __module__ = "smalti"
  __slots__ = ("_padded", "_shape", "_sharding", "__weakref__")

  # JAX would give the sharding of a committed array to its own, as in `jnp.zeros_like`.
  _committed = False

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
  def size(self) -> int:
    return math.prod(self._shape)

  @property
  def dtype(self) -> np.dtype:
    return self._padded.dtype

  @property
  def weak_type(self) -> bool:
    return jax.typeof(self._padded).weak_type

  @property
  def itemsize(self) -> int:
    return self.dtype.itemsize

  @property
  def nbytes(self) -> int:
    return self.size * self.itemsize

  @property
  def sharding(self) -> jax.NamedSharding:
    return self._sharding

  device = sharding
  committed = True
  is_fully_replicated = False

  @property
  def is_fully_addressable(self) -> bool:
    return self._sharding.is_fully_addressable

  def devices(self) -> set[Any]:
    return self._sharding.device_set

  @property
  def addressable_shards(self) -> list[Shard]:
    self._check_not_deleted()
    indices = geometry.indices(self._shape, self._sharding)
    shards = []
    for shard in self._padded.addressable_shards:
      index = indices[shard.device]
      shape = geometry.shape_of(index, self._shape)
      shards.append(Shard(shard.device, index, shard.replica_id, shard.data, shape))
    return shards

  def addressable_data(self, index: int) -> jax.Array:
    return self.addressable_shards[index].data

  def to_device(self, device: Any) -> Any:
    from smalti.jaxlib_ext.arrays import creation  # It imports this module.

    return creation.device_put(self, device)

  def block_until_ready(self) -> "UnevenArray":
    self._check_not_deleted()
    self._padded.block_until_ready()
    return self

  def is_ready(self) -> bool:
    return self._padded.is_ready()  # type: ignore[attr-defined]

  def copy_to_host_async(self) -> None:
    self._padded.copy_to_host_async()

  def delete(self) -> None:
    self._padded.delete()

  def is_deleted(self) -> bool:
    return self._padded.is_deleted()

  def _check_not_deleted(self) -> None:
    if self.is_deleted():
      raise RuntimeError(f"this array has been deleted or donated: {self!r}")

  def _check_readable(self) -> None:
    self._check_not_deleted()
    held = self._sharding.devices_indices_map(self._padded.shape)
    if {repr(held[d]) for d in self._sharding.addressable_devices} != set(map(repr, held.values())):
      raise RuntimeError(
        f"other processes hold parts of {self!r}. Read its `addressable_shards`, or gather it in "
        "every process with `smalti.device_put(x, x.sharding.update(spec=jax.P()))`. Orbax saves "
        "it by shards with `PyTreeSave`, and optax updates it inside `smalti.partition`."
      )

  def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    self._check_readable()
    whole = np.asarray(self._padded)[tuple(map(slice, self._shape))]
    return np.asarray(whole, dtype, copy=copy)

  def tolist(self) -> Any:
    return np.asarray(self).tolist()

  def tobytes(self, order: Any = "C") -> bytes:
    return np.asarray(self).tobytes(order)

  def item(self, *index: int) -> Any:
    return np.asarray(self).item(*index)

  def __bool__(self) -> bool:
    if self.size != 1:
      raise ValueError(f"an array of {self.size} elements has no truth value; use any() or all()")
    return bool(self.any())

  def __len__(self) -> int:
    return self._shape[0]

  def __iter__(self) -> Iterator[Any]:
    return (self[n] for n in range(len(self)))

  def __reversed__(self) -> Iterator[Any]:
    return iter(self[::-1])

  def __copy__(self) -> "UnevenArray":
    return self.copy()

  def __deepcopy__(self, _: Any) -> "UnevenArray":
    return self.copy()

  def __reduce__(self) -> tuple[Any, ...]:
    """Devices cannot be pickled, so their numbers are."""
    from smalti.jaxlib_ext.arrays import transfer  # It imports this module.

    self._check_readable()
    mesh, device = self._sharding.mesh, self._padded.addressable_shards[0].device
    whole = transfer.to_other_devices(self, geometry.on_device(device))
    axes = mesh.axis_names, [kind.name for kind in mesh.axis_types]
    layout = tuple(self._sharding.spec), self._sharding.memory_kind
    return UnevenArray._unpickle, (whole, device.platform, mesh.device_ids, *axes, *layout)

  @classmethod
  def _unpickle(
    cls,
    whole: jax.Array,
    platform: str,
    ids: np.ndarray,
    names: Sequence[Any],
    kinds: Sequence[str],
    spec: Sequence[Any],
    memory_kind: str,
  ) -> Any:
    """Where the devices are not to be had, the array stays whole, as JAX unpickles any."""
    devices = {d.id: d for d in jax.devices() if d.platform == platform}
    if not devices.keys() >= set(ids.flat):
      return whole
    from smalti.jaxlib_ext.arrays import creation  # It imports this module.

    grid = np.array([devices[n] for n in ids.flat]).reshape(ids.shape)
    types = tuple(jax.sharding.AxisType[kind] for kind in kinds)
    mesh = jax.sharding.Mesh(grid, names, axis_types=types)
    return creation.device_put(
      whole, jax.NamedSharding(mesh, jax.P(*spec), memory_kind=memory_kind)
    )

  def __repr__(self) -> str:
    return f"UnevenArray(shape={self._shape}, dtype={self.dtype}, sharding={self._sharding})"


def wrap(shape: geometry.Shape, sharding: Any, padded: jax.Array) -> jax.Array | UnevenArray:
  """The array of `shape` that `padded` stores."""
  return padded if padded.shape == shape else UnevenArray(shape, sharding, padded)


def storage(x: Any) -> Any:
  """The inverse of `wrap`."""
  return x._padded if isinstance(x, UnevenArray) else x


def key_data(keys: UnevenArray) -> UnevenArray:
  """As `jax.random.key_data`."""
  with jax.set_mesh(None):
    data = jax.random.key_data(keys._padded)
  return UnevenArray(keys.shape + data.shape[keys.ndim :], keys.sharding, data)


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
