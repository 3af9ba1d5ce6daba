"""Traces tainted values, those uninitialized or read out of bounds, to an output, index or branch.

Working kernels read garbage and select it away, so a read proves nothing. Beside each suspect tile
the kernel computes a shadow, in the same tile IR, which later passes fuse and vectorise like any
other. An output is judged when the call ends, since garbage in it may yet be overwritten.
"""

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder, Values
from smalti.mosaic.sanitize import (
  buffers,
  origins,
  out_of_bounds_reads,
  probes,
  propagation,
  taint,
)
from smalti.mosaic.sanitize.propagation import Shadow
from smalti.mosaic.sanitize.shadow_memory import ShadowMemory


def run(kernel: ir.Kernel) -> None:
  if not probes.checks_of(kernel).thorough:
    return
  tracer = _Tracer(taint.Taint(kernel))
  probes.instrument(kernel.body, tracer.before, tracer.after)
  b = Builder(ir.Region(), kernel.loc)
  start = next(op for op in kernel.body.ops if probes.is_start(op))
  table = b.table(np.frombuffer(tracer.table.to_bytes(), np.uint8), dtypes.U8)
  start.arguments = [table, *start.arguments[1:]]
  kernel.body.ops[:0] = b.region.ops


def _decision(op: ir.Op) -> tuple[str, Values] | None:
  """What scalar operands of `op` decide, and which."""
  match op:
    case ops.If():
      return "a branch", [op.condition]
    case ops.For():
      return "a loop's bound", [op.start, op.stop]
    case ops.Grid():
      return "the grid's size", op.sizes
    case ops.Check():
      return "a check", [op.condition]
    case ops.Copy():
      return "the size of a copy", op.sizes
    case ops.Peer():
      return "a device or core index", op.operands
    case ops.Block():
      return "a block index", op.starts
    case ops.SemaphoreOp():
      return "a semaphore's count", op.operands
  return None


