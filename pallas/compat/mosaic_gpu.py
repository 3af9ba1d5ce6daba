"""The records of Mosaic GPU. Importing this brings in that whole backend, which takes a while."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src.pallas import core as pallas_core
from jax._src.pallas.mosaic_gpu import core
from jax._src.pallas.mosaic_gpu.core import AbstractTMEMRef as AbstractTMEMRef
from jax._src.pallas.mosaic_gpu.core import ClusterRefTransform as ClusterRefTransform
from jax._src.pallas.mosaic_gpu.core import CompilerParams as CompilerParams
from jax._src.pallas.mosaic_gpu.core import Mesh as Mesh
from jax._src.pallas.mosaic_gpu.core import MulticastRef as MulticastRef
from jax._src.pallas.mosaic_gpu.core import PeerMemRef as PeerMemRef
from jax._src.pallas.mosaic_gpu.core import SwizzleTransform as SwizzleTransform
from jax._src.pallas.mosaic_gpu.core import TilingTransform as TilingTransform
from jax._src.pallas.mosaic_gpu.core import WarpMesh as WarpMesh
from jax._src.pallas.primitives import DeviceIdType as DeviceIdType
from jax._src.state import types as state_types
from jax.experimental.mosaic.gpu import fragmented_array, tcgen05, utils
from jax.experimental.mosaic.gpu.fragmented_array import TCGEN05_LAYOUT as TCGEN05_LAYOUT
from jax.experimental.mosaic.gpu.fragmented_array import TMEM_NATIVE_LAYOUT as TMEM_NATIVE_LAYOUT
from jax.experimental.mosaic.gpu.fragmented_array import WGMMA_LAYOUT as WGMMA_LAYOUT
from jax.experimental.mosaic.gpu.fragmented_array import WGMMA_LAYOUT_8BIT as WGMMA_LAYOUT_8BIT
from jax.experimental.mosaic.gpu.fragmented_array import FragmentedArray as FragmentedArray
from jax.experimental.mosaic.gpu.fragmented_array import TiledLayout as TiledLayout
from jax.experimental.mosaic.gpu.fragmented_array import WGSplatFragLayout as WGSplatFragLayout
from jax.experimental.mosaic.gpu.fragmented_array import WGStridedFragLayout as WGStridedFragLayout

from smalti.pallas.compat import probe

_CORE, _PALLAS = "jax._src.pallas.mosaic_gpu.core", "jax._src.pallas.core"
_LOWERING = "jax._src.pallas.mosaic_gpu.lowering"

WGMMAAbstractAccumulatorRef = core.WGMMAAbstractAccumulatorRef
Im2ColTransform = probe.class_(f"{_CORE}:Im2ColTransform")
ExtractAliasedRef = probe.class_(f"{_PALLAS}:ExtractAliasedRef", f"{_CORE}:ExtractAliasedRef")
_AbstractRefUnion = probe.class_(f"{_PALLAS}:AbstractRefUnion", f"{_CORE}:AbstractRefUnion")
_flatten_union = probe.function(f"{_PALLAS}:flatten_ref_union", f"{_CORE}:flatten_ref_union")

WGMMA_TRANSPOSED_LAYOUT = fragmented_array.WGMMA_TRANSPOSED_LAYOUT
TCGEN05_TRANSPOSED_LAYOUT = fragmented_array.TCGEN05_TRANSPOSED_LAYOUT

tmem_default_layout = tcgen05.tmem_default_layout
dtype_to_ir_type = utils.dtype_to_ir_type
is_signed = utils.is_signed

_TMEM_LANES = 128


def layout_name(layout: Any) -> str:
  """As `plgpu.print_layout` gives it."""
  if name := probe.find("jax.experimental.mosaic.gpu.layouts:pprint_layout"):
    return name(layout)
  # Before 0.12 only an array's layout has a name, and nothing else of the array is read.
  array = object.__new__(FragmentedArray)
  object.__setattr__(array, "layout", layout)
  return probe.require("jax.experimental.mosaic.gpu.dialect_lowering:pprint_layout")(array)


# Until 0.12.0, a ref that is allocated with transforms has the type of its tiles. What is recorded
# of it, and what each access to it starts with, is the inverse of those transforms.
_INVERSES = tuple(
  probe.class_(f"{_CORE}:{name}")
  for name in ("UnswizzleRef", "UntilingTransform", "ExpandLeadingBatchDimensionsTransform")
)


def as_declared(aval: Any, recorded: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
  """The type and transforms that a kernel's author gave an allocation, from those in the jaxpr."""
  if not recorded or not all(isinstance(transform, _INVERSES) for transform in recorded):
    return aval, recorded
  declared = pallas_core.undo_transforms(aval, recorded)
  return state_types.transform_type(recorded, aval), tuple(declared)


def undoes_allocation(transform: Any, declared: Sequence[Any]) -> bool:
  """Whether `transform`, in an access, only takes back one that its ref was `declared` with."""
  return isinstance(transform, _INVERSES) and bool(declared)


def is_union(aval: Any) -> bool:
  return isinstance(aval, _AbstractRefUnion)


@dataclasses.dataclass(frozen=True, eq=False)
class UnionMember:
  shape: tuple[int, ...]
  dtype: Any
  offset: int  # In bytes of SMEM, or in columns of TMEM.
  layout: Any  # None in SMEM.
  transforms: Sequence[Any]  # Its tiling and swizzle.


def union_members(aval: Any, transforms: Sequence[Sequence[Any]]) -> dict[Any, UnionMember]:
  """By the `ExtractAliasedRef` with which a kernel picks each. `transforms` has those of each."""
  views = jax.tree.leaves(_flatten_union(aval), lambda x: isinstance(x, state_types.TransformedRef))
  selectors = [view.transforms[0] for view in views]
  if hasattr(selectors[0], "offset"):  # Until 0.12.1 a selector describes its member.
    described, offsets = selectors, [selector.offset for selector in selectors]
  else:
    described, offsets = jax.tree.leaves(aval.refs), _place(aval)[-1]
  members = {}
  for i, (selector, ref, offset) in enumerate(zip(selectors, described, offsets)):
    recorded = transforms[i] if transforms else views[i].transforms[1:]
    array, declared = as_declared(jax.core.ShapedArray(ref.shape, ref.dtype), recorded)
    layout = getattr(ref, "layout", None)
    members[selector] = UnionMember(array.shape, array.dtype, offset, layout, declared)
  return members


def storage_of(aval: Any) -> Any:
  """The type of the memory behind a ref: for a union, bytes of SMEM or the cells of TMEM."""
  if not is_union(aval) or hasattr(aval.inner_aval, "shape"):  # As a union has until 0.12.1.
    return aval
  size = _place(aval)[0]
  shape, dtype = (
    ((size,), np.int8) if aval.memory_space == core.SMEM else ((_TMEM_LANES, size), np.int32)
  )
  return state_types.AbstractRef(jax.core.ShapedArray(shape, np.dtype(dtype)), aval.memory_space)


def _place(union: Any) -> Sequence[Any]:
  """Its size first, and the offsets of its members last."""
  space = "smem" if union.memory_space == core.SMEM else "tmem"
  return probe.require(f"{_LOWERING}:_{space}_ref_union_layout")(union)
