"""Emits a `matmul`: a tile of accumulators stays in registers along the whole contraction."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

from smalti.mosaic import ir, layout
from smalti.mosaic.cpu.llvm import builder, nest, sparsity, views
from smalti.mosaic.cpu.llvm.builder import Val, i64
from smalti.mosaic.cpu.llvm.frame import Frame
from smalti.mosaic.cpu.llvm.views import CACHE_LINE, Int, View
from smalti.mosaic.cpu.ops import CELL_ROWS, DotElement, Matmul, Nest, Write
from smalti.mosaic.ir.dtypes import DType

_UNROLL = 4  # It divides both `_STRETCH` and `sparsity.GRAIN`.
_STRETCH = 64  # Steps of the contraction between prefetches, which stall if they come in bursts.
_MAX_PREFETCHES = 6  # Of one operand, for one stretch.
_CACHED_BYTES = 32 << 10  # An operand this small is not worth prefetching.

_Steps = tuple[Val, Val] | None  # A range of the contraction, or all of it.
_Sums = dict[tuple[int, ...], Val]  # The registers of a tile, by their offsets in it.


@dataclasses.dataclass(frozen=True)
class _Sink:
  """What becomes of the product."""

  shape: ir.Shape
  dtype: DType
  layout: layout.Layout
  touched: dict[View, bool]  # The memory that `take` uses, and whether it writes that.
  take: Callable[[nest.Patch, _Sums], None]


def emit(frame: Frame, op: Matmul, piece: nest.Piece | None = None) -> None:
  out, take = op.out, functools.partial(_store, frame, op)
  sink = _Sink(out.shape, out.dtype, op.layout, {frame.view(out): True}, take)
  _Matmul(frame, op, sink).emit(piece)


def emit_nest(frame: Frame, op: Nest, piece: nest.Piece | None = None) -> None:
  """For a nest that has a `dot`."""
  assert op.dot is not None
  touched = {frame.view(access.ref): isinstance(access, Write) for access in op.accesses}
  take = functools.partial(nest.emit_tile, frame, op)
  _Matmul(frame, op.dot, _Sink(op.shape, op.dot.result.dtype, op.layout, touched, take)).emit(piece)


def _store(frame: Frame, op: Matmul, patch: nest.Patch, sums: _Sums) -> None:
  fn, lanes = frame.fn, op.layout.lanes
  corner = frame.view(op.out).moved(fn, patch.origin)
  # The choice is made once for the tile, so that each sum is stored as soon as it is made.
  for adds in (True, False) if op.accumulate.known is None else (op.accumulate.known,):
    with fn.when(fn.compare("eq", frame.scalar(op.accumulate), int(adds))):
      for at, total in sums.items():
        place, live = corner.moved(fn, at), min(lanes, patch.extents[1] - at[1])
        if adds:
          before = views.load_vector(fn, place, 1, lanes, live)
          total = fn.binary("fadd" if op.out.dtype.is_float else "add", before, total)
        views.store_vector(fn, place, 1, total, live)


class _Matmul:
  def __init__(self, frame: Frame, op: Matmul | DotElement, sink: _Sink) -> None:
    self.fn, self.op, self.sink, self.layout = frame.fn, op, sink, sink.layout
    self.lhs, self.rhs = frame.view(op.lhs), frame.view(op.rhs)
    self.wanted = op.wanted and frame.view(op.wanted)
    self.upcoming = [frame.view(ref) for ref in op.upcoming]
    self.panels, self.depth, self.width = self.rhs.shape
    self.lanes, self.height = self.layout.lanes, self.layout.tile_shape[0]
    self.trimmer = None
    if op.masked and self.depth % sparsity.GRAIN == 0:
      self.trimmer = sparsity.Trimmer(self.fn, self.rhs)

  def emit(self, piece: nest.Piece | None) -> None:
    runs = layout.tile(self.layout, self.sink.shape)
    nest.for_each_patch(self.fn, runs, (0,), nest.Patch((0, 0), (0, 0)), self._rows, piece)

  def _rows(self, patch: nest.Patch) -> None:
    fn, top, height = self.fn, patch.origin[0], patch.extents[0]
    left = self.lhs.moved(fn, [top, 0])
    needed = self.trimmer.needed(left, height) if self.trimmer else None
    (apart, along), (m, n), done = left.strides, self.sink.shape, 0
    if self.panels > 1 and apart == 1 and along != 1:
      # Rows that are stored by columns take a few bytes from each of many lines of the cache. The
      # first tile leaves a compact copy for the others.
      room = fn.stack(views.memory_type(left.dtype), height * self.depth)
      copy = dataclasses.replace(left, address=room, strides=(1, height))
      self._tile(nest.Patch((top, 0), (height, self.width)), left, needed, copy)
      left, done = copy, self.width

    def tile(at: nest.Patch) -> None:
      self._tile(nest.Patch((top, fn.sum(done, at.origin[1])), at.extents), left, needed)

    nest.for_each_patch(fn, layout.tile(self.layout, (m, n - done)), (1,), patch, tile)

  def _tile(self, patch: nest.Patch, left: View, needed: _Steps, copy: View | None = None) -> None:
    fn, lanes, (height, breadth) = self.fn, self.lanes, patch.extents
    panel = self._quotient(patch.origin[1], self.width)
    right = self.rhs.moved(fn, [panel, 0, 0])
    places = list(itertools.product(range(height), range(0, breadth, lanes)))
    zero = builder.const(builder.register_type(self.sink.dtype, lanes), 0)
    totals = {place: fn.variable(zero) for place in places}

    def steps(first: Int, count: int) -> None:
      a, b = left.moved(fn, [0, first]), right.moved(fn, [0, first, 0])
      for k in range(count):
        columns = {
          j: views.load_vector(fn, b.moved(fn, [0, k, j]), 2, lanes, lanes)
          for j in range(0, breadth, lanes)
        }
        if copy:
          column = views.load_vector(fn, a.moved(fn, [0, k]), 0, height, height)
          views.store_vector(fn, copy.moved(fn, [0, fn.sum(first, k)]), 0, column, height)
        for i in range(height):
          x = fn.splat(views.load_scalar(fn, a.moved(fn, [i, k])), lanes)
          for j, y in columns.items():
            totals[i, j].set(self._multiply_add(x, y, totals[i, j].get()))

    for view, is_written in self.sink.touched.items():
      if _size(view) > _CACHED_BYTES and 0 not in view.strides:
        corner = view.moved(fn, patch.origin)
        for i, j in places:
          if j * view.dtype.itemsize % CACHE_LINE == 0:
            views.prefetch(fn, corner.moved(fn, [i, j]).address, level=1, write=is_written)
    with fn.when(builder.const(builder.I1, 1) if copy else self._is_wanted(patch, panel)):
      self._contract(steps, patch, panel, needed)
    self.sink.take(patch, {place: total.get() for place, total in totals.items()})

  def _is_wanted(self, patch: nest.Patch, panel: Int) -> Val:
    fn, top = self.fn, patch.origin[0]
    if not self.wanted:
      return builder.const(builder.I1, 1)
    rows = {*range(0, patch.extents[0], CELL_ROWS), patch.extents[0] - 1}  # One in each cell.
    cells = [self._quotient(fn.sum(top, i), CELL_ROWS) for i in sorted(rows)]
    flags = [views.load_scalar(fn, self.wanted.moved(fn, [i, panel])) for i in cells]
    return functools.reduce(functools.partial(fn.binary, "or"), flags)

  def _contract(
    self, steps: Callable[[Int, int], None], patch: nest.Patch, panel: Int, needed: _Steps
  ) -> None:
    """Runs `steps` over the depth, in stretches that each prefetch a little."""
    # A tile at an edge is not worth the code, and sums of integers run slower for it.
    is_hot = patch.extents == self.layout.tile_shape and self.sink.dtype.is_float
    unroll = _UNROLL if is_hot else _UNROLL // 2
    fn, unrolled = self.fn, self.depth - self.depth % unroll
    streams = self._streams(patch, panel)
    length = max(1, min(_STRETCH, unrolled) if streams or needed else unrolled)
    stretches = -(-unrolled // length)
    visited: tuple[Int, Int] = 0, stretches
    if needed:
      start, stop = needed
      visited = self._quotient(start, length), self._quotient(fn.sum(stop, length - 1), length)
    with fn.loop(*visited) as stretch:
      for view, rows, tile, tiles in streams:
        share = fn.sum(fn.product(tile, stretches), stretch)
        self._prefetch_share(view, rows, share, tiles * max(1, stretches))
      first = i64(fn.product(stretch, length))
      last = fn.binary("add", first, length)
      if needed:
        first, last = fn.intrinsic("smax", first, start), fn.intrinsic("smin", last, stop)
      elif unrolled % length:
        last = fn.intrinsic("smin", last, i64(unrolled))
      with fn.loop(first, last, unroll) as k:
        steps(k, unroll)
    steps(unrolled, self.depth - unrolled)

  def _multiply_add(self, a: Val, b: Val, total: Val) -> Val:
    if product := self.op.product:
      return product.emit(self.fn, a, b, total)
    if self.sink.dtype.is_float:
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
    tiles = self.sink.shape[0] // self.height * self.panels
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
