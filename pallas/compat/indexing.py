"""The records in which JAX says what part of an array a block or a ref stands for."""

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
