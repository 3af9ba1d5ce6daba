"""Fuses tile operations into loop nests of scalar code, storing as few tiles as possible.

A *sink* is an operation that consumes tiles: a store, reduction, scatter or matmul. Walking
backwards, each tile learns which sinks demand it, and through which index maps. It is computed
inside them unless that would repeat costly work or move a load past a write; then it gets a
temporary, and becomes a sink itself.

    store(%o, add(exp(load(%x)), broadcast(load(%row))))
becomes
    nest() {shape=(8, 128)}:  write(%o, add(exp(read(%x)), read(view(%row))))
"""

import bisect
import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.cpu.ops import Accumulate, Matmul, Nest, Position, Read, StoreReduced, Write
from smalti.mosaic.ir import errors, ops, rewrite
from smalti.mosaic.ir.builder import Builder

_MOVES = (ops.Broadcast, ops.Transpose, ops.Slice, ops.Reshape)
_CHEAP = 4  # An expression of at most this cost is quicker to recompute than to store and load.


def run(kernel: ir.Kernel) -> None:
  plan = _Planner(kernel.body)
  buffers: dict[ir.Value, ir.Value] = {}
  done_early: dict[ir.Op, list[ir.Value]] = {}

  def store(b: Builder, x: ir.Value) -> None:
    buffer = b.alloc(x.shape, x.dtype)
    sinks: list[tuple[ops.Writing, errors.Location]] = [(ops.Store(buffer, x), b.loc)]
    if reduction := plan.reduction_of.get(x):  # Done on the way, while x is in registers.
      late = reduction.ref
      early = b.alloc(late.shape, late.dtype)
      done_early.update({reduction: [], memory.definition(late): [early]})
      sinks.append((dataclasses.replace(reduction, ref=early, value=x), reduction.loc))
    _Nest(b, x.shape, buffers).finish(*sinks)
    buffers[x] = buffer

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if op in done_early:
      return done_early[op]
    if isinstance(op, Matmul):
      op.lhs, op.rhs = _as_ref(b, op.lhs, buffers), _as_ref(b, op.rhs, buffers)
    elif isinstance(op, ops.Writing) and op.value.is_array:
      _Nest(b, op.value.shape, buffers).finish((op, op.loc))
      return op.results
    elif _is_lazy(op):
      if op.result in plan.stored:
        store(b, op.result)
      return op.results
    return None

  rewrite.rewrite(kernel.body, visit)
  kernel.stage = ir.Stage.NESTS


def _is_lazy(op: ir.Op) -> bool:
  return any(v.is_array for v in op.results)


class _Demand(NamedTuple):
  sink: ir.Op
  where: IndexMap


class _Timeline:
  """Where operations stand in program order, and where each buffer is written."""

  def __init__(self, body: ir.Region) -> None:
    self.ops: list[ir.Op] = []
    self.position: dict[ir.Op, int] = {}
    self._end: dict[ir.Op, int] = {}
    self._loops: dict[ir.Op, tuple[ir.Op, ...]] = {}
    self._writes: dict[ir.Value, list[int]] = collections.defaultdict(list)
    self._syncs: list[int] = []
    self._number(body, ())

  def _number(self, region: ir.Region, loops: tuple[ir.Op, ...]) -> None:
    for op in region.ops:
      here = len(self.ops)
      self.ops.append(op)
      self.position[op], self._loops[op] = here, loops
      for root in memory.written_roots([op]):
        self._writes[root].append(here)
      if op.synchronizes:
        self._syncs.append(here)
      for inner in op.regions:
        self._number(inner, (*loops, op) if op.repeats else loops)
      self._end[op] = len(self.ops)

  def loop_between(self, op: ir.Op, later: ir.Op) -> ir.Op | None:
    """The outermost loop that holds `later` but not `op`."""
    depth = len(self._loops[op])
    return self._loops[later][depth] if len(self._loops[later]) > depth else None

  def is_written_between(self, ref: ir.Value, op: ir.Op, later: ir.Op) -> bool:
    loop = self.loop_between(op, later)
    start, stop = self.position[op], self._end[loop] if loop else self.position[later]
    events = [self._writes[root] for root in memory.roots(ref)]
    if not memory.is_temporary(ref):
      events.append(self._syncs)
    return any(bisect.bisect_right(e, start) < bisect.bisect_left(e, stop) for e in events)


