"""Runs neighbouring nests a strip of rows at a time, so that each finds its input in the cache.

A softmax passes over its block three times. Where no row depends on another, all the passes are
made over one strip before the next, and the temporaries between them shrink to a strip.

    nest() {shape=(64, 500)}:  write(%e, ...);  nest() {shape=(64, 500)}:  read(%e)
becomes
    for(0, 16):  nest() {shape=(4, 500)}:  write(%e, ...);  nest() {shape=(4, 500)}:  read(%e)
"""

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap, Linear
from smalti.mosaic.cpu import cost
from smalti.mosaic.cpu.ops import ELEMENT_ACCESSES, Accumulate, Nest, Position, Read
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder

_STRIP_BYTES = 32 << 10  # Of all that the nests touch in one strip.
_FEWEST_STRIPS = 4


def run(kernel: ir.Kernel) -> None:
  if kernel.max_workers == 1:  # Whole nests are shared between threads instead.
    return
  users = memory.users(kernel.body)
  for region in [r for op in kernel.body.walk() if not isinstance(op, Nest) for r in op.regions]:
    runs, region.ops = list(_runs(region.ops)), []
    for run in runs:
      _strip(Builder(region), run, users)


def _row_dim(nest: Nest) -> int | None:
  """The outermost long dimension, unless it is reduced or runs along some buffer's rows."""
  dim = next((d for d, n in enumerate(nest.shape) if n > 1), None)
  if dim is None:
    return None
  for op in nest.accesses:
    strides = memory.strides(op.ref)
    inner = any(s != 0 and n > 1 for n, s in list(zip(nest.shape, strides))[dim + 1 :])
    if (isinstance(op, Accumulate) and dim in op.dims) or (inner and strides[dim] == 1):
      return None
  return dim


def _rows_of(op: ir.Op, dim: int) -> Hashable | None:
  """Equal for accesses that can only meet in the same row. None if rows may meet each other."""
  if not isinstance(op, ELEMENT_ACCESSES) or memory.strides(op.ref)[dim] == 0:
    return None
  base, where = memory.locate(op.ref)
  walked, step = where.axes[dim]
  if walked is None or [d for d, _ in where.axes].count(walked) > 1:
    return None
  return base, walked, step, where.starts[walked]


@dataclasses.dataclass
class _Run:
  """Nests over the same rows, with the operations between them, which may all go first."""

  before: list[ir.Op] = dataclasses.field(default_factory=list)
  dims: dict[Nest, int] = dataclasses.field(default_factory=dict)
  rows: int = 0
  touched: dict[ir.Value, set[Hashable]] = dataclasses.field(default_factory=dict)  # By root.
  written: set[ir.Value] = dataclasses.field(default_factory=set)

  def take(self, op: ir.Op) -> bool:
    if isinstance(op, Nest):
      return self._take_nest(op)
    if op.regions or memory.has_effect(op) or not self.written.isdisjoint(memory.read_roots([op])):
      return False
    self.before.append(op)
    return True

  def _take_nest(self, nest: Nest) -> bool:
    dim = _row_dim(nest)
    if dim is None or self.rows not in (0, nest.shape[dim]):
      return False
    touched: dict[ir.Value, set[Hashable]] = {}  # Only this nest's roots, for a run may be long.
    for op in nest.body.ops:
      for root in memory.read_roots([op]) | memory.written_roots([op]):
        touched.setdefault(root, set()).add(_rows_of(op, dim))
    written = memory.written_roots(nest.walk())
    for root in (root for root in touched if root in written or root in self.written):
      ways = touched[root] | self.touched.get(root, set())
      if len(ways) > 1 or None in ways:
        return False
    self.dims[nest], self.rows = dim, nest.shape[dim]
    self.written |= written
    for root, ways in touched.items():
      self.touched.setdefault(root, set()).update(ways)
    return True


def _runs(region: Sequence[ir.Op]) -> Iterator[_Run]:
  run = _Run()
  for op in region:
    if not run.take(op):
      yield run
      if not (run := _Run()).take(op):
        yield _Run([op])
  yield run


