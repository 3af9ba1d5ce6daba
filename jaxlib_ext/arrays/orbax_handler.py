"""Orbax's type handler for sharded arrays, extended to uneven shards.

What is stored is Orbax's ordinary array of the true shape, in chunks that are the shards. Orbax
writes into a temporary folder and renames it when every write has ended, so a save that is
interrupted leaves no trace in an earlier checkpoint.
"""

import asyncio
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import future, metadata, multihost, type_handlers

from smalti.jaxlib_ext.arrays import geometry, uneven


def register() -> None:
  """A checkpoint names one handler for all its arrays, so this wraps the one for `jax.Array`."""
  handler = Handler(type_handlers.get_type_handler(jax.Array))
  log, quiet = logging.getLogger("absl"), lambda record: "overriding" not in str(record.msg)
  log.addFilter(quiet)
  try:
    for kind in jax.Array, uneven.UnevenArray:
      type_handlers.register_type_handler(kind, handler, override=True)
  finally:
    log.removeFilter(quiet)


@dataclasses.dataclass(frozen=True)
class _Snapshot:
  """This process's part of an array, on the host, since the caller may donate it at once."""

  info: Any
  args: Any
  shape: geometry.Shape
  dtype: np.dtype
  sharding: jax.NamedSharding
  key_impl: str | None
  shards: Sequence[tuple[geometry.Index, np.ndarray]]


class Handler(type_handlers.TypeHandler):
  """Leaves whatever is even to `inner`, and shares its options."""

  def __init__(self, inner: Any):
    self._inner = inner

  def __getattr__(self, name: str) -> Any:
    return getattr(object.__getattribute__(self, "_inner"), name)

  def typestr(self) -> str:
    return self._inner.typestr()

  def finalize(self, directory: Any) -> None:
    self._inner.finalize(directory)

  async def metadata(self, infos: Sequence[Any]) -> Sequence[Any]:
    return await self._inner.metadata(infos)

  async def serialize(
    self, values: Sequence[Any], infos: Sequence[Any], args: Sequence[Any] | None = None
  ) -> Sequence[Any]:
    even, snapshots = [], []
    for item in zip(values, infos, args or [type_handlers.SaveArgs()] * len(values), strict=True):
      if isinstance(item[0], uneven.UnevenArray):
        snapshots.append(self._snapshot(*item))
      else:
        even.append(item)
    futures = list(await self._inner.serialize(*map(list, zip(*even)))) if even else []
    if snapshots:
      write = self._write_all(snapshots, after=tuple(futures))
      futures.append(future.CommitFutureAwaitingContractedSignals(write, name="uneven_arrays"))
    return futures

  def _snapshot(self, x: uneven.UnevenArray, info: Any, args: Any) -> _Snapshot:
    x._check_not_deleted()
    if not x.size:
      raise ValueError(f"Orbax cannot save {info.name}, which has no elements")
    if jax.process_count() > 1 and x.is_fully_addressable:
      raise ValueError(f"Orbax cannot save {info.name}, which only this process holds")
    impl = None
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
      x, impl = uneven.key_data(x), str(jax.random.key_impl(uneven.storage(x)))
    indices, shards = geometry.indices(x.shape, x.sharding), {}
    for shard in uneven.storage(x).addressable_shards:
      shape = geometry.shape_of(indices[shard.device], x.shape)
      if all(shape) and self._replica_id in (None, shard.replica_id):
        data = np.asarray(shard.data)[tuple(map(slice, shape))].copy()
        shards[repr(shard.index)] = indices[shard.device], data
    return _Snapshot(info, args, x.shape, x.dtype, x.sharding, impl, list(shards.values()))

  async def _write_all(self, snapshots: Sequence[_Snapshot], after: Sequence[Any]) -> None:
    written = await asyncio.gather(*map(self._write, snapshots))
    for other in after:  # It writes the same files of metadata.
      await asyncio.to_thread(other.result)
    if self._enable_write_sharding_file and multihost.is_primary_host(self._primary_host):
      await _write_shardings(snapshots)
    if (store := self._array_metadata_store) is not None:
      await store.write(snapshots[0].info.parent_dir, written, multihost.process_index())

  async def _write(self, array: _Snapshot) -> Any:
    """Writes this process's shards, and returns Orbax's record of the array."""
    # Private parts of Orbax are imported late, so that their moving cannot harm an even save.
    import tensorstore
    from orbax.checkpoint._src.metadata import array_metadata
    from orbax.checkpoint._src.serialization import tensorstore_utils

    info = array.info
    await info.await_path_creation()
    spec = tensorstore_utils.build_array_write_spec(
      info,
      array.args,
      global_shape=array.shape,
      local_shape=array.sharding.shard_shape(geometry.padded_shape(array.shape, array.sharding)),
      dtype=array.dtype,
      use_ocdbt=info.is_ocdbt_checkpoint,
      process_index=multihost.process_index() if info.is_ocdbt_checkpoint else None,
      metadata_key=self._metadata_key,
      ext_metadata={array_metadata.RANDOM_KEY_IMPL: array.key_impl} if array.key_impl else None,
    )
    creates = multihost.is_primary_host(self._primary_host)
    mode = {"create": True} if creates else {"assume_metadata": True}
    stored = await tensorstore.open(spec.json, open=True, context=info.ts_context, **mode)
    for write in [stored[index].write(data) for index, data in array.shards]:
      await write
    return spec.metadata

  async def deserialize(self, infos: Sequence[Any], args: Sequence[Any] | None = None) -> Any:
    """Orbax itself reads each shard of an uneven array, asked for the padded shape."""
    doubtful = [n for n, arg in enumerate(args or ()) if _may_be_uneven(arg)]
    if args is None or not doubtful:
      return await self._inner.deserialize(infos, args)
    args, shapes = list(args), {}
    reader = type_handlers.NumpyHandler(self._metadata_key)  # It needs no stored sharding.
    for n, stored in zip(doubtful, await reader.metadata([infos[n] for n in doubtful])):
      arg, shape = args[n], tuple(stored.shape)
      if arg.dtype is not None and jax.dtypes.issubdtype(arg.dtype, jax.dtypes.prng_key):
        bits = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), arg.dtype))
        shape = shape[: len(shape) - bits.ndim]
      if arg.global_shape is not None:
        if arg.strict and tuple(arg.global_shape) != shape:
          raise ValueError(
            f"{infos[n].name} is stored with the shape {shape}, not {arg.global_shape}; "
            "`strict=False` would pad or cut it"
          )
        shape = tuple(arg.global_shape)
      padded = geometry.padded_shape(shape, _sharding_of(arg))
      if padded != shape:
        shapes[n] = shape
        args[n] = dataclasses.replace(arg, global_shape=padded, shape=padded, strict=False)
    arrays = list(await self._inner.deserialize(infos, args))
    for n, shape in shapes.items():  # Keys have fewer dimensions than their data.
      arrays[n] = uneven.wrap(shape[: arrays[n].ndim], _sharding_of(args[n]), arrays[n])
    return arrays


