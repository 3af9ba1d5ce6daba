"""Random operations of an array, for the partitioner's fuzzer to apply to `UnevenArray`s."""

import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def draw(rng: random.Random, shape: Sequence[int]) -> tuple[str, Callable[[Any], Any]]:
  """An operation with its name. It is exact on small whole numbers. No size in `shape` is zero."""
  axis, order = rng.randrange(len(shape)), rng.sample(range(len(shape)), len(shape))
  some_axis = rng.choice([None, axis])
  rows = np.array([rng.randrange(-shape[0], shape[0]) for _ in range(rng.randint(1, 4))])
  line = np.arange(shape[-1], dtype=np.int32) % 5 - 2

  def part(n: int) -> int | slice:
    ends = [rng.choice([None, rng.randint(-n - 1, n + 1)]) for _ in range(2)]
    return rng.choice([rng.randrange(-n, n), slice(*ends, rng.choice([1, 1, 2, -1, -3]))])

  index = tuple(map(part, shape))
  operations = {
    "arithmetic": lambda x: (3 - x * x) // 2 + line,
    "comparison": lambda x: ((x > -7).all(some_axis), (x != x).any()),
    "astype": lambda x: x.astype(np.int8).sum(some_axis),
    "extremes": lambda x: (x.max(some_axis), x.argmin(some_axis)),
    "mean": lambda x: (x.mean(some_axis) * (x.size if some_axis is None else shape[axis])).round(),
    "product": lambda x: x @ line,
    "reshape": lambda x: x.transpose(order).reshape(-1, shape[axis]),
    "cumsum": lambda x: x.cumsum(some_axis),
    "sort": lambda x: x.sort(axis),
    "index": lambda x: x[index],
    "take": lambda x: x[rows],
    "mask": lambda x: x[x > 0],
    "set": lambda x: x.at[index].set(7),
    "add": lambda x: x.at[rows].add(line if shape[1:] else 2),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)).min(),
  }
  return rng.choice(list(operations.items()))
