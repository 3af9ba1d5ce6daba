"""Enters the rules in their tables: those of most kernels now, and the others when one is missed.

Importing them all would add a fifth to the time to a first result. Mosaic GPU's dialect is not
here, since `gpu/launch.py` imports it.
"""

# ruff: noqa: F401

import functools

from smalti.pallas.frontend import lowering
from smalti.pallas.frontend.rules import (
  control,
  dot,
  elementwise,
  interpreted,
  memory,
  reductions,
  semaphores,
  shapes,
  state,
)
from smalti.pallas.frontend.semantics import Target
from smalti.pallas.frontend.tpu import cores, dma, top_k, values


@functools.cache
def _rarer() -> None:
  from smalti.pallas.frontend.rules import (
    callbacks,
    complex_numbers,
    debugging,
    decomposed,
    folds,
    indexing,
    linalg,
    packing,
    random,
    sorting,
    windows,
  )
  from smalti.pallas.frontend.tpu import mxu, pipeline


@functools.cache
def _of_gpus() -> None:
  from smalti.pallas.frontend.gpu import values as mosaic_gpu
  from smalti.pallas.frontend.triton import rules
  from smalti.pallas.frontend.triton import values as triton


@functools.cache
def _of_sparsecore() -> None:
  from smalti.pallas.frontend.sparsecore import launch


lowering.LOADERS[lowering.COMMON] += [_rarer, _of_gpus, _of_sparsecore]
lowering.LOADERS[lowering.COMPLEX] += [_rarer]
lowering.LOADERS[Target.MOSAIC_GPU] += [_of_gpus]
lowering.LOADERS[Target.TRITON] += [_of_gpus]


def load() -> None:
  """Enters them all, for what lists the tables."""
  for loader in lowering.LOADERS[lowering.COMMON]:
    loader()
