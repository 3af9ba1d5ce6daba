"""Allocates the refs that a kernel asks for: its scratch, and what a scope makes."""

from smalti.mosaic import ir
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import avals, refs


def allocate(b: Builder, aval: avals.Aval, name: str) -> refs.Ref:
  type = avals.tile_type(aval)
  ref = b.alloc(type.shape, type.dtype, name, avals.memory_space(aval))
  if avals.memory_space(aval) is ir.Space.MXU:  # A matrix unit's accumulator starts at zero.
    b.store(ref, b.const(0, type.dtype, type.shape))
  return refs.Strided(ref)
