"""The one module of this component that imports JAX's private modules."""

import importlib
import types
from collections.abc import Iterable
from typing import Any

from jax._src import core as jax_core
from jax._src import custom_derivatives, linear_util, source_info_util, tpu_info, xla_bridge
from jax._src import debugging as jax_debugging
from jax._src import dtypes as jax_dtypes
from jax._src import lib as jax_lib
from jax._src.callback import _OrderedIOEffect as ordered_io_effect
from jax._src.interpreters import mlir
from jax._src.lax import lax as lax_primitives
from jax._src.lax import special as lax_special
from jax._src.pallas import core as pallas_core
from jax._src.pallas import mpmd, pallas_call
from jax._src.pallas import primitives as pallas_primitives
from jax._src.pallas.mosaic import core as tpu_core
from jax._src.random import core as random_core
from jax._src.random import prng
from jax._src.state import discharge, indexing
from jax._src.state import primitives as state_primitives
from jax._src.state import types as state_types


def tpu_pipeline() -> types.ModuleType:
  """Imported on demand, since it brings in the whole of JAX's TPU lowering."""
  from jax._src.pallas.mosaic import pipeline

  return pipeline


def einshape() -> types.ModuleType:
  """Imported on demand, since it brings in the whole of JAX's TPU lowering."""
  from jax._src.pallas import einshape

  return einshape


# Imported when first named, so that only the users of GPU kernels wait for them.
_GPU_MODULES = {
  "gpu_core": "jax._src.pallas.mosaic_gpu.core",
  "gpu_lowering": "jax._src.pallas.mosaic_gpu.lowering",
  "fragmented_array": "jax.experimental.mosaic.gpu.fragmented_array",
  "mgpu_layouts": "jax.experimental.mosaic.gpu.layouts",
  "mgpu_utils": "jax.experimental.mosaic.gpu.utils",
  "tcgen05": "jax.experimental.mosaic.gpu.tcgen05",
}


def __getattr__(name: str) -> Any:
  if name not in _GPU_MODULES:
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
  return importlib.import_module(_GPU_MODULES[name])


def tpu_interpret_params() -> object:
  """The defaults of JAX's TPU interpreter, which is imported on demand."""
  from jax.experimental.pallas import tpu

  return tpu.InterpretParams()


def show_race_state(state: object, *, on_tpu: bool) -> None:
  """Puts `state` where the users of JAX's TPU or GPU interpreter look for `races_found`."""
  if on_tpu:
    module, name = "jax._src.pallas.mosaic.interpret.interpret_pallas_call", "races"
  else:
    module, name = "jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks", "_races"
  setattr(importlib.import_module(module), name, state)


def backend_rules() -> dict[str, Iterable[Any]]:
  """The primitives that JAX itself lowers for a TensorCore and for Triton."""
  from jax._src.pallas.mosaic import lowering as tpu_lowering
  from jax._src.pallas.triton import lowering as triton_lowering
  from jax.experimental.pallas import tpu, triton  # noqa: F401  They add rules as they load.

  return {
    "tpu": tpu_lowering.lowering_rules[tpu_core.CoreType.TC],
    "triton": triton_lowering.triton_lowering_rules,
  }
