"""The one module of this component that imports JAX's private modules."""

from jax._src import lib as jax_lib
from jax._src import xla_bridge
