"""What a plan depends on in a call's arguments: their structure, types, specs and static values."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from smalti.jaxlib_ext.arrays import geometry, uneven
from smalti.xla_spmd.jaxprs import jax_internals


class ArrayType(NamedTuple):
  """An array, or what a `jax.Ref` holds."""

  shape: geometry.Shape
  dtype: Any
  weak_type: bool
  ref: Any = None  # The type of the `jax.Ref`, if it is one.
  spec: jax.P | None = None
  donated: bool = False

  def abstract(self, sharding: jax.NamedSharding | None) -> jax.ShapeDtypeStruct:
    """The array as it is stored under `sharding`, padding included."""
    shape = geometry.padded_shape(self.shape, sharding) if sharding else self.shape
    return jax.ShapeDtypeStruct(shape, self.dtype, sharding=sharding, weak_type=self.weak_type)


@dataclasses.dataclass(frozen=True)
class Static:
  """An argument that is not traced. `kind` tells 1 from 1.0 and True."""

  value: Any
  kind: type


class Signature(NamedTuple):
  tree: PyTreeDef  # Of `(args, kwargs)`.
  leaves: tuple[ArrayType | Static, ...]
  mesh: geometry.AnyMesh | None

  @property
  def array_types(self) -> list[ArrayType]:
    return [leaf for leaf in self.leaves if isinstance(leaf, ArrayType)]

  def arguments(self, arrays: Iterable[Any], *, static: bool = True) -> Any:
    """`(args, kwargs)`. Without `static`, None stands for each static leaf."""
    given = iter(arrays)
    return self.tree.unflatten(
      next(given) if isinstance(leaf, ArrayType) else leaf.value if static else None
      for leaf in self.leaves
    )


def type_of(leaf: Any) -> ArrayType:
  """Raises TypeError if JAX would not take `leaf` for an array or a ref."""
  if isinstance(leaf, uneven.UnevenArray):
    return ArrayType(leaf.shape, leaf.dtype, getattr(uneven.storage(leaf), "weak_type", False))
  if isinstance(leaf, jax.ShapeDtypeStruct):
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return ArrayType(leaf.shape, dtype, leaf.weak_type)
  aval = jax.typeof(leaf)
  if isinstance(aval, jax_internals.AbstractRef):
    return ArrayType(aval.shape, aval.dtype, aval.weak_type, aval)
  return ArrayType(aval.shape, aval.dtype, aval.weak_type)
