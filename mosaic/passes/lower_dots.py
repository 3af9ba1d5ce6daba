"""Lowers each dot to register-blocked `matmul`s, on pieces that fit in the cache.

The right-hand side is packed into panels one register tile wide. Packing is an ordinary store, so
whatever computes, transposes or converts that operand fuses into it. A dot that is stored, or
added to something and stored, is computed in place.
"""

import collections
from collections.abc import Callable, Sequence

from smalti.mosaic import ir, layout, memory, rewrite
from smalti.mosaic.builder import Builder, Index
from smalti.mosaic.dtypes import DType
from smalti.mosaic.llvm.target import Target

_DEPTH = 256  # Of one piece along the contraction: a tile's rows of it stay in the first cache.
_PACKED_BYTES = 256 << 10  # Of one piece of the right-hand side, which stays in the second.


def run(kernel: ir.Kernel, target: Target) -> None:
  uses = collections.Counter(kernel.body.uses())
  in_place: dict[ir.Op, tuple[ir.Op, int | None]] = {}
  for region in (kernel.body, *(r for op in kernel.body.walk() for r in op.regions)):
    here = set(region.ops)
    for op in region.ops:
      if (found := _stored_dot(op, uses)) and found[0] in here:
        in_place[op] = found
  deferred = {dot for dot, _ in in_place.values()}

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if op in in_place:
      (dot, addend), (out, x) = in_place[op], op.operands
      if addend is not None and x.op is not None:
        b.store(out, x.op.operands[addend])
      b.loc = dot.loc
      _batched(b, target, out, *dot.operands, accumulate=addend is not None)
      return []
    if op.name == "dot" and op not in deferred:
      out = b.alloc(op.result.shape, op.result.dtype)
      _batched(b, target, out, *op.operands, accumulate=False)
      return [b.load(out)]
    return None

  rewrite.rewrite(kernel.body, visit)


def _stored_dot(op: ir.Op, uses: dict[ir.Value, int]) -> tuple[ir.Op, int | None] | None:
  """For a store of `dot` or of `dot + addend`: the dot, and which operand the addend is."""
  if op.name != "store" or len(op.operands) != 2:
    return None
  ref, x = op.operands
  if not x.is_array or uses[x] != 1 or memory.strides(ref)[-1] != 1 or 0 in memory.strides(ref):
    return None
  if dot := x.made_by("dot"):
    return dot, None
  for i, term in enumerate(add.operands if (add := x.made_by("add")) else ()):
    if (dot := term.made_by("dot")) and uses[term] == 1:
      return dot, 1 - i
  return None


def register_tile(target: Target, rows: int, columns: int, dtype: DType) -> layout.Layout:
  """The largest tile of accumulators that leaves registers for one row of each operand."""
  lanes = min(target.vector_bytes // dtype.itemsize, max(2, 1 << (columns - 1).bit_length()))
  vectors = min(target.vector_registers // 8, -(-columns // lanes))
  height = min(rows, 12, (target.vector_registers - vectors - 2) // vectors)
  return layout.simd(2, 1, lanes, (height, vectors))


def _batched(
  b: Builder, target: Target, out: ir.Value, lhs: ir.Value, rhs: ir.Value, *, accumulate: bool
) -> None:
  if out.rank > 2:
    with b.loop(out.shape[0]) as i:
      _batched(b, target, b.at(out, i), b.at(lhs, i), b.at(rhs, i), accumulate=accumulate)
    return
  (m, k), n = lhs.shape, rhs.shape[1]
  tile = register_tile(target, m, n, out.dtype)
  width = tile.tile_shape[1]
  depth = k if k <= 2 * _DEPTH else _DEPTH
  breadth = max(1, _PACKED_BYTES // (depth * width * out.dtype.itemsize)) * width
  if depth < k and not accumulate:
    b.store(out, b.const(0, out.dtype, out.shape))

  def deep_piece(k0: Index, ks: int) -> None:
    left = b.convert(b.slice_dim(lhs, 1, k0, ks), out.dtype)

    def piece(n0: Index, ns: int) -> None:
      right = _pack(b, b.convert(b.slice(rhs, [k0, n0], (ks, ns)), out.dtype), width)
      operands = [b.slice_dim(out, 1, n0, ns), left, right]
      b.op("matmul", operands, accumulate=accumulate or depth < k, layout=tile)

    _in_pieces(b, n, breadth, piece)

  _in_pieces(b, k, depth, deep_piece)


def _in_pieces(b: Builder, total: int, size: int, piece: Callable[[Index, int], None]) -> None:
  count, rest = divmod(total, size)
  if count:
    with b.loop(count) as i:
      piece(b.mul(i, size), size)
  if rest:
    piece(total - rest, rest)


def _pack(b: Builder, x: ir.Value, width: int) -> ir.Value:
  """`x[k, n]` as `[panels, k, width]`, the last panel padded with zeros."""
  k, n = x.shape
  whole, rest = divmod(n, width)
  packed = b.alloc((whole + bool(rest), k, width), x.dtype)
  if whole:
    panels = b.slice(x, [0, 0], (whole, k, width), ((1, width), (0, 1), (1, 1)))
    b.store(b.slice_dim(packed, 0, 0, whole), panels)
  if rest:
    last = b.at(packed, whole)
    b.store(last, b.const(0, x.dtype, last.shape))
    b.store(b.slice_dim(last, 1, 0, rest), b.slice_dim(x, 1, n - rest, rest))
  return b.load(packed)
