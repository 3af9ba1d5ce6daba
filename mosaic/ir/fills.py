"""What stands in memory that nothing has written, and in a read that is out of range."""

import enum
import math

import ml_dtypes
import numpy as np

from smalti.mosaic.ir import dtypes


class Fill(enum.StrEnum):
  """Each but `ZERO` is NaN in a float type.

  One that has no NaN gets its greatest value, but for `LEAST`, where it is what NaN converts to.
  """

  ZERO = "zero"
  POISON = "poison"  # The greatest integer, and True, as in JAX's TPU and GPU interpreters.
  LEAST = "least"  # The least integer, and False, as under `interpret=True`.
  SIGN_BIT = "sign_bit"  # The top bit alone, and True, as under `jax_pallas_poison_buffers`.

  def of(self, dtype: dtypes.DType) -> float:
    """The value of each element."""
    if self is Fill.ZERO:
      return 0
    if dtype.is_float:
      has_nan = np.isnan(np.asarray(math.nan).astype(dtype.numpy))
      return math.nan if has_nan or self is Fill.LEAST else float(ml_dtypes.finfo(dtype.numpy).max)
    low, high = dtype.limits
    if self is Fill.LEAST:  # That interpreter takes any int16 for a semaphore.
      return 0 if dtype is dtypes.I16 else low
    return high if self is Fill.POISON else low or 1 << dtype.bits - 1
