"""Which primitives JAX's own backends lower. Each imports its whole backend."""

from smalti.pallas.compat import jaxprs, probe
from smalti.pallas.compat.backends import Backend


def primitives_of(backend: Backend) -> set[str]:
  """On a TPU, those of a TensorCore. Empty if this release of JAX lacks the backend."""
  public = "tpu" if backend is Backend.MOSAIC_TPU else backend.value
  if probe.find(f"jax.experimental.pallas.{public}") is None:  # It adds rules as it loads.
    return set()
  lowering = probe.require(f"jax._src.pallas.{backend.value}.lowering")
  match backend:
    case Backend.MOSAIC_TPU:
      tables = [lowering.lowering_rules[probe.require("jax._src.pallas.mosaic.core:CoreType.TC")]]
    case Backend.MOSAIC_GPU:
      tables = list(lowering.mosaic_lowering_rules.values())
    case Backend.TRITON:
      tables = [lowering.triton_lowering_rules]
  return {jaxprs.name_of(primitive) for table in tables for primitive in table}


def primitives_of_sparse_core() -> set[str]:
  """Those of its scalar subcore, and those of its vector subcores."""
  probe.require("jax.experimental.pallas.tpu_sc")
  probe.require("jax._src.pallas.mosaic.sc_lowering")
  tables = probe.require("jax._src.pallas.mosaic.lowering:lowering_rules")
  own = (table for kind, table in tables.items() if kind.name.startswith("SC_"))
  return {jaxprs.name_of(primitive) for table in own for primitive in table}
