"""What JAX knows of SparseCore: its meshes, who owns a ref, and the operands of its primitives."""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from smalti.pallas.compat import probe

_CORE, _PRIMITIVES = "jax._src.pallas.mosaic.sc_core", "jax._src.pallas.mosaic.sc_primitives"

Indices = probe.class_(f"{_CORE}:Indices")
SharedMemRefSliceTransform = probe.class_(f"{_CORE}:SharedMemRefSliceTransform")


class CoreKind(enum.StrEnum):
  """Each value names it in messages."""

  TC = "TensorCore"
  SC_SCALAR_SUBCORE = "scalar subcore"
  SC_VECTOR_SUBCORE = "vector subcore"


def kind_of(mesh: Any) -> CoreKind | None:
  """None for a mesh that is no TPU's."""
  return CoreKind.__members__.get(getattr(getattr(mesh, "core_type", None), "name", ""))


def is_involved(params: Mapping[str, Any]) -> bool:
  """Whether a call runs on a SparseCore, or has a ref in the memory of one."""
  meshes = params.get("mesh"), *params.get("meshes", ()), *params.get("external_meshes", ())
  return any(kind_of(mesh) not in (None, CoreKind.TC) for mesh in meshes)


def owner_of(aval: Any) -> Any:
  """The mesh in whose memory a ref's type puts it, as `pltpu.VMEM @ mesh` does, or None."""
  return getattr(getattr(aval, "memory_space", None), "mesh", None)


# These share their names with other primitives, or have had several.
_NAMES = {
  "barrier": ("barrier_p", "sc_barrier"),
  "bitcast": ("bitcast_p", "sc_bitcast"),
  "gather": ("gather_p", "sc_gather"),
  "load": ("load_p", "sc_load"),
  "scatter": ("scatter_p", "sc_scatter"),
  "swap": ("swap_p", "sc_swap"),
  "unique": ("scan_count_p", "scan_count"),
}


def distinct_name(primitive: Any) -> str | None:
  """The name that Smalti knows a primitive of SparseCore's by, if it is not JAX's."""
  variable, name = _NAMES.get(primitive.name, ("", None))
  return name if getattr(sys.modules.get(_PRIMITIVES), variable, None) is primitive else None


@dataclasses.dataclass(frozen=True)
class IndexedAccess:
  """The operands of a `load_gather`, a `store_scatter` or an `addupdate_scatter`."""

  ref: Any
  transforms: Sequence[Any]
  indices: Sequence[Any]
  value: Any  # None for a load.
  mask: Any

  @staticmethod
  def of(tree: Any, leaves: Sequence[Any]) -> IndexedAccess:
    ref, transforms, indices, *value, mask = tree.unflatten(leaves)
    return IndexedAccess(ref, transforms, indices, value[0] if value else None, mask)


@dataclasses.dataclass(frozen=True)
class ParallelLoop:
  lower: Any
  upper: Any
  step: Any
  consts: Sequence[Any]
  carry: Sequence[Any]

  @staticmethod
  def of(tree: Any, leaves: Sequence[Any]) -> ParallelLoop:
    return ParallelLoop(*tree.unflatten(leaves))


# The SparseCores of the chip in force: `num_cores`, `num_subcores`, `num_lanes` and their memory.
info = probe.function(f"{_CORE}:get_sparse_core_info")
