"""Finds the functions that a `custom_partitioning` runs on each device.

Their shapes follow from the shardings that XLA infers, and XLA asks for them as it compiles. So the
CPU's compiler is given the program, and fails at the first placeholder, before it generates code.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from smalti.pallas.check import placeholders
from smalti.pallas.compat import modules


@dataclasses.dataclass(frozen=True)
class _Shard:
  mesh: Any
  function: Callable[..., Any]
  arguments: Any


class Finder:
  def __init__(self) -> None:
    self._shards: list[_Shard] = []
    self._errors: list[Exception] = []
    self._is_deferred = False

  def rule(self, ctx: Any, *operands: Any, partition: Any, **params: Any) -> Sequence[Any]:
    """Lowers as JAX does, which on one device or in a `shard_map` is to call the function."""

    def noting(*args: Any) -> tuple[Any, ...]:
      try:
        mesh, function, *shardings = partition(*args)
      except Exception as error:
        self._errors.append(error)
        raise

      def stand_in(*shards: Any) -> Any:
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shards)
        self._shards.append(_Shard(mesh, function, types))
        return jax.tree.map(placeholders.array, jax.eval_shape(function, *shards))

      return mesh, stand_in, *shardings

    kept = len(ctx.module_context.keepalives)  # JAX keeps the callbacks that XLA will call.
    results = modules.portable_rule(ctx.primitive)(ctx, *operands, partition=noting, **params)
    self._is_deferred |= len(ctx.module_context.keepalives) > kept
    return results

  def programs(self, lowered: Any) -> Iterator[Any]:
    """A `jax.stages.Traced` for each, given what was lowered with `rule`."""
    if not self._is_deferred:
      return
    failure = None
    try:
      lowered.compile()
    except Exception as error:
      failure = None if placeholders.TARGET in str(error) else error
    for shard in self._shards:
      function, types = shard.function, shard.arguments
      if not shard.mesh.empty:
        mesh = jax.sharding.Mesh(shard.mesh.devices, shard.mesh.axis_names)
        function = jax.shard_map(
          function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
        )
      with jax.set_mesh(None):
        traced = jax.jit(function).trace(*types)
      yield traced
    # Another failure may be the CPU's, at something that only the chip has, once all were found.
    if self._errors or (failure and (not self._shards or "custom_partitioner" in str(failure))):
      raise [*self._errors, failure][0]  # type: ignore[misc]
