"""The one module of this component that imports JAX's private modules."""

import types

from jax._src import core as jax_core
from jax._src import dtypes as jax_dtypes
from jax._src import lib as jax_lib
from jax._src import tpu_info, xla_bridge
from jax._src.interpreters import mlir
from jax._src.lax import special as lax_special
from jax._src.pallas import core as pallas_core
from jax._src.pallas import mpmd, pallas_call
from jax._src.pallas.mosaic import core as tpu_core
from jax._src.state import indexing
from jax._src.state import types as state_types


def tpu_pipeline() -> types.ModuleType:
  """Imported on demand, since it brings in the whole of JAX's TPU lowering."""
  from jax._src.pallas.mosaic import pipeline

  return pipeline
