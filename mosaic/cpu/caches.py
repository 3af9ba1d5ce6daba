"""What the passes assume of any processor's caches."""

from smalti.mosaic import ir
from smalti.mosaic.cpu.llvm.views import CACHE_LINE

_LARGEST_PRIVATE_BYTES = 1 << 20


def outgrows_a_core(ref: ir.Value) -> bool:
  """Whether `ref` is too large to stay in a cache of one core's own."""
  return ref.size * ref.dtype.itemsize >= _LARGEST_PRIVATE_BYTES


def strides(x: ir.Value, minor: int | None) -> tuple[int, ...]:
  """For a buffer like `x` that is contiguous along `minor`."""
  found, stride = [0] * x.rank, 1
  for d in sorted(range(x.rank), key=lambda d: (d != minor, -d)):
    # Rows a multiple of 1 KiB apart would crowd into a few sets of the cache.
    if x.shape[d] > 2 and stride * x.dtype.itemsize % 1024 == 0:
      stride += CACHE_LINE // x.dtype.itemsize
    found[d] = stride
    stride *= x.shape[d]
  return tuple(found)