def _strip_height(run: _Run) -> int | None:
  """A divisor of the rows, so that there is no tail to compile. None if strips would not pay."""
  row_bytes: dict[ir.Value, int] = {}
  visits: collections.Counter[ir.Value] = collections.Counter()
  for nest, dim in run.dims.items():
    refs = [op.ref for op in nest.accesses]
    moving = {memory.locate(ref)[0]: ref for ref in refs if memory.strides(ref)[dim] != 0}
    for base, ref in moving.items():
      size = math.prod(n for n, stride in zip(ref.shape, memory.strides(ref)) if stride != 0)
      row_bytes[base] = max(row_bytes.get(base, 0), size // run.rows * ref.dtype.itemsize)
    visits.update(moving.keys())
  total = sum(row_bytes.values())
  reused = sum(size for base, size in row_bytes.items() if visits[base] > 1)
  # Work on temporaries alone, as between two dots, does better to overwrite them in place.
  outer = sum(size for base, size in row_bytes.items() if memory.is_operand(base))
  if min(reused, outer) * run.rows <= _STRIP_BYTES:
    return None
  ideal = max(1, _STRIP_BYTES // total)
  heights = range(-(-ideal // 4), min(2 * ideal, run.rows // _FEWEST_STRIPS) + 1)
  divisors = [height for height in heights if run.rows % height == 0]
  return min(divisors, key=lambda height: abs(math.log(height / ideal)), default=None)


def _private_rows(run: _Run, users: Mapping[ir.Value, list[ir.Op]]) -> dict[ir.Value, int]:
  """The temporaries that only these nests use, each with the dimension that holds the rows."""
  inside = {op for nest in run.dims for op in nest.body.ops}
  found = {}
  for op in run.before:
    if isinstance(op, ops.Alloc) and op.space is ir.Space.TEMP and op.strides is None:
      ref = op.result
      for dim in range(ref.rank) if inside.issuperset(users[ref]) else ():
        if run.touched.get(ref) == {(ref, dim, 1, Linear())} and ref.shape[dim] == run.rows:
          found[ref] = dim
  return found


def _with(shape: ir.Shape, dim: int, size: int) -> ir.Shape:
  return (*shape[:dim], size, *shape[dim + 1 :])


def _strip(b: Builder, run: _Run, users: Mapping[ir.Value, list[ir.Op]]) -> None:
  b.region.ops += run.before
  height = _strip_height(run) if len(run.dims) > 1 else None
  if height is None:
    b.region.ops += run.dims
    return
  private, shrunk = _private_rows(run, users), {}
  _prefetch_next_strip(run, height)
  b.loc = next(iter(run.dims)).loc
  with b.loop(run.rows // height) as strip:
    first = b.mul(strip, height)
    for nest, dim in run.dims.items():
      b.loc = nest.loc
      shape = _with(nest.shape, dim, height)
      nest.shape, nest.strips = shape, run.rows // height
      for op in nest.accesses:
        base, where = memory.locate(op.ref)
        if base not in private:
          op.ref = b.slice_dim(op.ref, dim, first, height)
          continue
        if base not in shrunk:
          shrunk[base] = b.alloc(_with(base.shape, private[base], height), base.dtype)
        op.ref = IndexMap.make(shape, where.starts, where.axes).apply(b, shrunk[base])
      _move_positions(b, nest, dim, first)
      b.region.ops.append(nest)


def _prefetch_next_strip(run: _Run, height: int) -> None:
  """The busiest nest that reads an operand fetches its next strip, so that none waits for it."""
  fetched = set()
  for nest in sorted(run.dims, key=cost.of_element, reverse=True):
    for op in nest.accesses:
      ref = op.ref
      base, stride = memory.locate(ref)[0], memory.strides(ref)[run.dims[nest]]
      if isinstance(op, Read) and stride and memory.is_operand(base) and base not in fetched:
        op.prefetch = height * stride * ref.dtype.itemsize
        fetched.add(base)


def _move_positions(outside: Builder, nest: Nest, dim: int, first: ir.Value) -> None:
  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if not isinstance(op, Position) or op.dim != dim:
      return None
    within = b.value(Position(dim), op.result.type)
    return [b.add(within, outside.convert(first, within.dtype))]

  rewrite.rewrite(nest.body, visit)
