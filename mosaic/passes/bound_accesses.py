"""Keeps a kernel inside its own memory.

A write, copy or block index that is not provably in range gets a check. A read gets a guard,
because working kernels read past the end and discard what they find.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from smalti.mosaic import dtypes, intervals, ir, memory, ops, rewrite
from smalti.mosaic.affine import IndexMap, Linear
from smalti.mosaic.builder import Builder


def run(kernel: ir.Kernel) -> None:
  stored_later = _loads_of_what_is_stored_later(kernel.body)

  def visit(b: Builder, op: ir.Op) -> None:
    if op.name == "block":
      _check_block(b, op)
    elif op.name == "copy":
      _check_copy(b, op)
    elif op.name == "call":
      for ref in memory.refs_written(op):
        check_window(b, ref, "use of")
    elif op.name == "load" and "checked" in op.attrs:
      check_window(b, op.operands[0], op["checked"])
    elif op.name == "gather" and "checked" in op.attrs:
      check_elements(b, op.operands[0], op.operands[1:], b.const(1, dtypes.BOOL), op["checked"])
    elif op.name == "gather":
      ref, *indices = op.operands
      clamped = [b.clamp(i, 0, min(n - 1, i.dtype.limits[1])) for i, n in zip(indices, ref.shape)]
      op.operands = [_guarded(b, ref), *clamped]
    elif op.name == "load" and op not in stored_later:
      op.operands[0] = _guarded(b, op.operands[0])
    elif op.name == "store" and len(op.operands) == 3:
      ref, _, mask = op.operands
      with b.when(b.apply("not", is_inside(b, ref))):
        check_elements(b, ref, [b.iota(ref.shape, d) for d in range(ref.rank)], mask, "write to")
    elif op.name in ("load", "store"):
      check_window(b, op.operands[0], "write to")
    elif ops.SPECS[op.name].writes:  # A scatter, or its like.
      ref, _, mask, *indices = op.operands
      check_elements(b, ref, indices, mask, "write to")

  rewrite.rewrite(kernel.body, visit)


def _loads_of_what_is_stored_later(body: ir.Region) -> set[ir.Op]:
  """These can take the store's check for a guard, which lets `ref[i] += x` work in place."""
  loads = set()
  for region in (body, *(r for op in body.walk() for r in op.regions)):
    stored = {}
    for op in reversed(region.ops):
      if op.name == "store" and len(op.operands) == 2:
        stored[op.operands[0]] = op.loc
      elif op.name == "load" and stored.get(op.operands[0]) == op.loc:
        loads.add(op)
  return loads


@dataclasses.dataclass(frozen=True)
class _Level:
  """The first and last index that an access touches in each dimension of `ref`."""

  ref: ir.Value
  ends: Sequence[tuple[Linear, Linear]]

  @property
  def is_surely_inside(self) -> bool:
    dims = zip(self.ends, self.ref.shape)
    return all(first.bounds[0] >= 0 and last.bounds[1] < n for (first, last), n in dims)

  def conditions(self, b: Builder) -> Iterator[ir.Value]:
    for (first, last), n in zip(self.ends, self.ref.shape):
      if first.bounds[0] < 0:
        yield b.apply("ge", first.emit(b), 0)
      if last.bounds[1] >= n:
        yield b.apply("lt", last.emit(b), n)


def _levels(b: Builder, ref: ir.Value, sizes: Sequence[Linear] | None = None) -> Iterator[_Level]:
  """The access as `ref` sees it, and then as each ref does that it is a view of."""
  if memory.is_temporary(ref):
    return
  ends = [(Linear(), size + -1) for size in sizes or map(Linear, ref.shape)]
  while True:
    yield _Level(ref, ends)
    op = ref.made_by("view", "regroup", "peer")
    if op is None:
      return
    source = op.operands[0]
    if where := IndexMap.of(op):
      outer = [(start, start) for start in where.starts]
      for (first, last), (dim, step) in zip(ends, where.axes):
        if dim is not None:
          low, high = (first, last) if step > 0 else (last, first)
          outer[dim] = outer[dim][0] + low * step, outer[dim][1] + high * step
      ends = outer
    elif op.name == "regroup":
      ends = _regrouped_ends(b, ends, ref.shape, source.shape)
    ref = source


def _regrouped_ends(
  b: Builder, ends: Sequence[tuple[Linear, Linear]], shape: ir.Shape, source: ir.Shape
) -> list[tuple[Linear, Linear]]:
  """Exact in the source's first long dimension, and all of each of the others."""
  outer = [(Linear(), Linear(n - 1)) for n in source]
  lead = next((d for d, n in enumerate(source) if n > 1), None)
  if lead is not None:

    def row(corner: Sequence[Linear]) -> Linear:
      flat = b.ravel([x.emit(b) for x in corner], shape)
      rows = b.apply("div", flat, math.prod(source[lead + 1 :]))
      return Linear.of(b.clamp(rows, 0, source[lead] - 1))

    outer[lead] = row([first for first, _ in ends]), row([last for _, last in ends])
  return outer


