"""A `RefUnion` outside Mosaic GPU: bytes, of which each member is a view."""

from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import unions
from smalti.pallas.frontend import avals
from smalti.pallas.frontend.refs.core import Ref, Strided


class Union(Strided):
  def __init__(self, value: ir.Value, members: Sequence[unions.Member]):
    super().__init__(value)
    self._members = {member.selector: member for member in members}

  def member(self, b: Builder, selector: Any) -> Ref:
    member = self._members[selector]
    type = avals.tile_type(member.array)
    size = member.array.size * type.dtype.itemsize
    window = b.slice_dim(self.value, 0, member.offset, size)
    return Strided(b.value(ops.Reinterpret(window), ir.Ref(type.shape, type.dtype)))
