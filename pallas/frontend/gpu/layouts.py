"""Layouts of GPU kernels: casts, what the tensor cores demand, and `print_layout`.

They never change what the CPU computes, so they are inferred only when someone asks.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from smalti.mosaic import ir, layout
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops
from smalti.mosaic.layout import Layout, constraints
from smalti.pallas.compat import mosaic_gpu
from smalti.pallas.frontend import refs
from smalti.pallas.frontend.gpu import ref_unions, storage
from smalti.pallas.frontend.gpu.threads import THREADS, Launch, Thread, rule
from smalti.pallas.frontend.lowering import Context

_VECTOR_BYTES = 8  # The most that a thread holds side by side in a strided layout, by default.


def from_jax(theirs: Any, shape: ir.Shape) -> Layout:
  """A layout of Mosaic GPU, for an array of `shape`, in the layout algebra."""
  if isinstance(theirs, mosaic_gpu.WGSplatFragLayout):
    return layout.splat(len(shape))
  if isinstance(theirs, mosaic_gpu.WGStridedFragLayout):
    return layout.strided(shape, theirs.vec_size)
  return _tiled(theirs, len(shape))


@functools.cache
def _tiled(theirs: Any, rank: int) -> Layout:
  warps, lanes = (
    [d if isinstance(d, int) else d.times for d in dims]
    for dims in (theirs.warp_dims, theirs.lane_dims)
  )
  return layout.tiled(rank, theirs.tiling.tiles, warps, lanes, theirs.vector_dim)


def _fits(theirs: Any, shape: ir.Shape) -> bool:
  tile = theirs.base_tile_shape
  return len(tile) <= len(shape) and all(n % t == 0 for n, t in zip(shape[::-1], tile[::-1]))


def _vector_sizes(x: ir.Value) -> list[int]:
  """Those that a strided layout of `x` could have, the default first."""
  most = max(1, min(x.size // THREADS, _VECTOR_BYTES // x.dtype.itemsize))
  return [n for n in range(most, 1, -1) if x.size % (n * THREADS) == 0] + [1]


# A tie between these goes to the earlier: a column alone is broadcast to WGMMA, not to TCGEN05.
_MATRIX_LAYOUTS = (
  mosaic_gpu.WGMMA_LAYOUT,
  mosaic_gpu.TCGEN05_LAYOUT,
  mosaic_gpu.WGMMA_TRANSPOSED_LAYOUT,
  mosaic_gpu.TCGEN05_TRANSPOSED_LAYOUT,
  mosaic_gpu.TMEM_NATIVE_LAYOUT,
)


class _Gpu(constraints.Chip):
  def defaults(self, x: ir.Value) -> Sequence[Layout]:
    strided = [layout.strided(x.shape, n) for n in _vector_sizes(x)]
    tiled = [from_jax(each, x.shape) for each in _MATRIX_LAYOUTS if _fits(each, x.shape)]
    source = _allocation(x.op.ref) if isinstance(x.op, ops.Load) else None
    if source and source.space is ir.Space.TMEM:
      return [
        *(from_jax(t, x.shape) for t in [mosaic_gpu.TCGEN05_LAYOUT] if _fits(t, x.shape)),
        *tiled,
      ]
    return [*tiled, *strided] if source and source.tiled else [*strided, *tiled]

  def splat(self, x: ir.Value) -> Layout:
    return layout.splat(x.rank)

  def demands(self, op: ir.Op) -> Iterable[tuple[ir.Value, Layout]]:
    if isinstance(op, ops.Dot) and op.unit == "wgmma":
      lhs, by_width = op.lhs, {8: mosaic_gpu.WGMMA_LAYOUT_8BIT, 16: mosaic_gpu.WGMMA_LAYOUT}
      yield op.result, layout.wgmma()
      if lhs.dtype.bits in by_width:
        yield lhs, from_jax(by_width[lhs.dtype.bits], lhs.shape)
    elif isinstance(op, (ops.Load, ops.Store)) and (alloc := _allocation(op.ref)):
      x = op.result if isinstance(op, ops.Load) else op.value
      if alloc.accumulator and x.rank == 2:
        yield x, layout.wgmma()

  def can_relayout(self, old: Layout, new: Layout) -> bool:
    """Threads exchange elements by shuffles, which reach no other warp."""
    shape = [a * b for a, b in zip(old.tile_shape, new.tile_shape)]
    if old.rank != new.rank:
      return False
    return layout.classify_relayout(old, new, shape).kind.value < layout.RelayoutKind.WARPS.value


def _allocation(ref: ir.Value) -> ops.Alloc | None:
  return memory.buffer(ref).result.made_by(ops.Alloc)


def infer(kernel: ir.Kernel) -> constraints.Layouts:
  """The layouts of a kernel that has just been lowered. Raises `LayoutConflict`."""
  return constraints.infer(kernel, _Gpu())


def cast(ctx: Context, x: ir.Value, theirs: Any) -> ir.Value:
  if not x.is_array:
    return x
  if isinstance(theirs, mosaic_gpu.TiledLayout):
    if len(theirs.base_tile_shape) > x.rank:
      raise ValueError(
        f"{ctx.b.loc} casts an array of shape {x.shape} to a layout of tiles of shape "
        f"{theirs.base_tile_shape}. Use `.reduce(axes)` for the layout of a row or column."
      )
    Thread.of(ctx).launch.layouts_named.append(theirs)
  result = ctx.b.value(ops.Annotate(x, layout=from_jax(theirs, x.shape)), x.type)
  result.bounds = x.bounds
  return result


@rule("layout_cast")
def _layout_cast(ctx: Context, x: ir.Value, *, new_layout: Any) -> ir.Value:
  return cast(ctx, x, new_layout.to_mgpu())


@rule("relayout")
def _relayout(ctx: Context, x: ir.Value, *, dst_layout: Any) -> ir.Value:
  if not hasattr(dst_layout, "warp_dims"):  # The choice is left to the compiler.
    return x
  dims = dst_layout.warp_dims, dst_layout.lane_dims, dst_layout.vector_dim
  return cast(ctx, x, mosaic_gpu.TiledLayout(dst_layout.tiling, *dims))


@rule("print_layout")
def _print_layout(ctx: Context, x: Any, *leaves: Any, fmt: str, transforms_tree: Any) -> list[Any]:
  applied = () if transforms_tree is None else transforms_tree.unflatten(leaves)
  subject = x if isinstance(x, ir.Value) else _describe_ref(ctx, x, applied)
  Thread.of(ctx).launch.layouts_asked.append((fmt, subject))
  return []


def _describe_ref(ctx: Context, ref: refs.Ref, applied: Sequence[Any]) -> str:
  """TMEM's layout, or the transforms that SMEM was allocated with."""
  aval, transforms = ctx.in_avals[0], storage.transforms_of(ref, applied)
  theirs = getattr(aval, "layout", None) if str(aval.memory_space) == "tmem" else None
  if isinstance(ref, ref_unions.Union) and applied:
    theirs = ref.members[applied[0]].layout
  if theirs is None:
    return f"({', '.join(map(str, transforms))})"
  packing = theirs.vector_length
  is_default = theirs == mosaic_gpu.tmem_default_layout(packing)
  return f"TMEM_DEFAULT(packing={packing})" if is_default else str(theirs)


