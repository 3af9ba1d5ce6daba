"""Binds a function to its arguments, of which only the arrays are traced."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from smalti.jaxlib_ext.arrays import uneven

_ARRAYS = jax.Array, np.ndarray, jax.ShapeDtypeStruct, jax.Ref, uneven.UnevenArray
_JITTED = type(jax.jit(len))


class Bound:
  """`function` takes the values of `arrays`, which are keyed by their paths in `(args, kwargs)`."""

  def __init__(
    self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
  ) -> None:
    if not callable(fn):
      raise TypeError(f"A function comes first, and then its arguments, but {fn!r} came first.")
    with contextlib.suppress(ValueError):  # Some callables have no signature.
      inspect.signature(fn, follow_wrapped=False).bind(*args, **kwargs)
    self._call = functools.partial(fn, *args, **kwargs)  # This unwraps a `fn` that is a partial.
    leaves, tree = jax.tree.flatten_with_path(
      (tuple(args), dict(kwargs)), is_leaf=lambda x: not _arrays(x)
    )
    self.arrays = {path: uneven.storage(x) for path, x in leaves if isinstance(x, _ARRAYS)}

    def call(*traced: Any) -> Any:
      given = dict(zip(self.arrays, traced))
      args, kwargs = jax.tree.unflatten(tree, [_like(x, given.get(at, x)) for at, x in leaves])
      return [uneven.storage(x) for x in _arrays(fn(*args, **kwargs))]

    self.function = jax.jit(call)

  def trace(self) -> Any:
    """A `jax.stages.Traced`. A jitted or partitioned function keeps its own options in it."""
    fn: Any = self._call.func
    args, kwargs = self._call.args, self._call.keywords
    if hasattr(fn, "plan") and isinstance(fn, jax.stages.Wrapped):
      return fn.trace(*args, **kwargs)
    try:
      if isinstance(fn, _JITTED):
        return fn.trace(*args, **kwargs)
      return self.function.trace(*self.arrays.values())
    except Exception:
      if not any(isinstance(x, uneven.UnevenArray) for x in _arrays((args, kwargs))):
        raise
    # Only a partitioned function takes an uneven array. Any other is asked about the whole of it.
    return Bound(fn, *jax.tree.map(_whole, (args, kwargs))).trace()


def _arrays(tree: Any) -> list[Any]:
  return [x for x in jax.tree.leaves(tree) if isinstance(x, _ARRAYS)]


def _like(x: Any, stored: Any) -> Any:
  return uneven.wrap(x.shape, x.sharding, stored) if isinstance(x, uneven.UnevenArray) else stored


def _whole(x: Any) -> Any:
  if not isinstance(x, uneven.UnevenArray):
    return x
  return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding.update(spec=jax.P()))
