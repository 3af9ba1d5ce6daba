"""Checks of the arguments that JAX lets through as it traces, and leaves to each backend."""

from typing import Any

import jax

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder


def require_scalars(b: Builder, **arguments: Any) -> None:
  """Each argument is a pytree, whose lowered values are checked."""
  for name, tree in arguments.items():
    for value in jax.tree.leaves(tree):
      if isinstance(value, ir.Value) and value.rank:
        raise ValueError(f"`{name}` at {b.loc} must be a scalar, not {value.type}.")


def broadcast(b: Builder, name: str, value: ir.Value, shape: ir.Shape) -> ir.Value:
  trailing = zip(reversed(value.shape), reversed(shape))
  if value.rank > len(shape) or any(have not in (1, want) for have, want in trailing):
    raise ValueError(f"`{name}` at {b.loc} is {value.type}, which does not broadcast to {shape}.")
  return b.broadcast(value, shape)


def mask(b: Builder, value: ir.Value | None, shape: ir.Shape) -> ir.Value | None:
  """The optional mask of an access to `shape` elements."""
  if value is not None and value.dtype is not dtypes.BOOL:
    raise ValueError(f"`mask` at {b.loc} must be boolean, not {value.type}.")
  return value and broadcast(b, "mask", value, shape)
