"""A `RefUnion`: arrays that share bytes of SMEM or columns of TMEM."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import mosaic_gpu, unions
from smalti.pallas.frontend import avals, lowering, refs
from smalti.pallas.frontend.gpu import storage, tiling
from smalti.pallas.frontend.gpu.threads import Launch, Thread
from smalti.pallas.frontend.refs import packed_refs


def is_plain_tmem(member: mosaic_gpu.UnionMember) -> bool:
  """Whether a member of a union has a row in each lane, and whole bytes for its elements."""
  default = mosaic_gpu.tmem_default_layout(member.layout.vector_length)
  return member.layout == default and avals.element_type(member.dtype).bits >= 8


class Union(storage.PerBlock):
  """Its bytes: one row for SMEM, and a row for each lane of TMEM."""

  def __init__(
    self,
    b: Builder,
    whole: ir.Value,
    thread: Thread,
    members: dict[Any, mosaic_gpu.UnionMember],
    apart: dict[mosaic_gpu.UnionMember, storage.PerBlock],
  ) -> None:
    """`members` are by selector. Those `apart` are in TMEM, in layouts that no strides describe."""
    super().__init__(b, whole, thread)
    self.members, self.apart = members, apart
    self._views: dict[ir.Value, mosaic_gpu.UnionMember] = {}
    thread.launch.unions.append(self)

  def transforms_of(self, applied: Sequence[Any]) -> Sequence[Any]:
    return next((self.members[t].transforms for t in applied if unions.is_selector(t)), ())

  def member(self, b: Builder, selector: Any, block: ir.Value | None) -> refs.Ref:
    which = self.members[selector]
    if which in self.apart:
      self._views[self.apart[which].whole] = which
      return self.apart[which] if block is None else self.apart[which].in_block(b, block)
    first = len(b.region.ops)
    ref = self._in_smem(b, which) if which.layout is None else self._in_tmem(b, which)
    self._views.update(
      (op.result, which) for op in b.region.ops[first:] if isinstance(op, ops.Derived)
    )
    return ref

  def require_known_orders(self, launch: Launch, code: ir.Region) -> None:
    """Refuses `code` if it reads a member that only others write, in an order that is unknown."""

    def member_of(ref: ir.Value) -> mosaic_gpu.UnionMember | None:
      while ref not in self._views and isinstance(ref.op, ops.Derived):
        ref = ref.op.source
      return self._views.get(ref)

    def is_unknown(member: mosaic_gpu.UnionMember) -> bool:
      is_open = member.layout is None and not member.transforms
      return member in self.apart or (is_open and launch.may_infer_swizzle(member.shape))

    if not any(map(is_unknown, self.members.values())):
      return
    written = {member for op in code.walk() for member in map(member_of, op.writes) if member}
    for op in code.walk():
      for member in filter(None, map(member_of, op.reads)):
        writers = [] if member in written else list(written)
        writers = self._overlapping(member, writers) if member.layout is None else writers
        if writers and any(map(is_unknown, [member, *writers])):
          what = f"a read of {self.name} through a member that nothing writes"
          reason = "the order of their bits on the chip is unknown; in SMEM, give them `transforms`"
          raise lowering.unsupported(what, op.loc, reason)

  def _in_tmem(self, b: Builder, which: mosaic_gpu.UnionMember) -> refs.Ref:
    dtype, shape = avals.element_type(which.dtype), which.shape
    # Leading dimensions lie side by side along the columns, each of which is four bytes wide.
    *batch, _, width = shape
    step = 4 // (which.layout.vector_length * dtype.itemsize)
    sideways = [math.prod(batch[d + 1 :]) * width * step for d in range(len(batch))]
    size = math.prod(batch) * width * step * dtype.itemsize
    window = b.slice_dim(self.value, 1, which.offset * 4, size)
    strides = (*sideways, self.shape[1] // dtype.itemsize, step)
    return refs.Strided(b.value(ops.Reinterpret(window, strides), ir.Ref(shape, dtype)))

  def _order(self, member: Any) -> tiling.Order:
    bits = avals.element_type(member.dtype).bits
    return tiling.Order(member.shape, bits, tiling.Tiling.of(member.transforms))

  def _overlapping(self, member: Any, others: Sequence[Any]) -> list[Any]:
    def end(each: Any) -> int:
      return each.offset + self._order(each).size // 8

    return [other for other in others if other.offset < end(member) and member.offset < end(other)]

  @functools.cached_property
  def _row_major(self) -> list[Any]:
    """The SMEM members that lie in row-major order: the largest, and all that agree with them."""

    def pattern(member: Any) -> Hashable:
      return self._order(member).pattern(8 * member.offset)

    chosen: list[Any] = []
    for member in sorted(self.members.values(), key=lambda m: -self._order(m).size):
      if all(pattern(other) == pattern(member) for other in self._overlapping(member, chosen)):
        chosen.append(member)
    return chosen

  def _elements(self, b: Builder, member: Any, shape: ir.Shape, start: int) -> refs.Ref:
    dtype = avals.element_type(member.dtype)
    window = b.slice_dim(self.value, 0, start, math.prod(shape) * dtype.bits // 8)
    if dtype.bits < 8:
      return packed_refs.Unpacked(refs.Strided(window), dtype, 0).reshape(b, shape)
    return refs.Strided(b.value(ops.Reinterpret(window), ir.Ref(shape, dtype)))

  def _in_smem(self, b: Builder, member: Any) -> refs.Ref:
    """Any other member finds each element where those keep the bits that it has on the chip."""
    if member in self._row_major:
      return self._elements(b, member, member.shape, member.offset)
    order = self._order(member)

    def source(b: Builder, indices: Sequence[ir.Value], _: ir.Shape) -> list[ir.Value]:
      flat = b.ravel([b.index(i) for i in indices], member.shape)
      address = on_chip = b.add(order.on_chip(b, b.mul(flat, order.bits)), 8 * member.offset)
      for host in self._overlapping(member, self._row_major):
        theirs, within = self._order(host), b.sub(on_chip, 8 * host.offset)
        shared = b.all([b.apply("ge", within, 0), b.apply("lt", within, theirs.size)])
        moved = theirs.row_major(b, b.clamp(within, 0, theirs.size - 1))
        address = b.select(shared, b.add(moved, 8 * host.offset), address)
      return [b.apply("div", address, order.bits)]

    everything = self._elements(b, member, (8 * self.shape[0] // order.bits,), 0)
    return refs.Mapped(everything, member.shape, member.shape, source)
