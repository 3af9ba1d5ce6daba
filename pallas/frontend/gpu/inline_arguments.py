"""What the function of an `inline_mgpu` is called with: registers, memrefs, barriers and a context.

Mosaic GPU's own barriers and launch context emit PTX for state that does not exist here. These
stand-ins leave a mark in the MLIR, and lower the operation when the translation reaches it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir as mlir_ir

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder, Index
from smalti.pallas.compat import indexing, mosaic_gpu
from smalti.pallas.frontend import avals, refs, semaphores
from smalti.pallas.frontend.gpu import barriers, layouts, simt, storage, tiling, tma, windows
from smalti.pallas.frontend.gpu.simt_memory import Memory
from smalti.pallas.frontend.gpu.threads import THREADS, Thread
from smalti.pallas.frontend.lowering import Context


def of(ctx: Context, code: simt.Code, x: Any, declared: Any, applied: Any) -> Any:
  """What stands for the argument `x`, whose type the kernel has `declared`."""
  if isinstance(x, barriers.Barriers):
    return _Barrier(ctx, code, x, applied)
  if isinstance(x, refs.Ref):
    return _memref(ctx, code, x, declared.transforms, applied)
  dtype = np.dtype(bool) if x.dtype is dtypes.BOOL else x.dtype.numpy
  layout = declared.to_mgpu() if x.is_array else mosaic_gpu.WGSplatFragLayout(())
  element, signed = mosaic_gpu.dtype_to_ir_type(dtype), mosaic_gpu.is_signed(dtype)
  registers = code.registers_of(layouts.cast(ctx, x, layout), layout, element)
  return mosaic_gpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)


def _memref(ctx: Context, code: simt.Code, root: refs.Ref, transforms: Any, applied: Any) -> Any:
  """Tiled SMEM has the shape of its tiles. Any other view has the strides of its array."""
  b, ref, tiled = ctx.b, storage.resolve(ctx, root, applied), tiling.Tiling.of(transforms)
  space = memory.buffer(root.value).space if isinstance(root, refs.Strided) else ir.Space.GMEM
  if space is ir.Space.TMEM:
    raise avals.Unsupported("its function takes TMEM")
  if (own := storage.tiling_of(root, applied)) != tiled and own != tiling.Tiling():
    raise ValueError(f"{b.loc} takes {ref.name} as a `RefType` that lacks its transforms, {own}.")
  lead = len(ref.shape) - len(tiled.tile)
  shape = (*ref.shape[:lead], *(n // t for n, t in zip(ref.shape[lead:], tiled.tile)), *tiled.tile)
  offset, layout, box = b.index(0), None, windows.Box.of(b, ref)
  if box and not transforms and box.array.size != math.prod(shape):
    dense = memory.dense_strides(box.array.shape)
    strides = [dense[d] for d in box.kept] if len(box.kept) == len(shape) else None
    if strides is not None:
      offset, ref = b.ravel(box.starts, box.array.shape), refs.Strided(box.array)
      layout = mlir_ir.StridedLayoutAttr.get(mlir_ir.ShapedType.get_dynamic_size(), strides)
  element = mosaic_gpu.dtype_to_ir_type(ref.dtype.numpy)
  smem = (
    mlir_ir.Attribute.parse("#gpu.address_space<workgroup>") if space is ir.Space.SMEM else None
  )
  held = Memory(ref if ref.shape else ref.reshape(b, (1,)), tiled)
  return code.memref(mlir_ir.MemRefType.get(shape, element, layout, smem), held, offset)


@dataclasses.dataclass(frozen=True)
class _Barrier:
  """An array of barriers, in row-major order from `first` on."""

  ctx: Context
  code: simt.Code
  barriers: barriers.Barriers
  applied: Sequence[Any]
  first: tuple[Any, ...] = ()  # Terms of a sum, each a number or an MLIR value.

  def __getattr__(self, name: str) -> Any:
    raise avals.Unsupported(f"its function uses `{name}` of a barrier")

  def __getitem__(self, index: Any) -> _Barrier:
    return dataclasses.replace(self, first=(*self.first, index))

  def selection(self) -> Sequence[Any]:
    """JAX's transforms that pick the first barrier."""
    b, shape = self.ctx.b, storage.resolve(self.ctx, self.barriers, self.applied).shape
    flat = b.index(0)
    for term in self.first:
      flat = b.add(flat, self.code.index(term))
    indices: Any = tuple(b.unravel(flat, shape))
    return [*self.applied, indexing.NDIndexer(indices, shape, ())]  # type: ignore[abstract]

  def arrive(
    self, arrival_count: int = 1, orders_tensor_core: bool = False, predicate: Any = None
  ) -> None:
    """A barrier counts whole warpgroups, but for one that orders the tensor cores."""
    ctx, b = self.ctx, self.ctx.b
    unit = 1 if self.barriers.kind.orders_tensor_core else THREADS

    def lower() -> None:
      arrivals = b.mul(self.code.count_threads(predicate), arrival_count)
      whole = b.apply("eq", b.apply("rem", arrivals, unit), 0)
      b.check(whole, "{} threads arrive at a barrier, but Smalti counts warpgroups", [arrivals])
      with b.loop(b.apply("div", arrivals, unit)):
        barriers.arrive(ctx, self.barriers, self.selection())

    self.code.defer(lower)

  def wait(self, orders_tensor_core: bool = False) -> None:
    self.code.defer(lambda: barriers.Phase(self.ctx, self.barriers, self.selection()).wait())


