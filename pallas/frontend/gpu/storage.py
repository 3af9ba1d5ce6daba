"""The refs of a GPU kernel, and JAX's transforms of them.

Each block has its own SMEM, TMEM and barriers. They are rows of one allocation for the cluster,
so that another block's is just another view. Elements lie in row-major order, whatever their tiling
and swizzle, unless a `RefUnion` has arrays in the same bytes that the chip orders differently.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Self

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import indexing, mosaic_gpu, unions
from smalti.pallas.frontend import arguments, avals, lowering, refs
from smalti.pallas.frontend.gpu import devices, tiling
from smalti.pallas.frontend.gpu.threads import DIALECT, Thread
from smalti.pallas.frontend.lowering import Context
from smalti.pallas.frontend.refs import packed_refs, transforms


def allocate(
  thread: Thread,
  shape: ir.Shape,
  dtype: dtypes.DType,
  name: str,
  space: ir.Space,
  chip_bytes: int | None = None,
  tiled: bool = False,
) -> ir.Value:
  """Memory of `shape` for each block of the cluster."""
  launch = thread.launch
  blocks = [launch.cluster_size] * (launch.cluster_size > 1)
  alloc = ops.Alloc(name=name, space=space, chip_bytes=chip_bytes, tiled=tiled)
  return launch.per_cluster.value(alloc, ir.Ref((*blocks, *shape), dtype))


def is_plain_tmem(member: mosaic_gpu.UnionMember) -> bool:
  """Whether a member of a union has a row in each lane, and whole bytes for its elements."""
  default = mosaic_gpu.tmem_default_layout(member.layout.vector_length)
  return member.layout == default and avals.element_type(member.dtype).bits >= 8


class PerBlock(refs.Strided):
  """One block's part of `whole`, which has a leading dimension if the cluster has several."""

  def __init__(
    self, b: Builder, whole: ir.Value, thread: Thread, transforms: Sequence[Any] = ()
  ) -> None:
    self.transforms = transforms  # Its tiling and swizzle.
    self.whole, self._stacked = whole, thread.launch.cluster_size > 1
    super().__init__(b.at(whole, thread.block) if self._stacked else whole)

  def in_block(self, b: Builder, block: ir.Value) -> Self:
    other = copy.copy(self)
    other.value = b.at(self.whole, block) if self._stacked else self.whole
    return other


class Union(PerBlock):
  """The bytes of a `RefUnion`: one row for SMEM, and a row for each lane of TMEM.

  `apart` has the TMEM members whose layout no strides describe. They alias nothing, which a kernel
  that reads data through the ref that wrote it cannot tell.
  """

  members: dict[Any, mosaic_gpu.UnionMember]  # By selector.
  apart: dict[mosaic_gpu.UnionMember, PerBlock]

  def member(self, b: Builder, selector: Any, block: ir.Value | None) -> refs.Ref:
    which = self.members[selector]
    dtype, shape = avals.element_type(which.dtype), which.shape
    if which in self.apart:
      return self.apart[which] if block is None else self.apart[which].in_block(b, block)
    if which.layout is None:
      return self._in_smem(b, which)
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


def transforms_of(ref: refs.Ref, applied: Sequence[Any]) -> Sequence[Any]:
  """Those with which `ref`, or the member of it that `applied` picks, was allocated."""
  if isinstance(ref, Union):
    return next(
      (ref.members[t].transforms for t in applied if unions.is_selector(t)),
      (),
    )
  return ref.transforms if isinstance(ref, PerBlock) else ()


def tiling_of(ref: refs.Ref, applied: Sequence[Any]) -> tiling.Tiling:
  """That of `ref` after the transforms that JAX has `applied`."""
  if isinstance(ref, PerBlock) and memory.buffer(ref.whole).space is ir.Space.TMEM:
    return tiling.Tiling()
  found = tiling.Tiling.of(transforms_of(ref, applied))
  for transform in applied:
    if isinstance(transform, indexing.TransposeTransform):
      tile = found.tile_of_rank(len(transform.permutation))
      found = tiling.Tiling(tuple(tile[d] for d in transform.permutation), found.swizzle)
  return found


