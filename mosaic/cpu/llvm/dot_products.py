"""Instructions that multiply the narrow elements packed in each 32-bit lane and add them up."""

import dataclasses

from smalti.mosaic.cpu.llvm.builder import Function, Type, Val
from smalti.mosaic.cpu.llvm.target import Target
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.dtypes import BF16, F32, I8, I16, I32, U8, DType


@dataclasses.dataclass(frozen=True)
class DotProduct:
  intrinsic: str
  feature: str
  lanes: int
  lhs: DType
  rhs: DType
  total: DType
  accumulates: bool = True  # Whether it takes the running total, or only gives the new term.

  @property
  def group(self) -> int:
    """How many products go into each lane."""
    return 32 // self.lhs.bits

  def __str__(self) -> str:
    return self.intrinsic

  def emit(self, fn: Function, lhs: Val, rhs: Val, total: Val) -> Val:
    element = "bfloat" if self.lhs is BF16 else f"i{self.lhs.bits}"
    narrow = [fn.cast("bitcast", x, Type(element, self.lanes * self.group)) for x in (lhs, rhs)]
    if self.accumulates:
      return fn.call(f"llvm.{self.intrinsic}", total.type, total, *narrow)
    return fn.binary("add", total, fn.call(f"llvm.{self.intrinsic}", total.type, *narrow))


# The fastest first.
_ALL = (
  DotProduct("x86.avx512bf16.dpbf16ps.512", "avx512bf16", 16, BF16, BF16, F32),
  DotProduct("x86.avx512.vpdpbusd.512", "avx512vnni", 16, U8, I8, I32),
  DotProduct("x86.avx512.vpdpbusd.256", "avxvnni", 8, U8, I8, I32),
  DotProduct("aarch64.neon.sdot.v4i32.v16i8", "dotprod", 4, I8, I8, I32),
  DotProduct("aarch64.neon.udot.v4i32.v16i8", "dotprod", 4, U8, U8, I32),
  DotProduct("x86.avx512.pmaddw.d.512", "avx512bw", 16, I16, I16, I32, accumulates=False),
  DotProduct("x86.avx2.pmadd.wd", "avx2", 8, I16, I16, I32, accumulates=False),
  DotProduct("x86.sse2.pmadd.wd", "sse2", 4, I16, I16, I32, accumulates=False),
)


def _fits(narrow: DType, wide: DType) -> bool:
  if narrow.is_float or wide.is_float:
    return narrow is wide
  return wide.limits[0] <= narrow.limits[0] and narrow.limits[1] <= wide.limits[1]


def select(target: Target, lhs: DType, rhs: DType, total: dtypes.DType) -> DotProduct | None:
  """The best instruction of the target's full width that can take these types."""
  for product in _ALL:
    available = target.has(product.feature) and 4 * product.lanes == target.vector_bytes
    if available and total is product.total and _fits(lhs, product.lhs) and _fits(rhs, product.rhs):
      return product
  return None
