"""Whether an access stays inside its ref and each ref that it is a view of, and checks of that."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap, Linear
from smalti.mosaic.ir import dtypes, intervals, ops
from smalti.mosaic.ir.builder import Builder, Index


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
    op = ref.made_by(ops.View, ops.Regroup, ops.Peer)
    if op is None:
      return
    source = op.source
    if where := IndexMap.of(op):
      outer = [(start, start) for start in where.starts]
      for (first, last), (dim, step) in zip(ends, where.axes):
        if dim is not None:
          low, high = (first, last) if step > 0 else (last, first)
          outer[dim] = outer[dim][0] + low * step, outer[dim][1] + high * step
      ends = outer
    elif isinstance(op, ops.Regroup):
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


def is_surely_inside(b: Builder, ref: ir.Value) -> bool:
  return all(level.is_surely_inside for level in _levels(b, ref))


def is_inside(b: Builder, ref: ir.Value, sizes: Sequence[Linear] | None = None) -> ir.Value:
  return b.all([c for level in _levels(b, ref, sizes) for c in level.conditions(b)])


def is_whole(b: Builder, block: ops.Block) -> ir.Value:
  """Whether `block` does not overhang its array."""
  array, starts = block.source, block.starts
  if array.size == 0:
    return b.const(0, dtypes.BOOL)
  where = IndexMap.of_window(block)
  conditions = []
  for dim, (n, (before, after)) in enumerate(zip(array.shape, block.padding)):
    size = where.reach(dim)[1] + 1
    # The block is already known to start inside the padded array.
    if before or after or n % size or not where.starts[dim].is_multiple_of(size):
      conditions += [b.apply("ge", starts[dim], 0), b.apply("le", starts[dim], n - size)]
  return b.all(conditions)


def may_overhang(block: ops.Block) -> bool:
  return is_whole(Builder(ir.Region()), block).known != 1


def is_dense_window(where: IndexMap) -> bool:
  """Whether `where` takes a box of its source, perhaps transposed, and each element once."""
  walked = [axis for n, axis in zip(where.shape, where.axes) if n != 1]
  return all(step == 1 for _, step in walked) and len(set(walked)) == len(walked)


def copy_overlap(
  b: Builder, buffer: ir.Value, source: ir.Value, where: IndexMap, *, outward: bool = False
) -> None:
  """Copies to `buffer`, or from it, the part of a dense window that lies inside `source`."""
  extents = {dim: n for n, (dim, _) in zip(where.shape, where.axes)}
  skips: dict[int | None, Index] = {None: 0}  # By the dimension of `source`, if there is one.
  counts: dict[int | None, Index] = {None: 1}
  firsts = []
  for dim, (start, n) in enumerate(zip((s.emit(b) for s in where.starts), source.shape)):
    firsts.append(b.apply("max", start, 0))
    skips[dim] = b.sub(firsts[dim], start)
    counts[dim] = b.sub(b.apply("min", b.add(start, extents.get(dim, 1)), n), firsts[dim])
  with b.when(b.all([b.apply("gt", b.index(count), 0) for count in counts.values()])):
    near = b.slice(buffer, [skips[dim] for dim, _ in where.axes], buffer.shape)
    far = b.slice(source, firsts, buffer.shape, where.axes)
    dst, src = (far, near) if outward else (near, far)
    b.copy(dst, src, [counts[dim] for dim, _ in where.axes])


def describe(ref: ir.Value) -> str:
  (root,) = memory.roots(ref)
  name = "a constant" if root.made_by(ops.Table) else f"`{ops.escape(memory.buffer(root).name)}`"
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
    op = ref.made_by(ops.View, ops.Regroup, ops.Peer)
    if op is None or is_inside(b, ref).known == 1:
      return
    indices, ref = source_indices(b, op, indices), op.source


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


def source_indices(b: Builder, op: ops.Derived, indices: Sequence[ir.Value]) -> list[ir.Value]:
  """Takes i64 indices of the ref that `op` makes to indices of the ref that it is made from."""
  if isinstance(op, ops.Regroup):
    return b.unravel(b.ravel(indices, op.result.shape), op.source.shape)
  if not isinstance(op, ops.Window):
    return list(indices)
  starts = list(op.starts)
  for i, (dim, step) in zip(indices, op.axes):
    if dim is not None:
      starts[dim] = b.add(starts[dim], b.mul(i, step))
  return starts
