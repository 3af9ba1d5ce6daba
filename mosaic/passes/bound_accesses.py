"""Keeps a kernel inside its own memory.

A write, copy or block index that is not provably in range gets a check. A read gets a guard,
because working kernels read past the end and discard what they find.
"""

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, memory
from smalti.mosaic.analysis.affine import Linear
from smalti.mosaic.ir import dtypes, intervals, ops, rewrite
from smalti.mosaic.ir.builder import Builder


def run(kernel: ir.Kernel) -> None:
  stored_later = _loads_of_what_is_stored_later(kernel.body)

  def visit(b: Builder, op: ir.Op) -> None:
    if op.name == "block":
      _check_block(b, op)
    elif op.name == "copy":
      _check_copy(b, op)
    elif op.name == "call":
      for ref in memory.refs_written(op):
        bounds.check_window(b, ref, "use of")
    elif op.name == "load" and "checked" in op.attrs:
      bounds.check_window(b, op.operands[0], op["checked"])
    elif op.name == "gather" and "checked" in op.attrs:
      bounds.check_elements(
        b, op.operands[0], op.operands[1:], b.const(1, dtypes.BOOL), op["checked"]
      )
    elif op.name == "gather":
      ref, *indices = op.operands
      clamped = [b.clamp(i, 0, min(n - 1, i.dtype.limits[1])) for i, n in zip(indices, ref.shape)]
      op.operands = [_guarded(b, ref), *clamped]
    elif op.name == "load" and op not in stored_later:
      op.operands[0] = _guarded(b, op.operands[0])
    elif op.name == "store" and len(op.operands) == 3:
      ref, _, mask = op.operands
      with b.when(b.apply("not", bounds.is_inside(b, ref))):
        bounds.check_elements(
          b, ref, [b.iota(ref.shape, d) for d in range(ref.rank)], mask, "write to"
        )
    elif op.name in ("load", "store"):
      bounds.check_window(b, op.operands[0], "write to")
    elif ops.SPECS[op.name].writes:  # A scatter, or its like.
      ref, _, mask, *indices = op.operands
      bounds.check_elements(b, ref, indices, mask, "write to")

  rewrite.rewrite(kernel.body, visit)


def _loads_of_what_is_stored_later(body: ir.Region) -> set[ir.Op]:
  """These can take the store's check for a guard, which lets `ref[i] += x` work in place."""
  loads = set()
  for region in body.regions():
    stored = {}
    for op in reversed(region.ops):
      if op.name == "store" and len(op.operands) == 2:
        stored[op.operands[0]] = op.loc
      elif op.name == "load" and stored.get(op.operands[0]) == op.loc:
        loads.add(op)
  return loads


def _guarded(b: Builder, ref: ir.Value) -> ir.Value:
  if bounds.is_surely_inside(b, ref):
    return ref
  return b.value("guard", [ref, _whole(b, ref)], ref.type)


def _whole(b: Builder, ref: ir.Value) -> ir.Value:
  """The root of `ref`, on the device or core where `ref` is."""
  op = memory.definition(ref)
  if not (op.operands and op.operands[0].is_ref) or op.name == "block":
    return ref
  root = _whole(b, op.operands[0])
  if op.name != "peer":
    return root
  return b.value("peer", [root, *op.operands[1:]], root.type, **op.attrs)


def _check_copy(b: Builder, op: ir.Op) -> None:
  dst, src, *sizes = op.operands
  for size in (size for size in sizes if intervals.of(size)[0] < 0):
    message = f"out of bounds copy to {bounds.describe(dst)}: its size {{}} is negative"
    b.check(b.apply("ge", size, 0), message, [size])
  doubtful = [b.apply("gt", size, 0) for size in sizes if intervals.of(size)[0] <= 0]
  empty = b.apply("not", b.all(doubtful)) if doubtful else None
  if empty is None or empty.known != 1:
    extents = [Linear.of(size) for size in sizes]
    for ref, action in (src, "copy from"), (dst, "copy to"):
      bounds.check_window(b, ref, action, extents, empty)


def _check_block(b: Builder, op: ir.Op) -> None:
  """A block may overhang the end of its padded array, but it must start inside."""
  array, *starts = op.operands
  conditions = []
  walked = {dim for dim, _ in op["axes"]}  # Along these, even an empty array has a block.
  for dim, (start, n, (before, after)) in enumerate(zip(starts, array.shape, op["padding"])):
    end = max(int(dim in walked), n + after)
    conditions += [b.apply("ge", start, -before), b.apply("lt", start, end)]
  b.check(
    b.all(conditions),
    f"out of bounds block index for {bounds.describe(op.result)}: the block would start at "
    f"[{', '.join(['{}'] * array.rank)}] in an array of shape {array.shape} (is the grid too "
    "large, or does the index map count elements in place of blocks?)",
    starts,
  )
