"""Calls an executable on arrays: moves those that lie elsewhere, and wraps its uneven results."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from smalti.jaxlib_ext.arrays import creation, geometry, uneven
from smalti.xla_spmd.executable import Executable


class Dispatch:
  """Serves the calls whose arguments have the types and shardings of `arrays`.

  What each needs is found once, so that a call spends next to nothing on most of its leaves.
  """

  def __init__(self, run: Executable, arrays: Sequence[Any]):
    operands = [*arrays, *run.closed_over]
    self.run = run
    self._refs = [n for n, array in enumerate(run.in_types) if array.ref is not None]
    self._to_unwrap = [n for n, x in enumerate(operands) if isinstance(x, uneven.UnevenArray)]
    self._to_move = [n for n, x in enumerate(operands) if _must_move(x, run.in_shardings[n])]
    self._to_wrap = [
      n
      for n, (shape, sharding) in enumerate(zip(run.out_shapes, run.out_shardings))
      if sharding and geometry.padded_shape(shape, sharding) != shape
    ]

  def __call__(self, arrays: Sequence[Any]) -> Any:
    """Returns the tree of `run.trace.out_tree`."""
    run = self.run
    given = [*arrays, *run.closed_over]
    operands = list(given)
    if len({id(given[n]) for n in self._refs}) < len(self._refs):
      raise ValueError("the function gets one ref more than once, as an argument or by closure")
    for n in self._to_unwrap:
      operands[n] = uneven.storage(given[n])
    for n in self._to_move:
      operands[n] = moved(given[n], run.in_shardings[n])
    results = run.jitted(*operands)
    for n in self._to_move:
      x, array = given[n], run.in_types[n]
      if array.ref is not None:
        value = uneven.wrap(array.shape, run.in_shardings[n], jax.freeze(operands[n]))
        x[...] = creation.device_put(value, x.sharding)
      elif array.donated and isinstance(x, jax.Array | uneven.UnevenArray) and not x.is_deleted():
        x.delete()  # What was donated is its copy.
    for n in self._to_wrap:
      results[n] = uneven.wrap(run.out_shapes[n], run.out_shardings[n], results[n])
    return run.trace.out_tree.unflatten(results)


def _must_move(x: Any, sharding: NamedSharding | None) -> bool:
  """Whether `x` is other than `jax.jit` needs it. That can replicate a host's array itself."""
  if sharding is None:
    return False
  held, shape = getattr(x, "sharding", None), getattr(x, "shape", ())
  if held is None:
    return any(sharding.spec) or not sharding.is_fully_addressable
  if not isinstance(held, NamedSharding) or held.mesh != sharding.mesh:
    return True
  return held.memory_kind != sharding.memory_kind or _axes(held, shape) != _axes(sharding, shape)


def _axes(sharding: NamedSharding, shape: geometry.Shape) -> list[tuple[Any, ...]]:
  return [geometry.axis_names(entry) for entry in geometry.entries(sharding.spec, len(shape))]


def moved(x: Any, sharding: NamedSharding | None) -> Any:
  """The padded form of `x` under `sharding`. For a ref, a ref to that."""
  if sharding is None:
    return x
  if isinstance(x, jax.Ref):
    return jax.new_ref(moved(x[...], sharding)) if _must_move(x, sharding) else x
  return uneven.storage(creation.device_put(x, sharding))
