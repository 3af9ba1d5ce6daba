"""Tracks tainted values, which are uninitialized or were read out of bounds, to where they matter.

Working kernels read garbage and select it away, so a read proves nothing. Beside each tile that may
be tainted the kernel computes a shadow, which later passes fuse and vectorise like any other tile.
A tainted index or condition fails the call at once. An output is judged when the call ends, since
garbage in it may yet be overwritten.

    %x = load(%scratch);  store(%out, select(%keep, %x, 0))
gains
    %s = load(%scratch_shadow);  store(%out_shadow, select(%keep, %s, 0))
"""

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder, Values
from smalti.mosaic.sanitize import (
  buffers,
  control_flow,
  origins,
  out_of_bounds_reads,
  probes,
  propagation,
  start_sanitizer,
  taint,
)
from smalti.mosaic.sanitize.propagation import Shadow
from smalti.mosaic.sanitize.shadow_memory import ShadowMemory


def run(kernel: ir.Kernel) -> None:
  if not probes.checks_of(kernel).thorough:
    return
  tracer = _Tracer(taint.Taint(kernel))
  probes.instrument(kernel.body, tracer.before, tracer.after)
  start_sanitizer.set_origins(kernel, tracer.table.to_bytes())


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
    self.shadows = propagation.Shadows(found.wide)
    self.carries: dict[ir.Op, control_flow.Carries] = {}

  # Where a tainted value is an error.

  def before(self, b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    is_pure = op in self.taint.pure
    if not is_pure and (decision := _decision(op)):
      use, decisive = decision
      self.require(b, self.shadows.joined(b, decisive), use, enclosing)
    for ref in dict.fromkeys([*op.reads, *op.writes]) if _needs_clean_address(op) else ():
      if shadow := self.of_address(b, op, ref):
        whose = f" of {buffers.name_of(ref)}" if memory.buffer(ref).name else ""
        self.require(b, shadow, f"an index{whose}", enclosing)
    if isinstance(op, control_flow.Control):
      self.carries[op] = control_flow.Carries(b, op, self.shadows, self.taint.values, is_pure)

  def of_address(self, b: Builder, op: ir.Op, ref: ir.Value) -> Shadow:
    found = [self.shadows.joined(b, buffers.indices_of(ref))]
    if isinstance(op, ops.Scatter) and (picked := self.shadows.joined(b, op.indices)):
      found.append(propagation.worst(b, b.select(self.may_write(b, op), picked, 0)))
    return propagation.join(b, found)

  def require(self, b: Builder, shadow: Shadow, use: str, enclosing: probes.Enclosing) -> None:
    if shadow:
      who, members = probes.by_whom(enclosing)
      with b.when(b.apply("ne", shadow, 0)):
        probes.probe(b, "sink", [shadow], use + who, members)

  # What each operation does to shadows.

  def after(self, b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    if op in self.carries:
      if isinstance(op, ops.While) and op not in self.taint.pure:
        test = Builder(op.test, op.loc)
        self.require(test, self.shadows[op.test.yields[0]], "a loop's condition", enclosing)
      self.carries.pop(op).finish(b)
    elif isinstance(op, ops.Grid):
      self.expire_scratch(op)
    elif isinstance(op, ops.Discard) and self.memory.has(op.ref):
      self.memory.discard(b, op.ref)
    elif isinstance(op, ops.Copy):
      if self.memory.has(op.dst):
        self.memory.copy(b, op.dst, op.src, op.sizes)
        if self.memory.has(op.src):
          _log_write(b, op, None)
    elif isinstance(op, (ops.Store, ops.Scatter)):
      if self.memory.has(op.ref):
        self.write(b, op)
    elif op.results and op.result in self.taint.values:
      if isinstance(op, ops.Buffer):
        self.memory.define(b, op)
      elif isinstance(op, (ops.Load, ops.Gather)):
        self.shadows[op.result] = self.read(b, op)
      else:
        operands, dtype = [self.shadows[x] for x in op.operands], self.shadows.dtype(op.result)
        self.shadows[op.result] = propagation.through(b, op, operands, dtype)

  def expire_scratch(self, grid: ops.Grid) -> None:
    step, b = grid.step, Builder(ir.Region(), grid.loc)
    for root, carried in self.taint.carried.items():
      if carried.grid is grid:
        with b.when(b.all([b.apply("eq", i, 0) for i in step.args[carried.axis + 1 :]])):
          self.memory.mark(b, root, b.const(self.table.number(carried.origin), dtypes.U8))
    step.ops[:0] = b.region.ops

  def read(self, b: Builder, op: ops.Load | ops.Gather) -> ir.Value:
    ref, picked, dtype = op.ref, op.indices, self.shadows.dtype(op.result)
    shadow = inside = propagation.or_clean(b, self.memory.load(b, op), op.result.shape, dtype)
    # A tainted index goes first, since it is the cause of whatever else is wrong with the read.
    address = [] if _needs_clean_address(op) else [*buffers.indices_of(ref), *picked]
    cause = self.shadows.joined(b, address)
    if op in self.taint.may_be_out_of_bounds:
      origin = self.table.number(origins.out_of_bounds(buffers.root_of(ref), op.loc))

      def out_of_bounds() -> Values:
        is_clean = b.apply("eq", cause, 0) if cause else b.all([])
        with b.when(b.reduce("or", is_clean, range(is_clean.rank))):
          _log_out_of_bounds(b, op, origin)
        outside = out_of_bounds_reads.outside(b, ref, out_of_bounds_reads.indices(b, ref, picked))
        return [b.select(outside, origin, inside)]

      (shadow,) = b.if_(out_of_bounds_reads.has_happened(b, op), out_of_bounds, lambda: [inside])
    return propagation.overridden(b, cause, shadow)

  def write(self, b: Builder, op: ops.Store | ops.Scatter) -> None:
    def at_its_address() -> Values:
      shadow = self.shadows.passed_to(b, op.value, op.value)
      shadow = propagation.overridden(b, op.mask and self.shadows[op.mask], shadow)
      self.memory.store(b, op, shadow, op.mask and self.may_write(b, op))
      if not self.taint.values.isdisjoint([op.value, op.mask]):
        _log_write(b, op, shadow)
      return []

    if _needs_clean_address(op) or not (cause := self.of_address(b, op, op.ref)):
      at_its_address()
    else:
      b.if_(b.apply("ne", cause, 0), lambda: self.write_anywhere(b, op, cause), at_its_address)

  def may_write(self, b: Builder, op: ops.Writing) -> ir.Value:
    """Where the mask is set, or is tainted."""
    if op.mask is None:
      return b.const(1, dtypes.BOOL, op.value.shape)
    return b.apply("or", op.mask, b.apply("ne", self.shadows.passed_to(b, op.mask, op.mask), 0))

  def write_anywhere(self, b: Builder, op: ops.Store | ops.Scatter, cause: ir.Value) -> Values:
    """Taints all that a write to a temporary at a tainted index might have changed."""
    root, changes = buffers.root_of(op.ref), self.may_write(b, op)
    if update := _update_of(op):
      operand, identity = update
      is_tainted = b.apply("ne", self.shadows.passed_to(b, operand, operand), 0)
      changes = b.all([changes, b.apply("or", b.apply("ne", operand, identity), is_tainted)])
    with b.when(b.reduce("or", changes, range(changes.rank))):
      reachable = []
      if (view := op.ref.made_by(ops.View)) and view.source is root:
        where = IndexMap.of_window(view)
        for dim, start in enumerate(view.starts):
          offset, (low, high) = b.sub(b.iota(root.shape, dim, dtypes.I64), start), where.reach(dim)
          within = b.all([b.apply("ge", offset, low), b.apply("le", offset, high)])
          is_tainted = b.apply("ne", self.shadows.passed_to(b, start, start), 0)
          reachable.append(b.apply("or", within, is_tainted))
      self.memory.mark(b, root, b.select(b.all(reachable), cause, 0))
    return []


def _needs_clean_address(op: ir.Op) -> bool:
  """Whether a tainted index is an error. If not, it taints what is read or might be written.

  Kernels look ahead in tables with scalar reads and gathers. A temporary stands for a tile, whose
  indices are clamped.
  """
  if not isinstance(op, ops.Access):
    return True
  looks_up = isinstance(op, ops.Gather) or (isinstance(op, ops.Load) and not op.result.rank)
  return not (looks_up or memory.is_temporary(op.ref))


def _update_of(store: ops.Writing) -> tuple[ir.Value, float] | None:
  """If `store` combines an operand into what was there: it, and the value that changes nothing."""
  if combine := ops.computing(store.value, "sub", *ops.REDUCTIONS):
    old, operand = combine.args
    if (load := old.made_by(ops.Load)) and load.ref is store.ref:
      return operand, ops.identity("add" if combine.kind == "sub" else combine.kind, old.dtype)
  return None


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
