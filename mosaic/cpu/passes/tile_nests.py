"""Gives each nest its register tile and its order of loops, now that all strides are known.

A nest that walks memory against its grain takes a square tile of registers, to transpose it. That
multiplies its code, so a long nest has the transpose done for it by a nest that only copies.

    nest() {shape=(64, 512), layout=(1, lane8)}
becomes
    nest() {shape=(64, 512), layout=(1, reg4 lane8), order=(0, 1)}
"""

import math

from smalti.mosaic import ir, layout
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu import cost
from smalti.mosaic.cpu.llvm.views import CACHE_LINE
from smalti.mosaic.cpu.ops import Accumulate, Nest, Read, Write
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder

_LONG = 12  # The work of a nest that is not worth repeating for each row of a square tile.
_WORTH_UNROLLING = 4096  # Elements.
_UNROLLING = ((4, 40), (2, 400))  # Registers at once, and the most work for each.
_PAGE = 4096


def run(kernel: ir.Kernel) -> None:
  def visit(b: Builder, op: ir.Op) -> None:
    if isinstance(op, Nest) and not op.dot:
      if cost.of_element(op) > _LONG:
        for access in op.accesses:
          if isinstance(access, Read) and _cross_dim(op, access) is not None:
            access.ref = _transposed_copy(b, op, access.ref)
      _tile(op)

  rewrite.rewrite(kernel.body, visit)


def _cross_dim(nest: Nest, access: ops.Access) -> int | None:
  """The dimension along which an access is contiguous, if it is not so along the lanes."""
  lane_dim, strides = nest.layout.lane_dim, memory.strides(access.ref)
  if lane_dim is None or strides[lane_dim] in (0, 1) or isinstance(access, Accumulate):
    return None
  if isinstance(access, Write) and access.mask is not None:
    return None
  return next((d for d, s in enumerate(strides) if s == 1 and nest.shape[d] > 1), None)


def _transposed_copy(b: Builder, nest: Nest, ref: ir.Value) -> ir.Value:
  lane_dim = nest.layout.lane_dim
  shape = tuple(1 if s == 0 else n for n, s in zip(ref.shape, memory.strides(ref)))
  order = sorted(range(ref.rank), key=lambda d: d == lane_dim)
  dense = dict(zip(order, memory.dense_strides([shape[d] for d in order])))
  strides = tuple(dense[d] for d in range(ref.rank))
  copy = b.value(ops.Alloc(strides=strides), ir.Ref(shape, ref.dtype))
  source = b.slice(ref, [0] * ref.rank, shape)
  with b.inside(ir.Region()) as body:
    b.op(Write(copy, b.value(Read(source), ir.Tile((), ref.dtype))))
  _tile(b.op(Nest(shape, body, chosen_layout=nest.layout)))
  axes = tuple((d, 1) if n > 1 else (None, 0) for d, n in enumerate(shape))
  return b.slice(copy, [0] * ref.rank, ref.shape, axes)


def _tile(nest: Nest) -> None:
  shape, body = nest.shape, nest.body
  lane_dim, lanes = nest.layout.lane_dim, nest.layout.lanes
  reduced = next((op.dims for op in nest.reductions), ())
  scatters = any(isinstance(op, ops.Scatter) for op in body.ops)
  tile, work, strips = [1] * len(shape), cost.of_element(nest), nest.strips
  crossed = [d for op in nest.accesses if (d := _cross_dim(nest, op)) is not None]
  if crossed and work <= 2 * _LONG and not scatters:
    lanes = min(lanes, 16)
    tile[crossed[0]] = lanes
  elif lane_dim is not None and math.prod(shape) * strips >= _WORTH_UNROLLING:
    # Several registers at once hide the latency of a reduction or of a long expression.
    unroll = next((count for count, limit in _UNROLLING if work <= limit), 1)
    registers = max(1, shape[lane_dim] // lanes)
    tile[lane_dim] = unroll if registers >= 4 * unroll else math.gcd(unroll, registers)

  # The loops follow the memory that is least likely to be in the cache.
  refs = [op.ref for op in nest.accesses]
  leading = [memory.strides(ref) for ref in sorted(refs, key=memory.is_temporary)]
  leading.sort(key=lambda strides: strides.count(0) > shape.count(1))

  def depth(d: int) -> tuple[float, ...]:
    stride = 0 if scatters or not leading else leading[0][d]
    return d in reduced, d == lane_dim, -math.inf if stride is None else -abs(stride)

  nest.chosen_layout = layout.simd(len(shape), lane_dim, lanes, tile)
  nest.order = tuple(sorted(range(len(shape)), key=depth))
  for op in nest.accesses:
    if not isinstance(op, Accumulate) and (ahead := _prefetch_distance(nest, op.ref)):
      op.prefetch = ahead


def _prefetch_distance(nest: Nest, ref: ir.Value) -> int | None:
  """How many bytes ahead to prefetch an operand whose rows are too short and far apart for the
  processor to see them coming."""
  size = ref.size * ref.dtype.itemsize * nest.strips
  if not memory.is_operand(ref) or size < _PAGE * 4:
    return None
  row = ref.dtype.itemsize
  strides = [None if s is None else s * ref.dtype.itemsize for s in memory.strides(ref)]
  for d in reversed(nest.order):
    stride = strides[d]
    if ref.shape[d] == 1 or stride == 0:
      continue
    if stride != row:
      is_broken = stride is not None and CACHE_LINE <= row < _PAGE and stride >= 2 * row
      return stride * -(-_PAGE // row) if stride and is_broken else None
    row *= ref.shape[d]
  return None