class _Tracer:
  def __init__(self, found: taint.Taint) -> None:
    self.taint, self.table = found, origins.Table()
    self.memory = ShadowMemory(found, self.table)
    self.shadows: dict[ir.Value, Shadow] = {}
    self.carries: dict[ir.Op, list[int]] = {}  # Which results of a branch or loop have shadows.

  def of(self, values: Values) -> list[Shadow]:
    return [self.shadows.get(x) for x in values]

  def or_clean(self, b: Builder, x: ir.Value) -> ir.Value:
    return propagation.or_clean(b, self.shadows.get(x), x.shape)

  # Where a tainted value is an error.

  def before(self, b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    if decision := _decision(op):
      use, decisive = decision
      self.require(b, propagation.join(b, self.of(decisive)), use, enclosing)
    # A scalar read or a gather at a tainted index only taints its result: kernels look ahead so.
    if not (isinstance(op, ops.Gather) or (isinstance(op, ops.Load) and not op.result.rank)):
      for ref in dict.fromkeys([*op.reads, *op.writes]):
        if shadow := self.of_address(b, op, ref):
          whose = f" of {buffers.name_of(ref)}" if memory.buffer(ref).name else ""
          self.require(b, shadow, f"an index{whose}", enclosing)
    if isinstance(op, (ops.If, ops.For, ops.While)):
      self.begin_carries(b, op)

  def of_address(self, b: Builder, op: ir.Op, ref: ir.Value) -> Shadow:
    found = self.of(buffers.indices_of(ref))
    if isinstance(op, ops.Scatter) and (picked := propagation.join(b, self.of(op.indices))):
      found.append(propagation.worst(b, b.select(op.mask, picked, 0)))
    return propagation.join(b, found)

  def require(self, b: Builder, shadow: Shadow, use: str, enclosing: probes.Enclosing) -> None:
    if shadow:
      who, members = probes.by_whom(enclosing)
      with b.when(b.apply("ne", shadow, 0)):
        probes.probe(b, "sink", [shadow], use + who, members)

  # Branches and loops carry shadows after their own values.

  def begin_carries(self, b: Builder, op: ops.If | ops.For | ops.While) -> None:
    self.carries[op] = [i for i, x in enumerate(op.results) if x in self.taint.values]
    groups = list(taint.carried_values(op))
    for i in self.carries[op]:
      result, *args = groups[i][1]
      type = ir.Tile(result.shape, dtypes.U8)
      op.results = [*op.results, self.new_shadow(result, ir.Value(type, op))]
      for region, arg in zip(op.regions, args):
        region.args.append(self.new_shadow(arg, ir.Value(type)))
      if not isinstance(op, ops.If):
        op.inits = [*op.inits, self.or_clean(b, op.inits[i])]

  def new_shadow(self, x: ir.Value, shadow: ir.Value) -> ir.Value:
    self.shadows[x] = shadow
    return shadow

  def end_carries(self, op: ir.Op, enclosing: probes.Enclosing) -> None:
    for region in op.regions:
      b = Builder(region, op.loc)
      if isinstance(op, ops.While) and region is op.test:
        self.require(b, self.shadows.get(region.yields[0]), "a loop's condition", enclosing)
      else:
        region.yields += [self.or_clean(b, region.yields[i]) for i in self.carries[op]]

  # What each operation does to shadows.

  def after(self, b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    if op in self.carries:
      self.end_carries(op, enclosing)
    elif isinstance(op, ops.Grid):
      self.expire_scratch(op)
    elif isinstance(op, (ops.Store, ops.Scatter, ops.Copy)):
      if self.memory.has(op.writes[0]):
        self.write(b, op)
    elif op.results and op.result in self.taint.values:
      if isinstance(op, ops.Buffer):
        self.memory.define(b, op)
      elif isinstance(op, (ops.Load, ops.Gather)):
        self.shadows[op.result] = self.read(b, op)
      else:
        self.shadows[op.result] = propagation.through(b, op, self.of(op.operands))

  def expire_scratch(self, grid: ops.Grid) -> None:
    step, b = grid.step, Builder(ir.Region(), grid.loc)
    for root, carried in self.taint.carried.items():
      if carried.grid is grid:
        with b.when(b.all([b.apply("eq", i, 0) for i in step.args[carried.axis + 1 :]])):
          self.memory.mark(b, root, carried.origin)
    step.ops[:0] = b.region.ops

  def read(self, b: Builder, op: ops.Load | ops.Gather) -> Shadow:
    ref, picked, shape = op.ref, op.indices, op.result.shape
    shadow = self.memory.load(b, op)
    if op in self.taint.may_be_out_of_bounds:
      inside = propagation.or_clean(b, shadow, shape)
      origin = self.table.number(origins.out_of_bounds(buffers.root_of(ref), op.loc))

      def out_of_bounds() -> Values:
        _log_out_of_bounds(b, op, origin)
        outside = out_of_bounds_reads.outside(b, ref, out_of_bounds_reads.indices(b, ref, picked))
        return [b.select(outside, b.const(origin, dtypes.U8), inside)]

      (shadow,) = b.if_(out_of_bounds_reads.has_happened(b, op), out_of_bounds, lambda: [inside])
    address = self.of_address(b, op, ref) if picked or not shape else None
    # A tainted index goes first, since it is the cause of whatever else is wrong with the read.
    if cause := propagation.join(b, [address, *self.of(picked)]):
      return b.select(b.apply("ne", cause, 0), cause, propagation.or_clean(b, shadow, shape))
    return shadow

  def write(self, b: Builder, op: ops.Writing | ops.Copy) -> None:
    if isinstance(op, ops.Copy):
      self.memory.copy(b, op.dst, op.src, op.sizes)
      if self.memory.has(op.src):
        _log_write(b, op, None)
      return
    shadow = propagation.join(b, self.of([op.value, *filter(None, [op.mask])]))
    self.memory.store(b, op, shadow)
    if shadow:
      _log_write(b, op, shadow)


def _log_out_of_bounds(b: Builder, op: ops.Load | ops.Gather, origin: int) -> None:
  """Notes what a check of the read's bounds would have failed with."""
  with b.inside(ir.Region()) as checking:
    out_of_bounds_reads.check(b, op.ref, op.indices)
  for step in checking.ops:
    if isinstance(step, ops.Check):
      with b.when(b.apply("not", step.condition)):
        probes.probe(b, "tainted_read", [origin], step.message, step.values)
    else:
      b.region.ops.append(step)


def _log_write(b: Builder, op: ir.Op, shadow: Shadow) -> None:
  """If `op` may have put tainted values in an output, logs where, so a report has its line."""
  (ref,) = op.writes
  root = buffers.root_of(ref)
  block = root.made_by(ops.Block)
  array = block.source if block else root
  if not buffers.is_result(array) or (block and not block.output):
    return
  where = buffers.extent(ref)
  if block:
    where = where.then(IndexMap.of_window(block))
  with b.when(b.apply("ne", propagation.worst(b, shadow), 0) if shadow else b.all([])):
    what = f"the output {buffers.name_of(root)}, where it is written"
    probes.probe(b, "write", [buffers.on_same_peer(b, ref, array), *probes.box(b, where)], what)
