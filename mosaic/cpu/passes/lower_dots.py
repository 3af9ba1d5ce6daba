"""Lowers each dot to register-blocked `matmul`s, on pieces that fit in the cache.

The right-hand side is packed into panels one register tile wide. Packing is an ordinary store, so
whatever computes, transposes or converts that operand fuses into it. A dot that is stored, or
added to something and stored, is computed in place, unless a sum of floats would then be rounded
to the addend's precision once for each piece of the contraction.

    store(%o, dot(%a, %b))
becomes, for each piece of %b,
    %panels = alloc();  store(%panels, slice(%b));  matmul(view(%o), slice(%a), load(%panels))
"""

import collections
from collections.abc import Callable, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.cpu import caches, dot_plans
from smalti.mosaic.cpu.llvm.target import Target
from smalti.mosaic.cpu.ops import Matmul, PartialDot
from smalti.mosaic.ir import dtypes, ops, rewrite
from smalti.mosaic.ir.builder import Builder, Index

_DEPTH = 512  # Of one piece along the contraction: a tile's rows of it stay in the first cache.
# The same, for a right-hand side that is read once, from memory. The processor sees this many rows
# coming, but not a column of hundreds.
_STREAMED_DEPTH = 8
# So many pieces of the right-hand side would fill the second cache. It has to hold one, the rows
# that the next is packed from, and whatever passes through.
_PIECES_IN_CACHE = 4
_LEAST_CACHE_BYTES = 512 << 10  # Narrower pieces would read the left-hand side too often.
_WORTH_TRIMMING = 64  # The least depth and breadth at which it pays to look for zeros.


def run(kernel: ir.Kernel, target: Target) -> None:
  uses = collections.Counter(kernel.body.uses())
  in_place: dict[ir.Op, tuple[ops.Dot, int | None]] = {}
  for region in kernel.body.regions():
    here = set(region.ops)
    for op in region.ops:
      if (found := _stored_dot(op, uses, target)) and found[0] in here:
        in_place[op] = found
  deferred = {dot for dot, _ in in_place.values()}

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if isinstance(op, ops.Store) and op in in_place:
      (dot, addend), out = in_place[op], op.ref
      if addend is not None and (add := ops.computing(op.value, "add")):
        b.store(out, add.args[addend])
      b.loc = dot.loc
      _batched(b, target, out, dot.lhs, dot.rhs, addend is not None, _wanted(dot))
      return []
    if isinstance(op, ops.Dot) and op not in deferred:
      out = b.alloc(op.result.shape, op.result.dtype)
      _batched(b, target, out, op.lhs, op.rhs, False, _wanted(op))
      return [b.load(out)]
    return None

  rewrite.rewrite(kernel.body, visit)


def _wanted(dot: ops.Dot) -> ir.Value | None:
  return dot.wanted if isinstance(dot, PartialDot) else None


def _stored_dot(
  op: ir.Op, uses: dict[ir.Value, int], target: Target
) -> tuple[ops.Dot, int | None] | None:
  """For a store of `dot` or of `dot + addend`: the dot, and which operand the addend is."""
  if not isinstance(op, ops.Store) or op.mask is not None:
    return None
  ref, x = op.ref, op.value
  if not x.is_array or uses[x] != 1 or memory.strides(ref)[-1] != 1 or 0 in memory.strides(ref):
    return None
  if dot := x.made_by(ops.Dot):
    return dot, None
  for i, term in enumerate(add.args if (add := ops.computing(x, "add")) else ()):
    if (dot := term.made_by(ops.Dot)) and uses[term] == 1:
      k, plan = dot.lhs.shape[-1], dot_plans.plan(target, dot.lhs, dot.rhs, x.dtype)
      return None if x.dtype.is_float and _depth(plan, k) < k else (dot, 1 - i)
  return None


def _depth(plan: dot_plans.Plan, k: int) -> int:
  """Of each piece along the contraction."""
  if plan.streams:
    return min(k, _STREAMED_DEPTH)
  return min(k, _DEPTH * (plan.product.group if plan.product else 1))


