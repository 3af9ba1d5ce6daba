"""Keeps a kernel inside its own memory.

A write, copy or block index that is not provably in range gets a check. A read gets a guard,
because working kernels read past the end and discard what they find.
"""

import dataclasses

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, memory
from smalti.mosaic.analysis.affine import Linear
from smalti.mosaic.ir import dtypes, intervals, ops, rewrite
from smalti.mosaic.ir.builder import Builder


def run(kernel: ir.Kernel) -> None:
  stored_later = _loads_of_what_is_stored_later(kernel.body)

  def visit(b: Builder, op: ir.Op) -> None:
    match op:
      case ops.Block():
        _check_block(b, op)
      case ops.Copy():
        _check_copy(b, op)
      case ops.SemaphoreOp():
        bounds.check_window(b, op.cell, "use of")
      case ops.Load(out_of_range=ops.OutOfRange.FAIL):
        bounds.check_window(b, op.ref, "copy from")
      case ops.Gather(out_of_range=ops.OutOfRange.FAIL):
        bounds.check_elements(b, op.ref, op.indices, b.const(1, dtypes.BOOL), "copy from")
      case ops.Gather():
        sized = zip(op.indices, op.ref.shape)
        op.indices = [b.clamp(i, 0, min(n - 1, i.dtype.limits[1])) for i, n in sized]
        op.ref = _guarded(b, op.ref)
      case ops.Load() if op not in stored_later:
        op.ref = _guarded(b, op.ref)
      case ops.Store(ref=ref, mask=ir.Value() as mask):
        with b.when(b.apply("not", bounds.is_inside(b, ref))):
          everywhere = [b.iota(ref.shape, d) for d in range(ref.rank)]
          bounds.check_elements(b, ref, everywhere, mask, "write to")
      case ops.Load() | ops.Store():
        bounds.check_window(b, op.ref, "write to")
      case ops.Scatter():
        bounds.check_elements(b, op.ref, op.indices, op.mask, "write to")

  rewrite.rewrite(kernel.body, visit)


def _loads_of_what_is_stored_later(body: ir.Region) -> set[ops.Load]:
  """These can take the store's check for a guard, which lets `ref[i] += x` work in place."""
  loads = set()
  for region in body.regions():
    stored = {}
    for op in reversed(region.ops):
      if isinstance(op, ops.Store) and op.mask is None:
        stored[op.ref] = op.loc
      elif isinstance(op, ops.Load) and stored.get(op.ref) == op.loc:
        loads.add(op)
  return loads


def _guarded(b: Builder, ref: ir.Value) -> ir.Value:
  if bounds.is_surely_inside(b, ref):
    return ref
  return b.value(ops.Guard(ref, _whole(b, ref)), ref.type)


def _whole(b: Builder, ref: ir.Value) -> ir.Value:
  """The root of `ref`, on the device or core where `ref` is."""
  op = memory.definition(ref)
  if isinstance(op, ops.Buffer) or not isinstance(op, ops.Derived):
    return ref
  root = _whole(b, op.source)
  if not isinstance(op, ops.Peer):
    return root
  return b.value(dataclasses.replace(op, source=root), root.type)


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


def _check_block(b: Builder, op: ops.Block) -> None:
  """A block may overhang the end of its padded array, but it must start inside."""
  array, starts = op.source, op.starts
  conditions = []
  walked = {dim for dim, _ in op.axes}  # Along these, even an empty array has a block.
  for dim, (start, n, (before, after)) in enumerate(zip(starts, array.shape, op.padding)):
    end = max(int(dim in walked), n + after)
    conditions += [b.apply("ge", start, -before), b.apply("lt", start, end)]
  b.check(
    b.all(conditions),
    f"out of bounds block index for {bounds.describe(op.result)}: the block would start at "
    f"[{', '.join(['{}'] * array.rank)}] in an array of shape {array.shape} (is the grid too "
    "large, or does the index map count elements in place of blocks?)",
    starts,
  )
