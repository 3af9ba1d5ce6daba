"""The refs of a GPU kernel, and JAX's transforms of them.

Each block has its own SMEM, TMEM and barriers. They are rows of one allocation for the cluster,
so that another block's is just another view. Elements lie in row-major order, whatever their tiling
and swizzle, unless a `RefUnion` has arrays in the same bytes that the chip orders differently.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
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
from smalti.pallas.frontend.refs import transforms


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


class PerBlock(refs.Strided):
  """One block's part of `whole`, which has a leading dimension if the cluster has several."""

  def __init__(
    self, b: Builder, whole: ir.Value, thread: Thread, transforms: Sequence[Any] = ()
  ) -> None:
    self._transforms = transforms  # Its tiling and swizzle.
    self.whole, self._stacked = whole, thread.launch.cluster_size > 1
    super().__init__(b.at(whole, thread.block) if self._stacked else whole)

  def in_block(self, b: Builder, block: ir.Value) -> Self:
    other = copy.copy(self)
    other.value = b.at(self.whole, block) if self._stacked else self.whole
    return other

  def transforms_of(self, applied: Sequence[Any]) -> Sequence[Any]:
    """Those with which it, or the member of it that `applied` picks, was allocated."""
    return self._transforms

  def member(self, b: Builder, selector: Any, block: ir.Value | None) -> refs.Ref:
    raise avals.Unsupported(f"{self.name} is no `RefUnion`")


def transforms_of(ref: refs.Ref, applied: Sequence[Any]) -> Sequence[Any]:
  return ref.transforms_of(applied) if isinstance(ref, PerBlock) else ()


def tiling_of(ref: refs.Ref, applied: Sequence[Any]) -> tiling.Tiling:
  """That of `ref` after the transforms that JAX has `applied`."""
  if not isinstance(ref, PerBlock) or memory.buffer(ref.whole).space is ir.Space.TMEM:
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
    if unions.is_selector(transform) and isinstance(ref, PerBlock):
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
