"""The C++ check of per-device buffers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

def check_and_arrange(
  arrays: list[Any],
  slots: Sequence[tuple[Any, Sequence[int], int]],
  dtype: str,
  same_bits: Callable[[jax.Array, jax.Array], bool] | None,
  /,
) -> list[jax.Array]:
  """Returns `arrays` in the order of `slots`, or raises a ValueError that lists every fault.

  Args:
    arrays: What the user gave.
    slots: For each device: it, the shape it must hold, and a number that its replicas share.
    dtype: The name of the dtype, or "" for the one that most arrays have.
    same_bits: Compares two replicas; None leaves them unchecked.
  """
