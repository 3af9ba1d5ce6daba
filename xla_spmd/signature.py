"""What a plan depends on in a call's arguments: their structure, types and static values."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from smalti.jaxlib_ext.arrays import geometry, uneven


class ArrayType(NamedTuple):
  shape: geometry.Shape
  dtype: Any
  weak_type: bool

  def abstract(self, sharding: jax.NamedSharding) -> jax.ShapeDtypeStruct:
    """The array as it is stored under `sharding`, padding included."""
    shape = geometry.padded_shape(self.shape, sharding)
    return jax.ShapeDtypeStruct(shape, self.dtype, sharding=sharding, weak_type=self.weak_type)


class Static(NamedTuple):
  """An argument that is not traced. `kind` tells 1 from 1.0 and True."""

  value: Any
  kind: type


class Signature(NamedTuple):
  tree: PyTreeDef
  leaves: tuple[ArrayType | Static, ...]

  @property
  def array_types(self) -> list[ArrayType]:
    return [leaf for leaf in self.leaves if isinstance(leaf, ArrayType)]

  def arguments(self, arrays: Iterable[Any]) -> tuple[Any, ...]:
    given = iter(arrays)
    return self.tree.unflatten(
      [leaf.value if isinstance(leaf, Static) else next(given) for leaf in self.leaves]
    )

  def traced_arguments(self, arrays: Iterable[Any]) -> tuple[Any, ...]:
    """The same, with None in place of the static ones."""
    given = iter(arrays)
    return self.tree.unflatten(
      [None if isinstance(leaf, Static) else next(given) for leaf in self.leaves]
    )


def type_of(leaf: Any) -> ArrayType:
  """Raises TypeError if JAX would not take `leaf` for an array."""
  if isinstance(leaf, jax.Array | uneven.UnevenArray):
    return ArrayType(leaf.shape, leaf.dtype, getattr(uneven.storage(leaf), "weak_type", False))
  if isinstance(leaf, jax.ShapeDtypeStruct):
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return ArrayType(leaf.shape, dtype, leaf.weak_type)
  aval = jax.typeof(leaf)
  return ArrayType(aval.shape, aval.dtype, aval.weak_type)
