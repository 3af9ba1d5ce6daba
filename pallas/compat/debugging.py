"""JAX's callbacks and debugger."""

import types
from collections.abc import Callable, Sequence
from typing import Any

from jax._src import debugging
from jax._src.pallas import mpmd, pallas_call


def call_as_callback(function: Callable[..., None], arrays: Sequence[Any]) -> None:
  """Calls `function` with `arrays` on the CPU, outside any mesh that the thread has entered."""
  debugging.debug_callback_p.impl(*arrays, callback=function, effect=None, partitioned=False)


def key_implementation(dtype: Any) -> Any:
  return dtype._impl


def traces_a_kernel(frame: types.FrameType) -> bool:
  return frame.f_code.co_filename in (pallas_call.__file__, mpmd.__file__)
