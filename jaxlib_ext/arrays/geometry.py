"""Which elements each device holds when a sharding need not divide a shape.

A dimension of n over k shards is stored as k shards of ceil(n / k), padded at the end.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, NamedSharding, Sharding

Shape = tuple[int, ...]
Index = tuple[slice, ...]
Box = tuple[range, ...]  # The same as a key: before Python 3.12, a slice cannot be one.
AnyMesh = jax.sharding.Mesh | jax.sharding.AbstractMesh
_M = TypeVar("_M", bound=AnyMesh)


def on_device(device: Any, memory_kind: str | None = None) -> Sharding:
  make = getattr(jax.sharding, "make_single_device_sharding", None)
  return (make or jax.sharding.SingleDeviceSharding)(device, memory_kind=memory_kind)


def axis_names(entry: Any) -> tuple[Any, ...]:
  """The mesh axes in one entry of a PartitionSpec."""
  if entry is None or entry is jax.P.UNCONSTRAINED:
    return ()
  return entry if isinstance(entry, tuple) else (entry,)


def entries(spec: jax.P, rank: int) -> tuple[Any, ...]:
  """One entry for each dimension. A spec may leave out the last, or have Nones to spare."""
  return (*spec, *[None] * rank)[:rank]


def with_auto_axes(mesh: _M) -> _M:
  """The same devices, without shardings in the types of arrays, which must divide evenly."""
  return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))  # type: ignore[return-value]


def padded_shape(shape: Sequence[int], sharding: Sharding) -> Shape:
  """The least shape at least as large that `sharding` divides."""
  if not isinstance(sharding, Sharding):
    raise TypeError(f"expected a jax.sharding.Sharding, found {sharding!r}")
  if not isinstance(sharding, NamedSharding):
    return tuple(shape)
  spec, rank = sharding.spec, len(shape)
  if any(map(axis_names, tuple(spec)[rank:])):
    raise ValueError(
      f"{spec} has {len(spec)} entries, but the shape {tuple(shape)} has rank {rank}"
    )
  counts = [math.prod(sharding.mesh.shape[a] for a in axis_names(e)) for e in entries(spec, rank)]
  return tuple(-(-size // count) * count for size, count in zip(shape, counts))


def indices(shape: Shape, sharding: Sharding) -> dict[Any, Index]:
  """The elements of every device, in the sharding's order. Padding is left out."""

  def clip(part: slice, size: int) -> slice:
    return part if part.stop is None else slice(min(part.start, size), min(part.stop, size))

  padded = sharding.devices_indices_map(padded_shape(shape, sharding))
  return {device: tuple(map(clip, index, shape)) for device, index in padded.items()}


def shape_of(index: Index, shape: Shape) -> Shape:
  return tuple(map(len, box_of(index, shape)))


def box_of(index: Index, shape: Shape) -> Box:
  return tuple(range(size)[part] for part, size in zip(index, shape))
