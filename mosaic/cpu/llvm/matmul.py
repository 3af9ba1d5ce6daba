"""Emits a `matmul`: a tile of accumulators stays in registers along the whole contraction."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

from smalti.mosaic import layout
from smalti.mosaic.cpu.llvm import builder, nest, sparsity, views
from smalti.mosaic.cpu.llvm.builder import Val, i64
from smalti.mosaic.cpu.llvm.frame import Frame
from smalti.mosaic.cpu.llvm.views import CACHE_LINE, Int, View
from smalti.mosaic.cpu.ops import CELL_ROWS, Matmul

_UNROLL = 2
_STRETCH = 32  # Steps of the contraction between prefetches, which stall if they come in bursts.
_MAX_PREFETCHES = 6  # Of one operand, for one stretch.
_CACHED_BYTES = 32 << 10  # An operand this small is not worth prefetching.

_Stretches = tuple[Int, Int] | None  # A range of them, or all.


def emit(frame: Frame, op: Matmul, piece: nest.Piece | None = None) -> None:
  _Matmul(frame, op).emit(piece)


class _Matmul:
  def __init__(self, frame: Frame, op: Matmul) -> None:
    self.fn, self.op, self.layout = frame.fn, op, op.layout
    self.out, self.lhs, self.rhs = map(frame.view, (op.out, op.lhs, op.rhs))
    self.accumulates = frame.scalar(op.accumulate)
    self.wanted = op.wanted and frame.view(op.wanted)
    self.upcoming = [frame.view(ref) for ref in op.upcoming]
    self.panels, self.depth, self.width = self.rhs.shape
    self.lanes, self.height = self.layout.lanes, self.layout.tile_shape[0]
    self.runs = layout.tile(self.layout, self.out.shape)
    self.trimmer = None
    if op.masked and self.depth % _STRETCH == 0:
      self.trimmer = sparsity.Trimmer(self.fn, self.rhs, _STRETCH, self.depth // _STRETCH)

  def emit(self, piece: nest.Piece | None) -> None:
    nest.for_each_patch(self.fn, self.runs, (0,), nest.Patch((0, 0), (0, 0)), self._rows, piece)

  def _rows(self, patch: nest.Patch) -> None:
    left = self.lhs.moved(self.fn, [patch.origin[0], 0])
    needed = self.trimmer.needed(left, patch.extents[0]) if self.trimmer else None
    apart, along = left.strides
    if self.panels > 1 and apart == 1 and along != 1:  # These rows are read again for each panel.
      left = self._gathered(left, patch.extents[0], needed)
    nest.for_each_patch(self.fn, self.runs, (1,), patch, lambda at: self._tile(at, left, needed))

  def _gathered(self, rows: View, count: int, needed: _Stretches) -> View:
    """A compact copy on the stack of `count` rows that are stored by columns."""
    fn = self.fn
    room = fn.stack(views.memory_type(rows.dtype), count * self.depth)
    copy = dataclasses.replace(rows, address=room, strides=(1, count))
    first, last = (fn.product(end, _STRETCH) for end in needed) if needed else (0, self.depth)
    with fn.loop(first, last) as k:
      column = views.load_vector(fn, rows.moved(fn, [0, k]), 0, count, count)
      views.store_vector(fn, copy.moved(fn, [0, k]), 0, column, count)
    return copy

  def _tile(self, patch: nest.Patch, left: View, needed: _Stretches) -> None:
    fn, lanes, (height, breadth) = self.fn, self.lanes, patch.extents
    panel = self._quotient(patch.origin[1], self.width)
    right, corner = self.rhs.moved(fn, [panel, 0, 0]), self.out.moved(fn, patch.origin)
    places = list(itertools.product(range(height), range(0, breadth, lanes)))
    zero = builder.const(builder.register_type(self.out.dtype, lanes), 0)
    totals = {place: fn.variable(zero) for place in places}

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

    if _size(self.out) > _CACHED_BYTES:
      for i, j in places:
        if j * corner.dtype.itemsize % CACHE_LINE == 0:
          views.prefetch(fn, corner.moved(fn, [i, j]).address, level=1, write=True)
    with fn.when(self._is_wanted(patch, panel)):
      self._contract(steps, patch, panel, needed)

    # The choice is made once for the tile, so that each sum is stored as soon as it is made.
    cases = (True, False) if self.op.accumulate.known is None else (self.op.accumulate.known,)
    for adds in cases:
      with fn.when(fn.compare("eq", self.accumulates, int(adds))):
        for i, j in places:
          self._store(corner.moved(fn, [i, j]), totals[i, j].get(), min(lanes, breadth - j), adds)

  def _store(self, place: View, total: Val, live: int, adds: int) -> None:
    if adds:
      before = views.load_vector(self.fn, place, 1, self.lanes, live)
      total = self.fn.binary("fadd" if self.out.dtype.is_float else "add", before, total)
    views.store_vector(self.fn, place, 1, total, live)

  def _is_wanted(self, patch: nest.Patch, panel: Int) -> Val:
    fn, top = self.fn, patch.origin[0]
    if not self.wanted:
      return builder.const(builder.I1, 1)
    rows = {*range(0, patch.extents[0], CELL_ROWS), patch.extents[0] - 1}  # One in each cell.
    cells = [self._quotient(fn.sum(top, i), CELL_ROWS) for i in sorted(rows)]
    flags = [views.load_scalar(fn, self.wanted.moved(fn, [i, panel])) for i in cells]
    return functools.reduce(functools.partial(fn.binary, "or"), flags)

  def _contract(
    self, steps: Callable[[Int, int], None], patch: nest.Patch, panel: Int, needed: _Stretches
  ) -> None:
    """Runs `steps` over the depth, in stretches that each prefetch a little."""
    fn, unrolled = self.fn, self.depth - self.depth % _UNROLL
    streams = self._streams(patch, panel)
    length = max(1, min(_STRETCH, unrolled) if streams or needed else unrolled)
    stretches = -(-unrolled // length)
    with fn.loop(*needed or (0, stretches)) as stretch:
      for view, rows, tile, tiles in streams:
        share = fn.sum(fn.product(tile, stretches), stretch)
        self._prefetch_share(view, rows, share, tiles * max(1, stretches))
      first = i64(fn.product(stretch, length))
      last = fn.binary("add", first, length)
      if unrolled % length:
        last = fn.intrinsic("smin", last, i64(unrolled))
      with fn.loop(first, last, _UNROLL) as k:
        steps(k, _UNROLL)
    steps(unrolled, self.depth - unrolled)

  def _multiply_add(self, a: Val, b: Val, total: Val) -> Val:
    if product := self.op.product:
      return product.emit(self.fn, a, b, total)
    if self.out.dtype.is_float:
      return self.fn.intrinsic("fmuladd", a, b, total)
    return self.fn.binary("add", total, self.fn.binary("mul", a, b))

  def _quotient(self, a: Int, b: int) -> Int:
    return a // b if isinstance(a, int) else self.fn.binary("udiv", a, b)

  def _streams(self, patch: nest.Patch, panel: Int) -> list[tuple[View, int, Int, int]]:
    """The rows that will be needed next, each with this tile's turn among those that fetch them."""
    fn, row = self.fn, patch.origin[0]
    if patch.extents != self.layout.tile_shape:
      return []
    tile = fn.sum(fn.product(self._quotient(row, self.height), self.panels), panel)
    tiles = self.out.shape[0] // self.height * self.panels
    streams = [(view, view.shape[0], tile, tiles) for view in self.upcoming]
    if _size(self.lhs) > _CACHED_BYTES and self.lhs.strides[1] == 1:
      below = self.lhs.moved(fn, [fn.sum(row, self.height), 0])
      streams.append((below, self.height, panel, self.panels))
    return streams

  def _prefetch_share(self, view: View, rows: int, share: Int, shares: int) -> None:
    fn = self.fn
    per_row = -(-view.shape[1] * view.dtype.itemsize // CACHE_LINE)
    count = min(_MAX_PREFETCHES, -(-rows * per_row // shares))
    first = i64(fn.product(share, count))
    with fn.when(fn.compare("ult", first, rows * per_row)):
      for i in range(count):
        line = fn.binary("add", first, i)
        start = view.moved(fn, [fn.binary("udiv", line, per_row), 0]).address
        views.prefetch(fn, fn.offset(start, fn.binary("urem", line, per_row), CACHE_LINE), level=2)


def _size(view: View) -> int:
  return math.prod(view.shape) * view.dtype.itemsize
