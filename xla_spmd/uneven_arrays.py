"""Connects `UnevenArray` to the partitioner, to JAX's tracing and to Orbax."""

from typing import Any

import jax

from smalti.jaxlib_ext.arrays import import_hook, operations, uneven
from smalti.xla_spmd import specs
from smalti.xla_spmd.jaxprs import jax_internals


def connect(partitioner: Any) -> None:
  operations.partitioner = partitioner
  jax_internals.register_abstract(uneven.UnevenArray, _typeof)
  import_hook.after_import("orbax.checkpoint", _register_with_orbax)


def _typeof(x: uneven.UnevenArray) -> Any:
  """For `jax.eval_shape`. A type shows only the explicit axes that divide its shape."""
  sharding = x.sharding.update(spec=specs.dividing(x.sharding.spec, x.shape, x.sharding.mesh))
  return jax.typeof(
    jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type)
  )


def _register_with_orbax() -> None:
  from smalti.jaxlib_ext.arrays import orbax_handler  # It imports Orbax.

  orbax_handler.register()