def _batched(
  b: Builder,
  target: Target,
  out: ir.Value,
  lhs: ir.Value,
  rhs: ir.Value,
  accumulate: bool,
  wanted: ir.Value | None = None,
) -> None:
  if out.rank > 2:
    with b.loop(out.shape[0]) as i:
      _batched(b, target, b.at(out, i), b.at(lhs, i), b.at(rhs, i), accumulate)
    return
  plan = dot_plans.plan(target, lhs, rhs, out.dtype)
  (k, n), width, product = rhs.shape, plan.tile.tile_shape[1], plan.product
  group, depth = product.group if product else 1, _depth(plan, k)
  panel = depth * width * out.dtype.itemsize // group
  room = max(target.second_cache_bytes, _LEAST_CACHE_BYTES) // _PIECES_IN_CACHE
  breadth = max(1, room // panel) * width
  trims = out.dtype.is_float and not product and min(depth, n) >= _WORTH_TRIMMING
  masked = trims and dot_plans.is_masked(lhs)

  def deep_piece(k0: Index, ks: int) -> None:
    rows, adds = b.slice_dim(lhs, 1, k0, ks), b.apply("ge", b.index(k0), int(not accumulate))
    left = _words(b, b.convert(rows, product.lhs), 1) if product else b.convert(rows, out.dtype)
    if left is rows and dot_plans.grain(rows) == 0:
      if n > 2 * breadth:  # Each piece would gather its tiles' rows from the columns again.
        left = b.load(_by_rows(b, rows))
      elif dot_plans.is_uncached(rows):  # Those rows take a few bytes from each of many pages.
        left = b.load(b.spill(rows))

    def piece(n0: Index, ns: int) -> None:
      columns = b.slice(rhs, [k0, n0], (ks, ns))
      right = b.convert(columns, product.rhs if product else out.dtype)
      right = _words(b, right, 0) if product else right
      panels = _pack(b, right, width) if plan.packs else _panels(b, right, width)
      copied = [columns] if left is rows or breadth < n else [columns, rows]
      upcoming = [ref for x in copied if (ref := _upcoming(b, x))]
      part = b.slice_dim(out, 1, n0, ns)
      cells = wanted and b.slice_dim(wanted, 1, b.apply("div", b.index(n0), width), -(-ns // width))
      b.op(Matmul(part, left, panels, upcoming, adds, plan.tile, product, masked, cells))

    _in_pieces(b, n, breadth, piece)

  _in_pieces(b, k, depth, deep_piece)


def _in_pieces(b: Builder, total: int, size: int, piece: Callable[[Index, int], None]) -> None:
  count, rest = divmod(total, size)
  if count:
    with b.loop(count) as i:
      piece(b.mul(i, size), size)
  if rest:
    piece(total - rest, rest)


def _by_rows(b: Builder, x: ir.Value) -> ir.Value:
  b.store(ref := b.value(ops.Alloc(strides=caches.strides(x, 1)), ir.Ref(x.shape, x.dtype)), x)
  return ref


def _words(b: Builder, x: ir.Value, dim: int) -> ir.Value:
  """`x` with neighbours along `dim` packed into 32 bits, the first lowest."""
  group = 32 // x.dtype.bits
  shape = tuple(n // group if d == dim else n for d, n in enumerate(x.shape))
  if dot_plans.grain(x) == dim:  # They are neighbours in memory too.
    order = (1 - dim, dim)
    words = b.regroup(b.spill(b.transpose(x, order)), [shape[d] for d in order], dtypes.U32)
    return b.transpose(b.load(words), order)
  bits, word = b.bitcast(x, dtypes.unsigned(x.dtype.bits)), b.const(0, dtypes.U32)
  axes = tuple((d, group if d == dim else 1) for d in range(2))
  for i in range(group):
    part = b.slice(bits, [i * (d == dim) for d in range(2)], shape, axes)
    word = b.apply("or", word, b.apply("shl", b.convert(part, dtypes.U32), i * x.dtype.bits))
  return word


def _panels(b: Builder, x: ir.Value, width: int) -> ir.Value:
  """The whole panels of `x[k, n]`, as `[panels, k, width]`."""
  k, n = x.shape
  return b.slice(x, [0, 0], (n // width, k, width), ((1, width), (0, 1), (1, 1)))


def _pack(b: Builder, x: ir.Value, width: int) -> ir.Value:
  """A copy of the panels of `x`, the last one padded with zeros."""
  k, n = x.shape
  whole, rest = divmod(n, width)
  packed = b.alloc((whole + bool(rest), k, width), x.dtype)
  if whole:
    b.store(b.slice_dim(packed, 0, 0, whole), _panels(b, x, width))
  if rest:
    last = b.at(packed, whole)
    b.store(last, b.const(0, x.dtype, last.shape))
    b.store(b.slice_dim(last, 1, 0, rest), b.slice_dim(x, 1, n - rest, rest))
  return b.load(packed)


def _upcoming(b: Builder, x: ir.Value) -> ir.Value | None:
  """The rows of uncached memory that `x` will probably be read from the next time round.

  The guess is that the innermost loop's counter goes up by one. It is only prefetched, so it need
  not be in range.
  """
  source = dot_plans.source_of(x)
  if source is None or 1 not in source.strides:
    return None
  base, where = source.ref, source.where
  if memory.is_operand(base):  # Not for scratch, whose other slots may have copies in flight.
    base, outer = memory.locate(base)
    where = where.then(outer)
  elif not caches.outgrows_a_core(base):
    return None
  indices = [value for start in where.starts for value, _ in start.terms]
  if not indices:
    return None
  fastest = max(indices, key=lambda value: (value.op is None, value.serial))
  starts = [start + start.factor(fastest) for start in where.starts]
  order = (0, 1) if source.strides[1] == 1 else (1, 0)
  shape, axes = [where.shape[d] for d in order], tuple(where.axes[d] for d in order)
  return IndexMap.make(shape, starts, axes).apply(b, base)