class _Planner:
  """Decides which tiles are stored."""

  def __init__(self, body: ir.Region) -> None:
    self.timeline = _Timeline(body)
    self.stored: set[ir.Value] = set()
    self.reduction_of = {
      op.value: op for op in reversed(self.timeline.ops) if isinstance(op, StoreReduced)
    }
    self.cost: dict[ir.Value, int] = {}  # Of computing an element with nothing stored.
    for op in filter(_is_lazy, self.timeline.ops):
      own = op.cost if isinstance(op, ops.Elementwise) else 0
      own += _CHEAP + 1 if isinstance(op, ops.Gather) else 0
      self.cost[op.result] = min(own + sum(self.cost.get(x, 0) for x in op.operands), _CHEAP + 1)

    demands: dict[ir.Value, set[_Demand]] = collections.defaultdict(set)
    for op in reversed(self.timeline.ops):
      for x, demand in self._passed_on(op, demands):
        demands[x].add(demand)

  def _passed_on(
    self, op: ir.Op, demands: dict[ir.Value, set[_Demand]]
  ) -> Iterator[tuple[ir.Value, _Demand]]:
    arrays = [x for x in op.operands if x.is_array]
    if not _is_lazy(op):
      yield from ((x, _Demand(op, IndexMap.identity(x.shape))) for x in arrays)
      return
    wanted = demands.pop(op.result, set())
    if wanted and self._must_store(op, wanted):
      self.stored.add(op.result)
      wanted = {_Demand(op, IndexMap.identity(op.result.shape))}
    move = IndexMap.of(op) if isinstance(op, _MOVES) else None
    for sink, where in wanted:
      yield from ((x, _Demand(sink, where.then(move) if move else where)) for x in arrays)

  def _must_store(self, op: ir.Op, wanted: set[_Demand]) -> bool:
    if isinstance(op, ops.Reading) and any(self._is_clobbered(op, d) for d in wanted):
      return True
    if isinstance(op, ops.Load) or (isinstance(op, _MOVES) and op.source.is_array):
      return False
    if any(isinstance(sink, Matmul) for sink, _ in wanted):  # It takes its operands from memory.
      return True
    if self.cost[op.result] <= _CHEAP:
      return False
    if any(where.repeats or self.timeline.loop_between(op, sink) for sink, where in wanted):
      return True
    # Sinks that each take a piece share no work, but each would get a copy of the code.
    return len(wanted) > 1

  def _is_clobbered(self, load: ops.Reading, demand: _Demand) -> bool:
    """Whether the memory may have changed by the time that the sink would read it."""
    ref, (sink, where) = load.ref, demand
    if self.timeline.is_written_between(ref, load, sink):
      return True
    if memory.roots(ref).isdisjoint(memory.written_roots([sink])):
      return False
    if isinstance(load, ops.Load) and isinstance(sink, ops.Store):
      return not _same_place(ref, where, sink.ref)
    return True


def _same_place(source: ir.Value, where: IndexMap, target: ir.Value) -> bool:
  """Whether `source` seen through `where` is `target`, with no element in it twice."""
  base, outer = memory.locate(source)
  return (base, where.then(outer)) == memory.locate(target) and not where.then(outer).repeats


def _resolve(
  x: ir.Value, where: IndexMap, buffers: dict[ir.Value, ir.Value]
) -> tuple[ir.Value, IndexMap]:
  """Looks through moves and loads, to a ref, a scalar, or a tile that has to be computed."""
  while x not in buffers and (op := x.made_by(*_MOVES)):
    move = IndexMap.of(op)
    assert move is not None
    x, where = op.source, where.then(move)
  if x in buffers:
    return buffers[x], where
  if x.is_array and (load := x.made_by(ops.Load)):
    return load.ref, where
  return x, where


