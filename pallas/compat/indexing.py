"""The records in which JAX says what part of an array a block or a ref stands for."""

from collections.abc import Sequence
from typing import Any

from jax._src.pallas.core import Blocked as Blocked
from jax._src.pallas.core import BoundedSlice as BoundedSlice
from jax._src.pallas.core import Element as Element
from jax._src.pallas.core import Squeezed as Squeezed
from jax._src.state.indexing import NDIndexer as NDIndexer
from jax._src.state.indexing import Slice as Slice
from jax._src.state.types import BitcastTransform as BitcastTransform
from jax._src.state.types import ReshapeTransform as ReshapeTransform
from jax._src.state.types import SelectTransform as SelectTransform
from jax._src.state.types import TransformedRef as TransformedRef
from jax._src.state.types import TransposeTransform as TransposeTransform

from smalti.pallas.compat import probe

AccessAssumptionTransform = probe.class_("jax._src.pallas.mosaic.core:AccessAssumptionTransform")
MemorySpaceCastTransform = probe.class_("jax._src.state.types:MemorySpaceCastTransform")
PadTransform = probe.class_("jax._src.pallas.core:PadTransform")


def unwrapped(ref: Any, transforms: Sequence[Any] = ()) -> tuple[Any, Sequence[Any]]:
  """What lies beneath a `TransformedRef`, and all its transforms followed by `transforms`."""
  while isinstance(ref, TransformedRef):  # A view of a selection may nest.
    ref, transforms = ref.ref, (*ref.transforms, *transforms)
  return ref, transforms
