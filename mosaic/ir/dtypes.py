"""Element types of the tile IR.

A type narrower than a byte takes a whole byte of memory: integers are extended to it as their
signedness says, and floats sit in its low bits.
"""

import dataclasses
import functools
from typing import Any, Literal

import ml_dtypes
import numpy as np

Kind = Literal["bool", "int", "uint", "float"]


@dataclasses.dataclass(frozen=True, eq=False)
class DType:
  """An element type. There is one instance of each, so `is` compares them."""

  name: str  # As NumPy and ml_dtypes spell it.
  kind: Kind
  bits: int

  @property
  def itemsize(self) -> int:
    return max(1, self.bits // 8)

  @property
  def is_float(self) -> bool:
    return self.kind == "float"

  @property
  def is_integer(self) -> bool:
    return self.kind in ("int", "uint")

  @functools.cached_property
  def numpy(self) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, self.name, self.name))

  @functools.cached_property
  def limits(self) -> tuple[int, int]:
    """The least and greatest value of an integer or boolean type."""
    low = -(1 << self.bits - 1) if self.kind == "int" else 0
    return low, low + (1 << self.bits) - 1

  def __str__(self) -> str:
    short = self.name.replace("float", "f").replace("uint", "u").replace("int", "i")
    return short.replace("_", "")

  __repr__ = __str__

  def __reduce__(self) -> tuple[Any, ...]:
    """A pickle or a copy gives the one instance again."""
    return _named, (self.name,)


_FLOAT_BITS = {
  "float4_e2m1fn": 4,
  "float6_e2m3fn": 6,
  "float6_e3m2fn": 6,
  "float8_e3m4": 8,
  "float8_e4m3": 8,
  "float8_e4m3b11fnuz": 8,
  "float8_e4m3fn": 8,
  "float8_e4m3fnuz": 8,
  "float8_e5m2": 8,
  "float8_e5m2fnuz": 8,
  "float8_e8m0fnu": 8,
  "bfloat16": 16,
  "float16": 16,
  "float32": 32,
  "float64": 64,
}
ALL: dict[str, DType] = {
  t.name: t
  for t in (
    DType("bool", "bool", 1),
    *(DType(f"int{bits}", "int", bits) for bits in (2, 4, 8, 16, 32, 64)),
    *(DType(f"uint{bits}", "uint", bits) for bits in (2, 4, 8, 16, 32, 64)),
    *(DType(name, "float", bits) for name, bits in _FLOAT_BITS.items()),
  )
}

BOOL = ALL["bool"]
I8, I16, I32, I64 = (ALL[f"int{bits}"] for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (ALL[f"uint{bits}"] for bits in (8, 16, 32, 64))
BF16, F16, F32, F64 = ALL["bfloat16"], ALL["float16"], ALL["float32"], ALL["float64"]


@functools.cache
def from_numpy(dtype: Any) -> DType:
  """The IR's type for a NumPy dtype; KeyError where it has none."""
  return ALL[np.dtype(dtype).name]


def _named(name: str) -> DType:
  return ALL[name]


def unsigned(bits: int) -> DType:
  return ALL[f"uint{bits}"]
