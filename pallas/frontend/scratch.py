"""Allocates the refs that a kernel asks for: its scratch, and what a scope makes."""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import unions
from smalti.pallas.frontend import avals, refs
from smalti.pallas.frontend.refs import shared


def allocate(b: Builder, aval: avals.Aval, name: str) -> refs.Ref:
  type = avals.tile_type(unions.storage_of(aval))
  ref = b.alloc(type.shape, type.dtype, name, avals.memory_space(aval))
  if unions.is_union(aval):
    return shared.Union(ref, unions.members(aval))
  if avals.memory_space(aval) is ir.Space.MXU:  # A matrix unit's accumulator starts at zero.
    b.store(ref, b.const(0, type.dtype, type.shape))
  return refs.Strided(ref)


def free_scope(b: Builder, made: Sequence[refs.Ref]) -> None:
  """Marks the end of a `run_scoped`, which a copy that is still in flight races with."""
  for ref in made:
    if isinstance(ref, refs.Strided):
      b.op(ops.Free(ref.value, "the end of a `run_scoped`"))