def _as_ref(b: Builder, x: ir.Value, buffers: dict[ir.Value, ir.Value]) -> ir.Value:
  ref, where = _resolve(x, IndexMap.identity(x.shape), buffers)
  return where.apply(b, ref)


class _Nest:
  """Builds the nest for one sink. Views and offsets that it needs go before it."""

  def __init__(self, outside: Builder, shape: ir.Shape, buffers: dict[ir.Value, ir.Value]) -> None:
    self.outside, self.shape, self.buffers = outside, shape, buffers
    self.b = Builder(ir.Region(), outside.loc)
    self.elements: dict[tuple[ir.Value, IndexMap], ir.Value] = {}

  def finish(self, *sinks: tuple[ops.Writing, errors.Location]) -> None:
    for sink, loc in sinks:
      self._add(sink, loc)
    if self.b.region.ops:
      self.outside.op(Nest(self.shape, self.b.region))

  def _add(self, sink: ops.Writing, loc: errors.Location) -> None:
    ref, here = sink.ref, IndexMap.identity(self.shape)
    if isinstance(sink, ops.Store):
      source, where = _resolve(sink.value, here, self.buffers)
      if source.is_ref and _same_place(source, where, ref):
        return
    scalar = dataclasses.replace(sink)
    scalar.map_operands(lambda x: x if x.is_ref else self.element(x, here))
    self.b.loc = loc
    if isinstance(sink, StoreReduced):
      kept = iter(range(ref.rank))
      axes = tuple((None, 0) if d in sink.dims else (next(kept), 1) for d in range(len(self.shape)))
      ref = self.outside.slice(ref, [0] * ref.rank, self.shape, axes)
      self.b.op(Accumulate(ref, scalar.value, kind=sink.kind, dims=sink.dims))
    else:
      self.b.op(Write(ref, scalar.value, scalar.mask) if isinstance(sink, ops.Store) else scalar)

  def element(self, x: ir.Value, where: IndexMap) -> ir.Value:
    """The element of `x` that `where` takes this iteration to."""
    # An explicit stack, because unrolled kernels make chains of thousands of operations.
    wanted = _resolve(x, where, self.buffers)
    stack = [wanted]
    while stack:
      x, where = stack[-1]
      if (x, where) not in self.elements:
        inputs = x.op.operands if x.is_array and x.op else []
        needs = [_resolve(v, where, self.buffers) for v in inputs if not v.is_ref]
        if missing := [need for need in needs if need not in self.elements]:
          stack += reversed(missing)
          continue
        self.elements[x, where] = self._compute(x, where, [self.elements[n] for n in needs])
      stack.pop()
    return self.elements[wanted]

  def _compute(self, x: ir.Value, where: IndexMap, operands: list[ir.Value]) -> ir.Value:
    b, op, scalar = self.b, x.op, ir.Tile((), x.dtype)
    if x.is_ref:
      return b.value(Read(where.apply(self.outside, x)), scalar)
    if op is None or not x.is_array:
      return b.const(op.value, x.dtype) if isinstance(op, ops.Constant) else x
    b.loc = op.loc
    if isinstance(op, ops.Gather):
      return b.value(ops.Gather(op.ref, operands), scalar)
    if isinstance(op, ops.Elementwise):
      return b.apply(op.kind, *operands, dtype=x.dtype)
    assert isinstance(op, ops.Iota)
    start = where.starts[op.dim]
    index = b.convert(start.emit(self.outside if start.terms else b), x.dtype)
    for d, (dim, step) in enumerate(where.axes):
      if dim == op.dim:
        index = b.add(index, b.mul(b.value(Position(d), scalar), step))
    return index