def _sharding_of(arg: Any) -> Any:
  if getattr(arg, "mesh", None) is not None and arg.mesh_axes is not None:
    return jax.NamedSharding(arg.mesh, arg.mesh_axes)
  return getattr(arg, "sharding", None)


def _may_be_uneven(arg: Any) -> bool:
  sharding = _sharding_of(arg)
  if not isinstance(sharding, jax.NamedSharding) or sharding.is_fully_replicated:
    return False
  shape = arg.global_shape
  return shape is None or geometry.padded_shape(shape, sharding) != tuple(shape)


async def _write_shardings(arrays: Sequence[_Snapshot]) -> None:
  """Orbax restores with these when it is given none, so they leave out the uneven dimensions."""
  import tensorstore
  from orbax.checkpoint._src.serialization import tensorstore_utils

  async with tensorstore.Transaction() as transaction:
    for array in arrays:
      info, padded = array.info, geometry.padded_shape(array.shape, array.sharding)
      entries = zip(array.sharding.spec, array.shape, padded)
      even = array.sharding.update(spec=jax.P(*[e if a == b else None for e, a, b in entries]))
      spec = tensorstore_utils.get_sharding_tensorstore_spec(info.parent_dir.as_posix(), info.name)
      stored = await tensorstore.open(spec, open=True, context=info.ts_context)
      text = metadata.NamedShardingMetadata.from_jax_sharding(even).to_serialized_string()
      await stored.with_transaction(transaction).write(text)
