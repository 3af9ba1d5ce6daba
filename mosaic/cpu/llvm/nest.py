"""Emits a nest: loops over the register tiles of its layout, with its body vectorised in each."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from smalti.mosaic import ir, layout
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu import cost
from smalti.mosaic.cpu.llvm import arithmetic, builder, totals, transpose, views
from smalti.mosaic.cpu.llvm.builder import Function, Val
from smalti.mosaic.cpu.llvm.frame import Frame
from smalti.mosaic.cpu.llvm.views import Int, View
from smalti.mosaic.cpu.ops import Accumulate, DotElement, Nest, Position, Read, Write
from smalti.mosaic.ir import dtypes, ops


@dataclasses.dataclass(frozen=True)
class Patch:
  """The live part of one register tile."""

  origin: tuple[Int, ...]
  extents: tuple[int, ...]


class Piece(NamedTuple):
  """One of several nearly equal parts of a loop."""

  number: Val
  parts: int

  def of(self, fn: Function, start: int, run: layout.Run) -> tuple[Int, Int]:
    def edge(number: Int) -> Int:
      tiles = fn.binary("udiv", builder.i64(fn.product(number, run.count)), self.parts)
      return fn.sum(start, fn.product(tiles, run.step))

    return edge(self.number), edge(fn.sum(self.number, 1))


def for_each_patch(
  fn: Function,
  runs: Sequence[Sequence[layout.Run]],
  dims: Sequence[int],
  patch: Patch,
  body: Callable[[Patch], None],
  piece: Piece | None = None,
) -> None:
  """Loops over `dims`, outermost first. The body is emitted for whole tiles, and for tails.

  Given a `piece`, the outermost loop covers only that part of its range.
  """
  if not dims:
    body(patch)
    return
  d = dims[0]
  for run in runs[d]:
    start, stop = run.start + run.first, run.start + run.count * run.step
    bounds = (start, stop) if piece is None else piece.of(fn, start, run)
    with fn.loop(*bounds, run.step) as i:
      origin = (*patch.origin[:d], start if run.count == 1 else i, *patch.origin[d + 1 :])
      extents = (*patch.extents[:d], run.last - run.first + 1, *patch.extents[d + 1 :])
      for_each_patch(fn, runs, dims[1:], Patch(origin, extents), body)


class _Register(NamedTuple):
  offsets: tuple[int, ...]  # From its patch's origin.
  live: int  # How many of its lanes hold elements.


# A value of the body, in each register of a patch. It is a scalar where all lanes agree.
_Values = dict[_Register, Val]

_LONG = 12  # The cost of an operation that expands into a chain of instructions.
_MANY_REGISTERS = 8


def emit(frame: Frame, nest: Nest, piece: Piece | None = None) -> None:
  _Nest(frame, nest).emit(piece)


def emit_tile(frame: Frame, nest: Nest, patch: Patch, sums: Mapping[tuple[int, ...], Val]) -> None:
  """One patch of a nest with a `dot`, given that in each register, by its offsets."""
  _Nest(frame, nest).compute(patch, {}, sums)


class _Nest:
  def __init__(self, frame: Frame, nest: Nest) -> None:
    self.frame, self.fn, self.body = frame, frame.fn, nest.body
    self.shape, self.order, self.layout = nest.shape, nest.order, nest.layout
    self.lane_dim: int | None = self.layout.lane_dim
    self.lanes: int = 0 if self.lane_dim is None else self.layout.lanes
    self.runs = layout.tile(self.layout, self.shape)
    self.reductions, self.written = nest.reductions, memory.written_roots(nest.body.ops)
    self.reduced: Sequence[int] = self.reductions[0].dims if self.reductions else ()
    self.totals: dict[tuple[ir.Op, tuple[int, ...]], totals.Total | totals.ExtremumByBits] = {}
    # Separate totals would hide a latency that a long body hides anyway, and crowd it out.
    is_long = cost.of_element(nest) > _LONG
    self.by_bits = not is_long and self._takes_extremum_along_lanes()
    self.shares_totals = is_long or self.by_bits

  def _takes_extremum_along_lanes(self) -> bool:
    """Of many f32, on x86. The lanes are then combined as floats, which flushes a subnormal."""
    kinds = [(op.kind, op.ref.dtype) for op in self.reductions]
    return (
      kinds in ([("min", dtypes.F32)], [("max", dtypes.F32)])
      and self.frame.target.is_x86
      and self.lane_dim in self.reduced
      and self.lanes > 1
      and math.prod(self.shape[d] for d in self.reduced) >= _MANY_REGISTERS * self.lanes
    )

  def emit(self, piece: Piece | None) -> None:
    extents = tuple(map(min, self.shape, self.layout.tile_shape))
    kept = [d for d in self.order if d not in self.reduced]
    whole = Patch((0,) * len(extents), extents)
    for_each_patch(self.fn, self.runs, kept, whole, self._reduce, piece)

  def _registers(self, patch: Patch) -> list[_Register]:
    steps = [self.lanes if d == self.lane_dim else 1 for d in range(len(self.shape))]
    d = self.lane_dim
    return [
      _Register(at, 1 if d is None else min(self.lanes, patch.extents[d] - at[d]))
      for at in itertools.product(*(range(0, n, step) for n, step in zip(patch.extents, steps)))
    ]

  def _kept(self, register: _Register) -> tuple[int, ...]:
    return tuple(0 if d in self.reduced else i for d, i in enumerate(register.offsets))

  def _total_of(self, register: _Register) -> tuple[int, ...]:
    return self._kept(register) if self.shares_totals else register.offsets

  def _reduce(self, patch: Patch) -> None:
    """Runs the loops of the reduced dimensions, with running totals in registers."""
    registers = {self._total_of(r): r for r in self._registers(patch)}
    self.totals = {(op, key): self._new_total(op) for op in self.reductions for key in registers}
    inner = [d for d in self.order if d in self.reduced]
    known = self._invariants(patch, inner) if inner else {}
    for_each_patch(self.fn, self.runs, inner, patch, functools.partial(self.compute, known=known))
    for op in self.reductions:
      partials: dict[_Register, list[Val]] = {}
      for key, register in registers.items():
        live = 1 if self.lane_dim in self.reduced else register.live
        home = _Register(self._kept(register), live)
        partials.setdefault(home, []).append(self.totals[op, key].get())
      view = self.frame.view(op.ref).moved(self.fn, patch.origin)
      for register, parts in partials.items():
        total = functools.reduce(functools.partial(self._combine, op), parts)
        if self.lane_dim in self.reduced:
          total = self._across_lanes(op, total)
        self._store(view, register, total, None)

  def _new_total(self, op: Accumulate) -> totals.Total | totals.ExtremumByBits:
    if self.by_bits:
      return totals.ExtremumByBits(self.fn, self._identity(op), op.kind)
    return totals.Total(self.fn, self._identity(op), functools.partial(self._combine, op))

  def _identity(self, op: Accumulate) -> Val:
    dtype = op.ref.dtype
    return arithmetic.constant(dtype, ops.identity(op.kind, dtype), self.lanes)

  def _combine(self, op: Accumulate, a: Val, b: Val) -> Val:
    dtype = op.ref.dtype
    return arithmetic.emit(self.fn, self.frame.target, op.kind, [a, b], [dtype] * 2, dtype)

  def _across_lanes(self, op: Accumulate, x: Val) -> Val:
    for half in (self.lanes >> i for i in range(1, self.lanes.bit_length())):
      x = self._combine(op, x, self.fn.shuffle(x, None, [i ^ half for i in range(self.lanes)]))
    return self.fn.extract(x, 0)

  def _invariants(self, patch: Patch, dims: Sequence[int]) -> dict[ir.Value, Val]:
    """Emits the scalars that are the same throughout `patch` and along `dims`, such as a row's
    maximum. LLVM would not move them out of the loop, past writes that it knows nothing of."""
    varying = {*dims, self.lane_dim, *(d for d, n in enumerate(patch.extents) if n > 1)} - {None}
    known: dict[ir.Value, Val] = {}
    for op in self.body.ops:
      if isinstance(op, Read) and memory.read_roots([op]).isdisjoint(self.written):
        view = self.frame.view(op.ref)
        if all(stride == 0 for d, stride in enumerate(view.strides) if d in varying):
          known[op.result] = views.load_scalar(self.fn, view.moved(self.fn, patch.origin))
      elif isinstance(op, (ops.Constant, ops.Elementwise)):
        if all(x in known or x in self.frame.values for x in op.operands):
          operands = [known.get(x) or self.frame.scalar(x) for x in op.operands]
          known[op.result] = self.frame.compute(op, operands)
    return known

  def compute(
    self,
    patch: Patch,
    known: dict[ir.Value, Val],
    sums: Mapping[tuple[int, ...], Val] | None = None,
  ) -> None:
    """Emits each operation for all registers before the next, so that their latencies overlap."""
    registers = self._registers(patch)
    values = {x: dict.fromkeys(registers, scalar) for x, scalar in known.items()}

    def of(x: ir.Value) -> _Values:
      return values.get(x) or dict.fromkeys(registers, self.frame.scalar(x))

    for op in self.body.ops:
      if not known.keys().isdisjoint(op.results):
        continue
      if isinstance(op, (Read, Write)):
        view = self.frame.view(op.ref).moved(self.fn, patch.origin)
        if op.prefetch:
          self._prefetch(view, patch, op.prefetch)
        if isinstance(op, Read):
          values[op.result] = self._read(view, patch, registers)
        else:
          self._write(view, patch, of(op.value), of(op.mask) if op.mask else None)
      elif isinstance(op, Accumulate):
        self._accumulate(op, of(op.value))
      elif isinstance(op, DotElement) and sums:
        values[op.result] = {r: sums[r.offsets] for r in registers}
      elif isinstance(op, Position):
        values[op.result] = {r: self._position(op, patch, r) for r in registers}
      elif isinstance(op, ops.Elementwise) and _interleaves(op, [of(x) for x in op.args]):
        values[op.result] = self._interleaved(op, of(op.args[0]))
      else:
        operands = [of(x) for x in op.operands if not x.is_ref]
        emit_one = functools.partial(self._element, op)
        once = emit_one if op.writes else functools.cache(emit_one)
        results = {r: once(r.live, *(x[r] for x in operands)) for r in registers}
        values.update(dict.fromkeys(op.results, results))

  def _interleaved(self, op: ops.Elementwise, xs: _Values) -> _Values:
    """Computes on one wide vector, which LLVM cuts up an instruction at a time. Chains that follow
    one another are too long for the processor to overlap."""
    parts = list(xs.values())
    while len(parts) > 1:
      pairs = zip(parts[::2], parts[1::2])
      parts = [self.fn.shuffle(a, b, range(2 * a.type.lanes)) for a, b in pairs]
    wide, n = self.frame.compute(op, parts), self.lanes
    return {r: self.fn.shuffle(wide, None, range(i * n, i * n + n)) for i, r in enumerate(xs)}

  def _prefetch(self, view: View, patch: Patch, distance: int) -> None:
    row = 1 if self.lane_dim is None else patch.extents[self.lane_dim]
    for offset in range(0, row * view.dtype.itemsize, views.CACHE_LINE):
      views.prefetch(self.fn, self.fn.offset(view.address, distance + offset), level=1)

  def _element(self, op: ir.Op, live: int, *operands: Val) -> Val:
    varies = isinstance(op, ops.Scatter) or any(x.type.lanes for x in operands)
    xs = [self.fn.splat(x, self.lanes if varies else 0) for x in operands]
    if isinstance(op, (ops.Gather, ops.Scatter)):
      return emit_indexed(self.frame, op, xs, live)
    assert isinstance(op, (ops.Constant, ops.Elementwise))
    return self.frame.compute(op, xs)

  def _position(self, op: Position, patch: Patch, register: _Register) -> Val:
    d, type = op.dim, builder.register_type(op.result.dtype)
    first = self.fn.cast("trunc", builder.i64(patch.origin[d]), type)
    if d != self.lane_dim:
      return self.fn.binary("add", first, register.offsets[d])
    ramp = builder.const_vector(type.scalar, [register.offsets[d] + i for i in range(self.lanes)])
    return self.fn.binary("add", self.fn.splat(first, self.lanes), ramp)

  def _accumulate(self, op: Accumulate, xs: _Values) -> None:
    terms: dict[tuple[int, ...], list[Val]] = {}
    for register, x in xs.items():
      x = self.fn.splat(x, self.lanes)
      if register.live < self.lanes:
        x = self.fn.select(views.live_mask(self.lanes, register.live), x, self._identity(op))
      terms.setdefault(self._total_of(register), []).append(x)
    for key, parts in terms.items():
      self.totals[op, key].add(parts)

  def _squares(
    self, view: View, patch: Patch, registers: Sequence[_Register]
  ) -> tuple[int, list[list[_Register]]] | None:
    """If `view` is contiguous across the lanes: in which dimension, and the registers of each
    square to transpose, in order along it."""
    if self.lane_dim is None or view.strides[self.lane_dim] in (0, 1):
      return None
    for d, (stride, n) in enumerate(zip(view.strides, self.layout.tile_shape)):
      if stride == 1 and n == self.lanes and patch.extents[d] > 1:
        squares: dict[tuple[int, ...], list[_Register]] = {}
        for r in registers:
          squares.setdefault(r.offsets[:d] + r.offsets[d + 1 :], []).append(r)
        return d, list(squares.values())
    return None

  def _cross_section(self, view: View, corner: _Register, lane: int) -> View:
    offsets = [i + lane * (d == self.lane_dim) for d, i in enumerate(corner.offsets)]
    return view.moved(self.fn, offsets)

  def _read_square(self, view: View, dim: int, square: Sequence[_Register]) -> list[Val]:
    def load(lane: int, first: int, count: int) -> Val:
      live = min(count, len(square) - first)
      if lane >= square[0].live or live <= 0:
        return builder.const(builder.register_type(view.dtype, count), 0)
      section = self._cross_section(view, square[first], lane)
      return views.load_vector(self.fn, section, dim, count, live)

    return transpose.of_memory(self.fn, load, self.lanes, view.dtype.itemsize)

  def _read(self, view: View, patch: Patch, registers: Sequence[_Register]) -> _Values:
    if found := self._squares(view, patch, registers):
      dim, squares = found
      return {r: x for s in squares for r, x in zip(s, self._read_square(view, dim, s))}

    @functools.cache
    def load(offsets: tuple[int, ...], live: int) -> Val:
      here = view.moved(self.fn, offsets)
      if self.lane_dim is None or view.strides[self.lane_dim] == 0:
        return views.load_scalar(self.fn, here)
      return views.load_vector(self.fn, here, self.lane_dim, self.lanes, live)

    moves = [stride != 0 for stride in view.strides]
    return {r: load(tuple(i * m for i, m in zip(r.offsets, moves)), r.live) for r in registers}

  def _write(self, view: View, patch: Patch, xs: _Values, masks: _Values | None = None) -> None:
    if masks is None and (found := self._squares(view, patch, list(xs))):
      dim, squares = found
      for square in squares:
        columns = [self.fn.splat(xs[r], self.lanes) for r in square]
        columns += columns[:1] * (self.lanes - len(columns))
        rows = transpose.of_registers(self.fn, columns, view.dtype.itemsize)
        for lane, row in enumerate(rows[: square[0].live]):
          section = self._cross_section(view, square[0], lane)
          views.store_vector(self.fn, section, dim, row, len(square))
      return
    for r, x in xs.items():
      mask = None if masks is None else self.fn.splat(masks[r], self.lanes)
      self._store(view, r, self.fn.splat(x, self.lanes), mask)

  def _store(self, view: View, register: _Register, x: Val, mask: Val | None) -> None:
    here = view.moved(self.fn, register.offsets)
    if self.lane_dim is None or not x.type.lanes:
      views.store_scalar(self.fn, here, x, mask)
    else:
      views.store_vector(self.fn, here, self.lane_dim, x, register.live, mask)


def _interleaves(op: ops.Elementwise, operands: Sequence[_Values]) -> bool:
  if op.cost < _LONG or op.result.dtype is not dtypes.F32 or len(operands) != 1:
    return False
  xs = list(operands[0].values())
  return len(set(xs)) == len(xs) == 4 and all(x.type.lanes for x in xs)


def emit_indexed(frame: Frame, op: ops.Gather | ops.Scatter, xs: Sequence[Val], live: int) -> Val:
  """For one element, or a register's `live` ones. `xs` are the operands that are no refs."""
  view, first = frame.view(op.ref), len(xs) - len(op.indices)
  indices = [frame.widened(x, i.dtype) for x, i in zip(xs[first:], op.indices)]
  if isinstance(op, ops.Gather):
    return views.gather(frame.fn, view, indices, xs[0].type.lanes if xs else 0, live)
  views.scatter(frame.fn, view, indices, xs[0], xs[1], live)
  return Val(builder.VOID, "")
