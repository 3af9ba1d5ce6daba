"""Enters every rule in its table, but for Mosaic GPU's own, which load at its first kernel."""

from smalti.pallas.frontend import rules as rules
from smalti.pallas.frontend.gpu import values as gpu_values  # noqa: F401
from smalti.pallas.frontend.sparsecore import accesses as accesses
from smalti.pallas.frontend.sparsecore import control as control
from smalti.pallas.frontend.sparsecore import dma as sparsecore_dma  # noqa: F401
from smalti.pallas.frontend.sparsecore import packing as packing
from smalti.pallas.frontend.sparsecore import scans as scans
from smalti.pallas.frontend.sparsecore import subcores as subcores
from smalti.pallas.frontend.tpu import cores as cores
from smalti.pallas.frontend.tpu import dma as dma
from smalti.pallas.frontend.tpu import mxu as mxu
from smalti.pallas.frontend.tpu import pipeline as pipeline
from smalti.pallas.frontend.tpu import top_k as top_k
from smalti.pallas.frontend.tpu import values as values
from smalti.pallas.frontend.triton import rules as triton  # noqa: F401
from smalti.pallas.frontend.triton import values as triton_values  # noqa: F401