def _with_reductions(layouts: Iterable[Any], most_dims: int) -> Iterator[Any]:
  for theirs in layouts:
    rank = len(theirs.base_tile_shape)
    for count in range(max(0, rank - most_dims), rank):
      for axes in itertools.combinations(range(rank), count):
        yield theirs.reduce(axes) if axes else theirs


def name(ours: Layout, x: ir.Value, named: Sequence[Any] = ()) -> str:
  """What JAX calls the layout of `x`; if it has no word for it, our own notation."""
  vectors = [n for n in range(1, x.size // THREADS + 1) if x.size % (n * THREADS) == 0]
  # Equal layouts may have several names: the rows of TMEM's own layout are strided too.
  known = itertools.chain(
    [mosaic_gpu.WGSplatFragLayout(x.shape)],
    _with_reductions([*_MATRIX_LAYOUTS[:-1], *named], x.rank),
    (mosaic_gpu.WGStridedFragLayout(x.shape, n) for n in vectors),
    _with_reductions(_MATRIX_LAYOUTS[-1:], x.rank),
  )
  found = next((theirs for theirs in known if from_jax(theirs, x.shape) == ours), None)
  return str(ours) if found is None else mosaic_gpu.layout_name(found)


def answer(kernel: ir.Kernel, launch: Launch) -> None:
  """Prints a line for each `print_layout`."""
  found = infer(kernel).of if launch.layouts_asked else {}
  for fmt, x in launch.layouts_asked:
    if not isinstance(x, str):
      x = name(found.get(x) or layout.splat(x.rank), x, launch.layouts_named)
    print(fmt.format(x))
