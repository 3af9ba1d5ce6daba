"""How a dot of given operands is best computed on a target, and about how long that takes."""

import dataclasses
import itertools

from smalti.mosaic import ir, layout
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.cpu.llvm import dot_products
from smalti.mosaic.cpu.llvm.target import Target
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.dtypes import BOOL, DType

# Two multiply-adds start in each cycle and take four, so fewer accumulators than this stall.
_IN_FLIGHT = 8
_TRANSPOSE_CYCLES = 3  # For each register.
_MAX_HEIGHT = 8  # A tile's rows may all fall in one set of the first cache, which has 8 ways.
_FIRST_CACHE_BYTES = 32 << 10


@dataclasses.dataclass(frozen=True)
class Source:
  """The memory that a tile is chiefly computed from, element for element."""

  ref: ir.Value
  where: IndexMap
  verbatim: bool  # Whether the tile is that memory, unchanged.

  @property
  def strides(self) -> memory.Strides:
    return memory.strides_along(self.where.axes, memory.strides(self.ref))


def source_of(x: ir.Value) -> Source | None:
  where, verbatim = IndexMap.identity(x.shape), True
  while (op := x.op) is not None and x.is_array:
    if isinstance(op, ops.Load):
      return Source(op.ref, where, verbatim)
    if isinstance(op, ops.Derived) and (move := IndexMap.of(op)):
      x, where = op.source, where.then(move)
    elif isinstance(op, ops.Elementwise):
      operands = op.args[1:] if op.kind == "select" else op.args
      x, verbatim = min(operands, key=lambda v: bool(v.made_by(ops.Broadcast, ops.Iota))), False
    else:
      break
  return None


def is_uncached(x: ir.Value) -> bool:
  """Whether `x` is read as it is from the call's own memory, and too large for the first cache."""
  source = source_of(x)
  if source is None or not source.verbatim or x.size * x.dtype.itemsize <= _FIRST_CACHE_BYTES:
    return False
  return memory.is_operand(source.ref)


def is_masked(x: ir.Value, limit: int = 64) -> bool:
  """Whether a boolean is among the nearest `limit` tiles that `x` is computed from."""
  found = [x]
  for x in itertools.islice(found, limit):
    if x.dtype is BOOL:
      return True
    if op := x.made_by(ops.Elementwise, ops.Transpose, ops.Reshape, ops.Slice):
      found += (operand for operand in op.operands if operand.is_array and operand not in found)
  return False


def grain(x: ir.Value) -> int:
  """The dimension along which `x` is cheapest to produce."""
  if (source := source_of(x)) and 1 in source.strides:
    return source.strides.index(1)
  op = x.made_by(ops.Transpose)
  return op.order.index(grain(op.source)) if op else x.rank - 1


@dataclasses.dataclass(frozen=True)
class Plan:
  tile: layout.Layout  # Of the accumulators.
  product: dot_products.DotProduct | None
  packs: bool  # Whether the right-hand side is copied into panels, or read where it lies.
  streams: bool  # Whether it is read where it lies from uncached memory, so best row by row.
  cycles: float


def _register_tile(target: Target, m: int, n: int, dtype: DType) -> layout.Layout:
  """The most accumulators that leave registers for one row of the panel and two to work in."""
  lanes = min(target.vector_bytes // dtype.itemsize, max(2, 1 << (n - 1).bit_length()))
  free = target.vector_registers - 2
  vectors = target.vector_registers // 8
  while m * vectors < _IN_FLIGHT and 2 * vectors * (m + 1) <= free:
    vectors *= 2
  vectors = min(vectors, -(-n // lanes))
  tallest = min(_MAX_HEIGHT, free // vectors - 1)
  # Where there are few tiles, equal ones beat tall ones with a short one left over.
  height = -(-m // -(-m // tallest)) if m < 4 * tallest else tallest
  return layout.simd(2, 1, lanes, (height, vectors))


def plan(target: Target, lhs: ir.Value, rhs: ir.Value, dtype: DType) -> Plan:
  (m, k), n = lhs.shape[-2:], rhs.shape[-1]
  tile = _register_tile(target, m, n, dtype)
  (height, vectors), width = tile.register_tile, tile.tile_shape[1]
  product = dot_products.select(target, lhs.dtype, rhs.dtype, dtype)
  if product and (product.lanes != tile.lanes or k % product.group):
    product = None

  source = source_of(rhs)
  in_rows = source is not None and source.verbatim and source.strides[-1] == 1
  packs = not (in_rows and rhs.dtype is dtype and n % width == 0 and m <= 2 * height)

  registers = k * -(-n // tile.lanes) / (product.group if product else 1)
  per_step = max(height * vectors, height + vectors, _IN_FLIGHT) / 2
  cycles = registers / vectors * -(-m // height) * per_step
  if packs:
    cycles += registers * (1 if grain(rhs) == rhs.rank - 1 else _TRANSPOSE_CYCLES)
  source = source_of(lhs)
  if not (source and source.verbatim and lhs.dtype is dtype):
    cycles += m * k * dtype.itemsize / target.vector_bytes
  return Plan(tile, product, packs, not packs and is_uncached(rhs), cycles)


def transpose_cycles(target: Target, x: ir.Value) -> float:
  rows, columns = x.shape[-2:]
  return _TRANSPOSE_CYCLES * rows * columns * x.dtype.itemsize / target.vector_bytes
