"""What a benchmark runs: a kernel, and the same job done in other ways."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
  kernel: Callable[..., Any]  # Passes no `interpret` argument.
  plain: Callable[..., Any]  # In jax.numpy. It is both the right answer and XLA's entry.
  args: Sequence[Any]
  tolerance: float
  flops: float = 0
  # By library, "torch" or "numpy": a function of its module and of the arguments as its arrays.
  libraries: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)


def gaussian(*shapes: Sequence[int], dtype: Any = jnp.float32) -> list[jax.Array]:
  rng = np.random.default_rng(2026)
  return [jnp.asarray(rng.standard_normal(s, np.float32).astype(dtype)) for s in shapes]


def error(got: Any, want: Any) -> float:
  """The largest difference in any result, as a fraction of that result's largest magnitude."""

  def one(x: Any, y: Any) -> float:
    x, y = np.asarray(x), np.asarray(y)
    if x.shape != y.shape:
      return np.inf
    exact = np.float64 if np.issubdtype(y.dtype, np.integer) else np.float32
    x, y = x.astype(exact, copy=False), y.astype(exact, copy=False)
    return float(np.nan_to_num(np.abs(x - y).max() / (np.abs(y).max() or 1), nan=np.inf))

  return max(one(*pair) for pair in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True))
