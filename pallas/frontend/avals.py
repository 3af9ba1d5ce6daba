"""JAX's types as the tile IR sees them."""

from typing import Any

import jax

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.pallas.compat import abstract_values
from smalti.pallas.compat.abstract_values import Aval as Aval
from smalti.pallas.compat.abstract_values import contents as contents
from smalti.pallas.compat.abstract_values import is_ref as is_ref
from smalti.pallas.compat.abstract_values import is_semaphore as is_semaphore


class Unsupported(Exception):
  """Says what cannot be compiled. The driver adds the primitive and the user's line."""


def is_barrier(dtype: Any) -> bool:
  return getattr(dtype, "name", None) in ("barrier", "cluster_barrier")


def is_complex(aval: Aval) -> bool:
  return getattr(getattr(aval, "dtype", None), "kind", None) == "c"


def element_type(dtype: Any) -> dtypes.DType:
  try:
    return dtypes.from_numpy(dtype)
  except (KeyError, TypeError):
    raise Unsupported(f"values of type {dtype} are not supported") from None


def tile_type(aval: Aval) -> ir.Tile:
  """The type of an array, or of a ref's contents. A key's words make trailing dimensions."""
  aval = contents(aval)
  if not isinstance(aval, jax.core.ShapedArray):
    raise Unsupported(f"values of type {aval} are not supported")
  if not all(isinstance(n, int) for n in aval.shape):
    raise Unsupported(f"the shape {aval.shape} is not static")
  if min(aval.shape, default=0) < 0:
    raise Unsupported(f"the shape {aval.shape} has a negative size")
  if is_complex(aval):
    return ir.Tile((*aval.shape, 2), element_type(f"float{aval.dtype.itemsize * 4}"))
  if not abstract_values.is_extended(aval.dtype):
    return ir.Tile(aval.shape, element_type(aval.dtype))
  if is_semaphore(aval.dtype) or is_barrier(aval.dtype):
    return ir.Tile(aval.shape, dtypes.I64)
  return tile_type(abstract_values.physical(aval))


def memory_space(aval: Aval) -> ir.Space:
  if hasattr(aval, "dtype") and is_semaphore(aval.dtype):  # A union of refs may have no dtype.
    return ir.Space.SEMAPHORE
  space = aval.memory_space
  space = getattr(space, "memory_space", space)  # Some spaces also name a kind of core.
  if hasattr(space, "mxu_id"):
    return ir.Space.MXU
  name = "DEFAULT" if space is None else str(getattr(space, "name", space)).upper()
  if name not in ir.Space.__members__:
    raise Unsupported(f"the memory space {space} is not supported")
  return ir.Space[name]
