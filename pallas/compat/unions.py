"""`RefUnion`: groups of refs that share one memory.

Until 0.12.1 it is Mosaic GPU's, has the type of that memory, and is placed as it is traced. From
0.12.2 a TPU has it too, and it is no more than a tree of refs, which each backend places.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src.state import types as state_types

from smalti.pallas.compat import probe

_PALLAS, _GPU = "jax._src.pallas.core", "jax._src.pallas.mosaic_gpu"
_flatten = probe.function(f"{_PALLAS}:flatten_ref_union", f"{_GPU}.core:flatten_ref_union")

_TMEM_LANES = 128
_TPU_ALIGNMENT = 64  # A TPU's padding is unspecified. This much keeps any element aligned.


def is_union(aval: Any) -> bool:
  return type(aval).__name__ == "AbstractRefUnion"  # By name, which imports no backend.


def is_selector(transform: Any) -> bool:
  """Whether it is the transform with which a kernel picks a member."""
  return type(transform).__name__ == "ExtractAliasedRef"


@dataclasses.dataclass(frozen=True)
class Member:
  selector: Any
  array: Any  # The type of its contents.
  offset: int  # In bytes, or in columns of TMEM.
  layout: Any  # Only in TMEM.
  inverse_transforms: Sequence[Any]  # Before 0.12.1, those that follow the selector in an access.


def members(union: Any) -> list[Member]:
  views = jax.tree.leaves(_flatten(union), lambda x: isinstance(x, state_types.TransformedRef))
  if _is_placed(union):
    described = [view.transforms[0] for view in views]
    offsets: Sequence[int] = [selector.offset for selector in described]
  else:
    described, (_, offsets) = jax.tree.leaves(union.refs), _place(union)
  return [
    Member(
      view.transforms[0],
      jax.core.ShapedArray(ref.shape, ref.dtype),
      offset,
      getattr(ref, "layout", None),
      view.transforms[1:],
    )
    for view, ref, offset in zip(views, described, offsets, strict=True)
  ]


def storage_of(aval: Any) -> Any:
  """The type of a ref's memory: its own, or for a union bytes, or the cells of TMEM."""
  if not is_union(aval) or _is_placed(aval):
    return aval
  size, _ = _place(aval)
  shape, dtype = ((_TMEM_LANES, size), "int32") if _space(aval) == "tmem" else ((size,), "int8")
  return state_types.AbstractRef(jax.core.ShapedArray(shape, np.dtype(dtype)), aval.memory_space)


def _is_placed(union: Any) -> bool:
  return hasattr(union.inner_aval, "shape")


def _space(union: Any) -> str:
  return str(union.memory_space).lower()


def _place(union: Any) -> tuple[int, Sequence[int]]:
  """Its size, and the offset of each member."""
  if type(union.memory_space).__module__.startswith(_GPU):
    size, *_, offsets = probe.require(f"{_GPU}.lowering:_{_space(union)}_ref_union_layout")(union)
    return size, offsets
  size, offsets = 0, []
  for group in union.refs:
    end = 0
    for ref in jax.tree.leaves(group):
      offsets.append(math.ceil(end / _TPU_ALIGNMENT) * _TPU_ALIGNMENT)
      end = offsets[-1] + ref.size * ref.dtype.itemsize
    size = max(size, end)
  return size, offsets
