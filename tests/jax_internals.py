"""The one module of the test suites that imports JAX's private modules."""

from jax._src import dispatch
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as tpu_interpreter
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
