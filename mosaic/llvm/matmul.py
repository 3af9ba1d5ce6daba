"""Emits a `matmul`: a tile of accumulators stays in registers along the whole contraction."""

import itertools
import math

from smalti.mosaic import ir, layout
from smalti.mosaic.llvm import builder, nest, views
from smalti.mosaic.llvm.builder import Val, i64
from smalti.mosaic.llvm.frame import Frame
from smalti.mosaic.llvm.views import CACHE_LINE, Int, View

_UNROLL = 2
_CACHED_BYTES = 32 << 10  # An operand this small is not worth prefetching.
_MAX_PREFETCHES = 16  # For one operand before one tile: more would only queue up and stall it.


def emit(frame: Frame, op: ir.Op) -> None:
  frame.outline("matmul", list(dict.fromkeys(op.operands)), lambda inner: _Matmul(inner, op).emit())


class _Matmul:
  def __init__(self, frame: Frame, op: ir.Op) -> None:
    self.fn, self.op, self.layout = frame.fn, op, op["layout"]
    self.out, self.lhs, self.rhs, *self.upcoming = map(frame.view, op.operands)
    self.panels, self.depth, self.width = self.rhs.shape
    self.lanes, self.height = self.layout.lanes, self.layout.tile_shape[0]

  def emit(self) -> None:
    runs = layout.tile(self.layout, self.out.shape)
    nest.for_each_patch(self.fn, runs, (0, 1), nest.Patch((0, 0), (0, 0)), self._tile)

  def _tile(self, patch: nest.Patch) -> None:
    fn, lanes = self.fn, self.lanes
    (row, column), (height, breadth) = patch.origin, patch.extents
    panel = self._quotient(column, self.width)
    left, right = self.lhs.moved(fn, [row, 0]), self.rhs.moved(fn, [panel, 0, 0])
    corner = self.out.moved(fn, patch.origin)
    places = list(itertools.product(range(height), range(0, breadth, lanes)))
    zero = builder.const(builder.register_type(self.out.dtype, lanes), 0)
    totals = {place: fn.variable(zero) for place in places}
    self._prefetch(patch, panel)

    def steps(first: Int, count: int) -> None:
      a, b = left.moved(fn, [0, first]), right.moved(fn, [0, first, 0])
      for k in range(count):
        columns = {
          j: views.load_vector(fn, b.moved(fn, [0, k, j]), 2, lanes, lanes)
          for j in range(0, breadth, lanes)
        }
        for i in range(height):
          x = fn.splat(views.load_scalar(fn, a.moved(fn, [i, k])), lanes)
          for j, y in columns.items():
            totals[i, j].set(self._multiply_add(x, y, totals[i, j].get()))

    rest = self.depth % _UNROLL
    if self.depth > rest:
      with fn.loop(0, self.depth - rest, _UNROLL) as k:
        steps(k, _UNROLL)
    steps(self.depth - rest, rest)

    for i, j in places:
      here, live, total = corner.moved(fn, [i, j]), min(lanes, breadth - j), totals[i, j].get()
      if self.op["accumulate"]:
        before = views.load_vector(fn, here, 1, lanes, live)
        total = fn.binary("fadd" if self.out.dtype.is_float else "add", before, total)
      views.store_vector(fn, here, 1, total, live)

  def _multiply_add(self, a: Val, b: Val, total: Val) -> Val:
    if product := self.op["product"]:
      return product.emit(self.fn, a, b, total)
    if self.out.dtype.is_float:
      return self.fn.intrinsic("fmuladd", a, b, total)
    return self.fn.binary("add", total, self.fn.binary("mul", a, b))

  def _quotient(self, a: Int, b: int) -> Int:
    return a // b if isinstance(a, int) else self.fn.binary("udiv", a, b)

  def _prefetch(self, patch: nest.Patch, panel: Int) -> None:
    """A tile takes long enough to hide a few misses, so each fetches a share of what comes next."""
    fn, (row, _), (height, breadth) = self.fn, patch.origin, patch.extents
    if _size(self.out) > _CACHED_BYTES:
      corner = self.out.moved(fn, patch.origin)
      for i in range(height):
        for j in range(0, breadth, CACHE_LINE // corner.dtype.itemsize):
          views.prefetch(fn, corner.moved(fn, [i, j]).address, level=1)
    if _size(self.lhs) > _CACHED_BYTES and self.lhs.strides[1] == 1 and height == self.height:
      below = self.lhs.moved(fn, [fn.sum(row, height), 0])
      self._prefetch_share(below, height, panel, self.panels)
    tile = fn.sum(fn.product(self._quotient(row, self.height), self.panels), panel)
    for view in self.upcoming:
      tiles = -(-self.out.shape[0] // self.height) * self.panels
      self._prefetch_share(view, view.shape[0], tile, tiles)

  def _prefetch_share(self, view: View, rows: int, share: Int, shares: int) -> None:
    fn = self.fn
    per_row = -(-view.shape[1] * view.dtype.itemsize // CACHE_LINE)
    count = min(_MAX_PREFETCHES, -(-rows * per_row // shares))
    first = i64(fn.product(share, count))
    with fn.when(fn.compare("ult", first, rows * per_row)), fn.loop(0, count) as i:
      line = fn.binary("add", first, i)
      start = view.moved(fn, [fn.binary("udiv", line, per_row), 0]).address
      views.prefetch(fn, fn.offset(start, fn.binary("urem", line, per_row), CACHE_LINE), level=2)


def _size(view: View) -> int:
  return math.prod(view.shape) * view.dtype.itemsize
