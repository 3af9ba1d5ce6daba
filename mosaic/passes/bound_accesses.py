"""Keeps a kernel inside its own memory, wherever intervals do not prove that it stays there.

A write, a copy or a block index that is out of range fails the call. A read does so only if its
`out_of_range` says to, because working kernels read past the end and discard what they find.
Otherwise the elements that are outside their buffer are the kernel's `fill`.

    %x = load(%a[%i : %i + 8])          %spare = alloc()
    store(%o[%j : %j + 8], %x)          if not %inside:
                                          store(%spare, nan)
                                          copy(%spare[...], %a[...])      the part that is inside
                                        %x = load(choose(%inside, %a[%i : %i + 8], %spare))
                                        check(0 <= %j <= 24)
                                        store(%o[%j : %j + 8], %x)
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, memory, peers, shards
from smalti.mosaic.analysis.affine import IndexMap, Linear
from smalti.mosaic.ir import builder, dtypes, intervals, ops, rewrite
from smalti.mosaic.ir.builder import Builder

_SHORTEST_COPIED_ROW = 16


def run(kernel: ir.Kernel) -> None:
  updates, pointers = _updates(kernel.body), _pointers(kernel.body)

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    match op:
      case ops.Block():
        _check_block(b, kernel, op)
      case ops.Copy():
        _check_copy(b, op)
      case ops.SemaphoreOp():
        bounds.check_window(b, op.cell, "use of")
      case ops.Load(out_of_range=ops.OutOfRange.FAIL):
        bounds.check_window(b, op.ref, "copy from")
      case ops.Gather(out_of_range=ops.OutOfRange.FAIL):
        bounds.check_elements(b, op.ref, op.indices, b.const(1, dtypes.BOOL), "copy from")
      case ops.Load() if op in updates:
        b.loc = updates[op].loc
        bounds.check_window(b, op.ref, "write to")
      case ops.Load() if not bounds.is_surely_inside(b, op.ref):
        return [_load(b, *_locate(op.ref, pointers), kernel.fill)]
      case ops.Gather() if memory.is_temporary(op.ref):
        op.indices = _clamped(b, op.indices, op.ref.shape)
      case ops.Gather():
        ref, indices = op.ref, op.indices
        if memory.locate(ref)[0] in pointers:
          while window := ref.made_by(ops.Window):
            indices = bounds.source_indices(b, window, [b.index(i) for i in indices])
            ref = window.source
        return [_gather(b, ref, indices, op.result.shape, kernel.fill)]
      case ops.Store(ref=ref, mask=ir.Value() as mask):
        with b.when(b.apply("not", bounds.is_inside(b, ref))):
          everywhere = [b.iota(ref.shape, d) for d in range(ref.rank)]
          bounds.check_elements(b, ref, everywhere, mask, "write to")
      case ops.Store():
        bounds.check_window(b, op.ref, "write to")
      case ops.Scatter():
        bounds.check_elements(b, op.ref, op.indices, op.mask, "write to")
    return None

  rewrite.rewrite(kernel.body, visit)


def _updates(body: ir.Region) -> dict[ops.Load, ops.Store]:
  """The loads that a store to the same ref is sure to follow, with no effect to be seen between.

  The store's check moves up to the load, which lets `ref[i] += x` work in place.
  """
  found = {}
  for region in body.regions():
    stores: dict[ir.Value, ops.Store] = {}
    for op in reversed(region.ops):
      if isinstance(op, ops.Store) and op.mask is None:
        stores[op.ref] = op
      elif isinstance(op, ops.Load) and op.ref in stores:
        found[op] = stores[op.ref]
      elif stores and any(inner.has_side_effect for inner in op.walk()):
        stores = {}
  return found


def _pointers(body: ir.Region) -> dict[ir.Value, ops.Block]:
  """The blocks that only point into an array that nothing writes. A read may leave those."""
  every = [op for op in body.walk() if isinstance(op, ops.Block)]
  in_place = [op for op in every if op.contents is ops.Contents.IN_PLACE]
  if not in_place:
    return {}
  written = memory.written_roots(body.walk()) | {op.source for op in every if op.output}
  return {op.result: op for op in in_place if op.source not in written}


def _locate(ref: ir.Value, pointers: dict[ir.Value, ops.Block]) -> tuple[ir.Value, IndexMap]:
  """As on a chip, a read may leave the view that it is taken from, if it stays in the buffer."""
  base, where = memory.locate(ref)
  block = pointers.get(base)
  return (block.source, where.then(IndexMap.of_window(block))) if block else (base, where)


def _load(b: Builder, base: ir.Value, where: IndexMap, fill: ir.Fill) -> ir.Value:
  ref = where.apply(b, base)
  if (inside := bounds.is_inside(b, ref)).known == 1:
    return b.load(ref)
  if ref.size == 1:
    return b.broadcast(_gather(b, ref, [b.index(0)] * ref.rank, (), fill), ref.shape)
  spare = b.alloc(ref.shape, ref.dtype)
  with b.when(b.apply("not", inside)):
    if bounds.is_dense_window(where) and bounds.is_surely_inside(b, base):
      _fill(b, spare, fill.of(ref.dtype))
      bounds.copy_overlap(b, spare, base, where)
    else:
      everywhere = [b.iota(ref.shape, d) for d in range(ref.rank)]
      b.store(spare, _gather(b, ref, everywhere, ref.shape, fill))
  return b.load(spare if inside.known == 0 else b.value(ops.Choose(inside, ref, spare), ref.type))


def _fill(b: Builder, ref: ir.Value, value: float) -> None:
  """Rows are copied where that is fast, since a copy takes no time to compile."""
  if _SHORTEST_COPIED_ROW <= ref.shape[-1] <= builder.LONGEST_CONSTANT_ROW:
    b.copy(ref, b.constant_ref(value, ref.dtype, ref.shape), ref.shape)
  else:
    b.store(ref, b.const(value, ref.dtype, ref.shape))


def _clamped(b: Builder, indices: Sequence[ir.Value], shape: ir.Shape) -> list[ir.Value]:
  return [b.clamp(i, 0, min(n - 1, i.dtype.limits[1])) for i, n in zip(indices, shape)]


def _gather(
  b: Builder, ref: ir.Value, indices: Sequence[ir.Value], shape: ir.Shape, fill: ir.Fill
) -> ir.Value:
  """Follows the indices to a ref that is inside its buffer, and reads the nearest elements."""
  in_range: list[ir.Value] = []

  def clamped(indices: Sequence[ir.Value], bound: ir.Value) -> list[ir.Value]:
    nearest = _clamped(b, indices, bound.shape)
    in_range.extend(b.apply("eq", i, j) for i, j in zip(indices, nearest) if i is not j)
    return nearest

  source, indices = ref, clamped(indices, ref)
  if not bounds.is_surely_inside(b, ref):
    while op := source.made_by(ops.View, ops.Regroup, ops.Peer):
      source, indices = op.source, bounds.source_indices(b, op, [b.index(i) for i in indices])
      indices = indices if source.made_by(ops.View, ops.Peer) else clamped(indices, source)
    source = peers.beside(b, ref, source)
  filler = b.const(fill.of(ref.dtype), ref.dtype, shape)
  return (
    b.select(b.all(in_range), b.gather(source, indices, shape), filler) if source.size else filler
  )


def _check_copy(b: Builder, op: ops.Copy) -> None:
  dst, src, sizes = op.dst, op.src, op.sizes
  for size in (size for size in sizes if intervals.of(size)[0] < 0):
    message = f"out of bounds copy to {bounds.describe(dst)}: its size {{}} is negative"
    b.check(b.apply("ge", size, 0), message, [size])
  doubtful = [b.apply("gt", size, 0) for size in sizes if intervals.of(size)[0] <= 0]
  empty = b.apply("not", b.all(doubtful)) if doubtful else None
  if empty is None or empty.known != 1:
    extents = [Linear.of(size) for size in sizes]
    for ref, action in (src, "copy from"), (dst, "copy to"):
      bounds.check_window(b, ref, action, extents, empty)


def _check_block(b: Builder, kernel: ir.Kernel, op: ops.Block) -> None:
  """A block may overhang the end of its padded array, but it must start inside."""
  array, starts = op.source, op.starts
  conditions = []
  walked = {dim for dim, _ in op.axes}  # Along these, even an empty array has a block.
  for dim, (start, n, (before, after)) in enumerate(zip(starts, array.shape, op.padding)):
    end = max(int(dim in walked), n + after)
    conditions += [b.apply("ge", start, -before), b.apply("lt", start, end)]
  inside = b.all(conditions)
  if inside.known == 1:
    return
  b.check(
    inside,
    f"out of bounds block index for {bounds.describe(op.result)}: the block would start at "
    f"[{', '.join(['{}'] * array.rank)}] in an array of shape {shards.whole_shape(array)} (is the "
    "grid too large, or does the index map count elements in place of blocks?)",
    list(map(b.add, starts, shards.origin(b, kernel, array))),
  )
