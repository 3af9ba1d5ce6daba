"""The records of Mosaic GPU. Importing this brings in that whole backend, which takes a while."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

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

from smalti.pallas.compat import probe, unions

_CORE = "jax._src.pallas.mosaic_gpu.core"

WGMMAAbstractAccumulatorRef = core.WGMMAAbstractAccumulatorRef
Im2ColTransform = probe.class_(f"{_CORE}:Im2ColTransform")

WGMMA_TRANSPOSED_LAYOUT = fragmented_array.WGMMA_TRANSPOSED_LAYOUT
TCGEN05_TRANSPOSED_LAYOUT = fragmented_array.TCGEN05_TRANSPOSED_LAYOUT

tmem_default_layout = tcgen05.tmem_default_layout
dtype_to_ir_type = utils.dtype_to_ir_type
is_signed = utils.is_signed


def layout_name(layout: Any) -> str:
  """As `plgpu.print_layout` gives it."""
  if name := probe.find("jax.experimental.mosaic.gpu.layouts:pprint_layout"):
    return name(layout)
  # Before 0.12 only an array's layout has a name, and nothing else of the array is read.
  array = object.__new__(FragmentedArray)
  object.__setattr__(array, "layout", layout)
  return probe.require("jax.experimental.mosaic.gpu.dialect_lowering:pprint_layout")(array)


# Before 0.12.1, a ref that is allocated with transforms has the type of its tiles. What is recorded
# of it, and what each access to it starts with, is the inverse of those transforms.
_EXPAND = probe.class_(f"{_CORE}:ExpandLeadingBatchDimensionsTransform")  # Of TMEM with a batch.
_INVERSES = (
  _EXPAND,
  probe.class_(f"{_CORE}:UnswizzleRef"),
  probe.class_(f"{_CORE}:UntilingTransform"),
)


def as_declared(aval: Any, recorded: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
  """The type and transforms that a kernel's author gave an allocation, from those in the jaxpr."""
  if not recorded or not all(isinstance(transform, _INVERSES) for transform in recorded):
    return aval, recorded
  if isinstance(recorded[0], _EXPAND):  # JAX cannot undo this one.
    declared: Sequence[Any] = [probe.require(f"{_CORE}:CollapseLeadingBatchDimensionsTransform")()]
  else:
    declared = pallas_core.undo_transforms(aval, recorded)
  return state_types.transform_type(recorded, aval), tuple(declared)


def undoes_allocation(transform: Any, declared: Sequence[Any]) -> bool:
  """Whether `transform`, in an access, only takes back one that its ref was `declared` with."""
  return isinstance(transform, _INVERSES) and bool(declared)


@dataclasses.dataclass(frozen=True, eq=False)
class UnionMember:
  shape: tuple[int, ...]
  dtype: Any
  offset: int  # In bytes of SMEM, or in columns of TMEM.
  layout: Any  # None in SMEM.
  transforms: Sequence[Any]  # Its tiling and swizzle.


def union_members(aval: Any, transforms: Sequence[Sequence[Any]]) -> dict[Any, UnionMember]:
  """By the `ExtractAliasedRef` with which a kernel picks each. `transforms` has those of each."""
  members = {}
  for i, member in enumerate(unions.members(aval)):
    recorded = transforms[i] if transforms else member.inverse_transforms
    array, declared = as_declared(member.array, recorded)
    members[member.selector] = UnionMember(
      array.shape, array.dtype, member.offset, member.layout, declared
    )
  return members