def is_inside(b: Builder, ref: ir.Value, sizes: Sequence[Linear] | None = None) -> ir.Value:
  return b.all([c for level in _levels(b, ref, sizes) for c in level.conditions(b)])


def _guarded(b: Builder, ref: ir.Value) -> ir.Value:
  if all(level.is_surely_inside for level in _levels(b, ref)):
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


def describe(ref: ir.Value) -> str:
  (root,) = memory.roots(ref)
  name = f"`{ops.escape(memory.definition(root).attrs.get('name', 'a constant'))}`"
  return name if ref is root else f"a view of {name}"


def check_window(
  b: Builder,
  ref: ir.Value,
  action: str,
  sizes: Sequence[Linear] | None = None,
  unless: ir.Value | None = None,
) -> None:
  """Fails the call if `ref`, or its first `sizes` elements, overhang what it is a view of."""
  for level in _levels(b, ref, sizes):
    if conditions := list(level.conditions(b)):
      inside = b.all(conditions)
      ranges = ", ".join(["{}:{}"] * level.ref.rank)
      b.check(
        inside if unless is None else b.apply("or", inside, unless),
        f"out of bounds {action} {describe(level.ref)}: [{ranges}] of shape {level.ref.shape}",
        [end.emit(b) for first, last in level.ends for end in (first, last + 1)],
      )


def check_elements(
  b: Builder, ref: ir.Value, indices: Sequence[ir.Value], mask: ir.Value, action: str
) -> None:
  """Fails the call if an element of `ref` at `indices` is out of range where `mask` is set."""
  if memory.is_temporary(ref):
    return
  indices = [b.index(i) for i in indices]
  while True:
    check_indices(b, ref.shape, indices, mask, f"{action} {describe(ref)}")
    op = ref.made_by("view", "regroup", "peer")
    if op is None or is_inside(b, ref).known == 1:
      return
    indices, ref = source_indices(b, op, indices), op.operands[0]


def check_indices(
  b: Builder, shape: ir.Shape, indices: Sequence[ir.Value], mask: ir.Value, access: str
) -> None:
  """Fails the call if one of the i64 `indices` lies outside `shape` where `mask` is set."""
  none = dtypes.I64.limits[0]
  for dim, (i, n) in enumerate(zip(indices, shape)):
    if not 0 <= intervals.of(i)[0] <= intervals.of(i)[1] < n:
      outside = b.apply("or", b.apply("lt", i, 0), b.apply("ge", i, n))
      culprits = b.select(b.all([mask, outside]), b.apply("max", i, none + 1), none)
      worst = b.reduce("max", culprits, range(culprits.rank))
      message = f"out of bounds {access}: index {{}} in dimension {dim} of shape {shape}"
      b.check(b.apply("eq", worst, none), message, [worst])


def source_indices(b: Builder, op: ir.Op, indices: Sequence[ir.Value]) -> list[ir.Value]:
  """Takes i64 indices of the ref that `op` makes to indices of the ref that it is made from."""
  source, *starts = op.operands
  if op.name == "regroup":
    return b.unravel(b.ravel(indices, op.result.shape), source.shape)
  if op.name == "peer":
    return list(indices)
  for i, (dim, step) in zip(indices, op["axes"]):
    if dim is not None:
      starts[dim] = b.add(starts[dim], b.mul(i, step))
  return starts


def _check_copy(b: Builder, op: ir.Op) -> None:
  dst, src, *sizes = op.operands
  for size in (size for size in sizes if intervals.of(size)[0] < 0):
    message = f"out of bounds copy to {describe(dst)}: its size {{}} is negative"
    b.check(b.apply("ge", size, 0), message, [size])
  doubtful = [b.apply("gt", size, 0) for size in sizes if intervals.of(size)[0] <= 0]
  empty = b.apply("not", b.all(doubtful)) if doubtful else None
  if empty is None or empty.known != 1:
    extents = [Linear.of(size) for size in sizes]
    for ref, action in (src, "copy from"), (dst, "copy to"):
      check_window(b, ref, action, extents, empty)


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
    f"out of bounds block index for {describe(op.result)}: the block would start at "
    f"[{', '.join(['{}'] * array.rank)}] in an array of shape {array.shape} (is the grid too "
    "large, or does the index map count elements in place of blocks?)",
    starts,
  )
