"""How a TPU lays an array out in memory: in tiles of its last two dimensions."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import jax

from smalti.pallas.compat import abstract_values

LANES = 128


class Tpu(Protocol):
  @property
  def generation(self) -> int: ...
  @property
  def sublanes(self) -> int: ...


def bits(dtype: Any) -> int:
  """In memory a boolean takes a word."""
  return 32 if dtype == bool else abstract_values.bits(dtype)  # noqa: E721


def packing(dtype: Any) -> int:
  """How many rows share a word."""
  return max(1, 32 // bits(dtype))


def is_plain(dtype: Any) -> bool:
  """Whether it is a number, and not a key, a semaphore or a barrier."""
  return not jax.dtypes.issubdtype(dtype, jax.dtypes.extended)


def round_up(n: int, unit: int) -> int:
  return -(-n // unit) * unit


def next_power_of_two(n: int) -> int:
  return 1 << max(0, n - 1).bit_length()


def tile(shape: Sequence[int], dtype: Any, chip: Tpu) -> tuple[int, ...]:
  """One tile's size along each dimension. Short arrays have short tiles."""
  least = packing(dtype) * (2 if chip.generation < 4 else 1)
  if len(shape) < 2:
    return (LANES * least,) * len(shape)
  rows = max(least, min(chip.sublanes, next_power_of_two(shape[-2])))
  if packing(dtype) > 2 and shape[-2] % (chip.sublanes * packing(dtype)) == 0:
    rows = chip.sublanes * packing(dtype)
  return (*[1] * (len(shape) - 2), rows, LANES)


def padded(shape: Sequence[int], dtype: Any, chip: Tpu) -> tuple[int, ...]:
  return tuple(map(round_up, shape, tile(shape, dtype, chip)))


def byte_count(shape: Sequence[int], dtype: Any) -> int:
  return math.prod(shape) * bits(dtype) // 8
