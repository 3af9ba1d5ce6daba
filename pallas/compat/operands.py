"""The operands of primitives that take them as the leaves of a tree, by name.

A leaf may be anything that stands for an operand: a variable, a lowered value, a fact about it.
A ref is then a leaf, or a `TransformedRef` of one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax._src import debugging


@dataclasses.dataclass(frozen=True)
class DmaStart:
  source: Any
  destination: Any
  destination_semaphore: Any
  source_semaphore: Any  # None, unless the source is released apart from the arrival.
  device_id: Any  # None for a local copy.

  @staticmethod
  def of(tree: Any, leaves: Sequence[Any]) -> DmaStart:
    return DmaStart(*tree.unflatten(leaves))


@dataclasses.dataclass(frozen=True)
class DmaWait:
  """Waits until `semaphore` has counted the bytes of `ref`, at whichever end of a copy."""

  ref: Any
  semaphore: Any

  @staticmethod
  def of(tree: Any, leaves: Sequence[Any]) -> DmaWait:
    copy = DmaStart.of(tree, leaves)  # For the sending side, JAX has swapped the two ends.
    return DmaWait(copy.destination, copy.destination_semaphore)


@dataclasses.dataclass(frozen=True)
class SemaphoreSignal:
  semaphore: Any
  transforms: Sequence[Any]
  amount: Any
  device_id: Any
  core_index: Any

  @staticmethod
  def of(tree: Any, leaves: Sequence[Any]) -> SemaphoreSignal:
    return SemaphoreSignal(*tree.unflatten(leaves))


@dataclasses.dataclass(frozen=True)
class SemaphoreWait:
  semaphore: Any
  transforms: Sequence[Any]
  amount: Any
  decrement: Any  # A leaf until 0.12.1, and then the bool that is the parameter of this name.

  @staticmethod
  def of(tree: Any, leaves: Sequence[Any], decrement: bool | None) -> SemaphoreWait:
    return SemaphoreWait(*tree.unflatten(leaves), *([] if decrement is None else [decrement]))


def of_debug_print(tree: Any, leaves: Sequence[Any], static_args: Any) -> tuple[Any, Any]:
  """The positional and the keyword arguments that follow its format."""
  return debugging.merge_callback_args(tree, leaves, static_args)