def _check_whole_tiles(b: Builder, ref: refs.Ref, applied: Sequence[Any]) -> None:
  for i, transform in enumerate(applied):
    if isinstance(transform, indexing.NDIndexer):
      for index, tile in zip(transform.indices[::-1], tiling_of(ref, applied[:i]).tile[::-1]):
        if isinstance(index, indexing.Slice) and isinstance(index.start, ir.Value):
          tiling.check_whole_tiles(b, index.start, tile, f"slice of {ref.name}")


def _windows(b: Builder, image: refs.Ref, transform: Any) -> refs.Ref:
  """The im2col view: a row for each place of the window, which may hang over the image."""
  places = (image.shape[0], *transform.spatial_out_shape(image.shape))
  shape = (math.prod(places), *transform.window_shape, image.shape[-1])

  def source(b: Builder, indices: Sequence[ir.Value], _: ir.Shape) -> list[ir.Value]:
    row, *offsets, channel = map(b.index, indices)
    batch, *corner = b.unravel(row, places)
    pixel = (b.sub(b.add(c, o), pad[0]) for c, o, pad in zip(corner, offsets, transform.padding))
    return [batch, *pixel, channel]

  return refs.Mapped(image, shape, shape, source)


def resolve(
  ctx: Context, ref: refs.Ref, applied: Sequence[Any], block: ir.Value | None = None
) -> refs.Ref:
  """`ref` after JAX's transforms; in the memory of another `block` of the cluster, if given."""
  b, thread = ctx.b, Thread.of(ctx)
  local = []
  for transform in applied:  # These choose whose memory is meant, wherever they stand.
    if isinstance(transform, mosaic_gpu.ClusterRefTransform):
      block = thread.neighbour(b, transform.dims, transform.idxs)
    elif isinstance(transform, mosaic_gpu.PeerMemRef):
      ref = devices.on_peer(ctx, ref, transform.device_id, transform.device_id_type)
    elif not mosaic_gpu.undoes_allocation(transform, transforms_of(ref, applied)):
      local.append(transform)
  if block is not None and thread.launch.cluster_size > 1:
    if not isinstance(ref, PerBlock):
      raise avals.Unsupported("only SMEM, TMEM and barriers can be reached in another block")
    ref = ref.in_block(b, block)
  if ctx.semantics.on_chip:
    _check_whole_tiles(b, ref, local)
  for transform in local:
    if unions.is_selector(transform) and isinstance(ref, Union):
      ref = ref.member(b, transform, block)
    elif isinstance(transform, mosaic_gpu.Im2ColTransform):
      ref = _windows(b, ref, transform)
    else:
      ref = transforms.resolve(ctx, ref, [transform])
  return ref


lowering.RESOLVERS[DIALECT] = resolve


def everywhere(ctx: Context, ref: refs.Ref, applied: Sequence[Any]) -> list[refs.Ref]:
  """As `resolve`, for a write. A multicast ref stands for one on each of several devices."""
  local = [t for t in applied if not isinstance(t, mosaic_gpu.MulticastRef)]
  spread = [t.collective_axes for t in applied if isinstance(t, mosaic_gpu.MulticastRef)]
  roots = devices.on_each(ctx, ref, spread[0]) if spread else [ref]
  return [resolve(ctx, root, local) for root in roots]


def unflatten(leaves: Sequence[Any], *trees: Any) -> list[Any]:
  """The transforms that each of `trees` describes, then the leaves that are left over."""
  found, start = [], 0
  for tree in trees:
    count = (
      0 if tree is None else tree.num_leaves
    )  # Some releases of JAX give None for no transforms.
    found.append(() if tree is None else tree.unflatten(leaves[start : start + count]))
    start += count
  return [*found, leaves[start:]]


def if_all(b: Builder, predicates: Sequence[ir.Value]) -> Any:
  """The scope of an operation that may have been given a predicate."""
  arguments.require_scalars(b, predicate=predicates)
  return b.when(b.all([b.convert(p, dtypes.BOOL) for p in predicates]))