@dataclasses.dataclass(frozen=True)
class LaunchContext:
  ctx: Context
  code: simt.Code

  def __getattr__(self, name: str) -> Any:
    raise avals.Unsupported(f"its function uses `{name}` of the launch context")

  @property
  def cluster_size(self) -> tuple[int, ...]:
    return Thread.of(self.ctx).launch.cuda_cluster

  def named_region(self, name: str) -> Any:
    return contextlib.nullcontext()

  def await_async_copy(
    self, allow_groups: int, await_read_only: bool = False, scope: Any = None
  ) -> None:
    options: Any = {"n": allow_groups, "wait_read_only": await_read_only}
    self.code.defer(lambda: tma.wait_for_copies_out(self.ctx, **options))

  def async_copy(
    self,
    *,
    src_ref: Any,
    dst_ref: Any,
    gmem_slice: Any = (),
    gmem_transform: Any = (),
    barrier: _Barrier | None = None,
    swizzle: int | None = None,
    arrive: bool | None = None,
    reduction_op: str | None = None,
    **others: Any,
  ) -> None:
    ctx, b, inward = self.ctx, self.ctx.b, src_ref.type.memory_space is None
    if others or (inward and (barrier is None or arrive is False)):
      what = ", ".join(others) or "no arrival at a barrier"
      raise avals.Unsupported(f"its function has an `async_copy` with {what}")
    far, near = (src_ref, dst_ref) if inward else (dst_ref, src_ref)

    def lower() -> None:
      gmem = self._ref(far, 0).index(b, [*map(self._indexer, _tuple(gmem_slice), far.type.shape)])
      smem = _untransformed(b, self._ref(near, swizzle or 0), _tuple(gmem_transform))
      if smem.shape != gmem.shape:
        raise ValueError(f"{b.loc} copies between SMEM of {smem.shape} and GMEM of {gmem.shape}.")
      tiles = [t.tiling for t in _tuple(gmem_transform) if isinstance(t, mgpu.TileTransform)]
      tiled = tiling.Tiling(tuple(*tiles[:1]), swizzle or 0)
      if barrier is not None:
        cell = barriers.cell(ctx, barrier.barriers, barrier.selection())
        with semaphores.in_flight(b, barriers.arrival(Thread.of(ctx)), written=cell):
          tma.fetch(ctx, smem, gmem, tiled, "ZEROS")
        return
      tma.put(ctx, smem, [gmem], tiled, reduction_op)
      if arrive is not False:
        tma.commit_copies_out(ctx)

    self.code.defer(lower)

  def _indexer(self, index: Any, size: int) -> refs.Indexer:
    if isinstance(index, slice):
      return refs.Span(index.start or 0, (index.stop or size) - (index.start or 0))
    if isinstance(index, mgpu.DynamicSlice):
      return refs.Span(self.code.index(index.base), index.length)
    if isinstance(index, mosaic_gpu.FragmentedArray):
      raise avals.Unsupported("its function gathers or scatters with an `async_copy`")
    return self.code.index(index)

  def _ref(self, memref: Any, swizzle: int) -> refs.Ref:
    """The elements of a memref, as a copy with that swizzle finds them."""
    held, shape = self.code.memory_of(memref), tuple(memref.type.shape)
    (strides, _), offset = memref.type.get_strides_and_offset(), self.code.index(memref)
    is_whole = shape == held.ref.shape and tuple(strides) == memory.dense_strides(shape)
    if is_whole and not swizzle and held.tiling == tiling.Tiling():
      return held.ref
    order = tiling.Order(shape, held.ref.dtype.bits, tiling.Tiling((), swizzle))

    def source(b: Builder, indices: Sequence[ir.Value], _: ir.Shape) -> list[ir.Value]:
      flat: Index = offset
      for index, stride in zip(indices, strides):
        flat = b.add(flat, b.mul(b.index(index), stride))
      return held.place(b, order.on_chip(b, b.mul(flat, order.bits)))

    return refs.Mapped(held.ref, shape, shape, source)


def _tuple(x: Any) -> tuple[Any, ...]:
  return x if isinstance(x, tuple) else (x,)


def _untransformed(b: Builder, smem: refs.Ref, transforms: Sequence[Any]) -> refs.Ref:
  """`smem` in the shape of the window of GMEM to which a copy applies `transforms`."""
  for transform in reversed(transforms):
    if isinstance(transform, mgpu.TransposeTransform):
      smem = smem.transpose(b, np.argsort(transform.permutation).tolist())
    elif isinstance(transform, mgpu.TileTransform):
      rank = len(transform.tiling)
      lead = len(smem.shape) - 2 * rank
      order = [lead + d + half for d in range(rank) for half in (0, rank)]
      whole = [n * t for n, t in zip(smem.shape[lead:], transform.tiling)]
      smem = smem.transpose(b, [*range(lead), *order]).reshape(b, (*smem.shape[:lead], *whole))
    else:
      raise avals.Unsupported(f"its function has an `async_copy` with a {type(transform).__name__}")
  return smem
