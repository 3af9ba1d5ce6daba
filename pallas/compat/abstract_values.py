"""Questions about JAX's abstract values and dtypes that its public names do not answer."""

from typing import Any

import jax
from jax._src import core, dtypes
from jax._src.pallas import core as pallas_core
from jax._src.state import types as state_types

Aval = Any  # JAX's abstract values have no public base class that says what they hold.


def is_ref(aval: Aval) -> bool:
  return isinstance(aval, state_types.AbstractRef)


def contents(aval: Aval) -> Aval:
  """What a ref or a pinned buffer holds. Any other type is its own contents."""
  holds = is_ref(aval) or isinstance(aval, state_types.AbstractLinVal)
  return contents(aval.inner_aval) if holds else aval


def is_semaphore(dtype: Any) -> bool:
  return jax.dtypes.issubdtype(dtype, pallas_core.semaphore_dtype)


def is_extended(dtype: Any) -> bool:
  """Whether it is one of JAX's own element types, such as a key's, and not NumPy's."""
  return isinstance(dtype, dtypes.ExtendedDType)


def bits(dtype: Any) -> int:
  return dtypes.itemsize_bits(dtype)


def physical(aval: Aval) -> Aval:
  """The array of plain elements that XLA holds for one of an extended dtype."""
  return core.physical_aval(aval)


def in_device_memory(aval: Aval) -> Aval:
  return aval.update(memory_space=core.MemorySpace.Device)


def is_in_memory_of_each_core(aval: Aval) -> bool:
  return isinstance(aval.memory_space, pallas_core.CoreMemorySpace)
