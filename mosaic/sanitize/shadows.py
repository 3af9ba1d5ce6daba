"""Traces bad values, those uninitialized or read out of bounds, to an output, index or branch.

Working kernels read garbage and select it away, so a read proves nothing. Beside each suspect tile
the kernel computes a shadow, in the same tile IR, which later passes fuse and vectorise like any
other. An output is judged when the call ends, since garbage in it may yet be overwritten.
"""

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder, Values
from smalti.mosaic.sanitize import (
  buffers,
  checks,
  origins,
  probes,
  propagation,
  strays,
  suspects,
)
from smalti.mosaic.sanitize.propagation import Shadow
from smalti.mosaic.sanitize.shadow_memory import ShadowMemory

# What the scalar operands of an operation decide.
_DECIDED = {
  "if": "a branch",
  "for": "a loop's bound",
  "grid": "the grid's size",
  "check": "a check",
  "copy": "the size of a copy",
  "peer": "a device or core index",
  "block": "a block index",
  "call": "a semaphore's count",
}
_DECISIVE_OPERANDS = {"for": 2, "check": 1}  # The rest are carried, or only fill in a message.


def run(kernel: ir.Kernel) -> None:
  if not checks.of(kernel).thorough:
    return
  tracer = _Tracer(suspects.Suspects(kernel))
  probes.instrument(kernel.body, tracer.before, tracer.after)
  b = Builder(ir.Region(), kernel.loc)
  start = next(op for op in kernel.body.ops if op.attrs.get("function") == "smalti_probe_start")
  start.operands[0] = b.table(np.frombuffer(tracer.table.to_bytes(), np.uint8), dtypes.U8)
  kernel.body.ops[:0] = b.region.ops


class _Tracer:
  def __init__(self, found: suspects.Suspects) -> None:
    self.suspects, self.table = found, origins.Table()
    self.memory = ShadowMemory(found, self.table)
    self.shadows: dict[ir.Value, Shadow] = {}
    self.carries: dict[ir.Op, list[int]] = {}  # Which results of a branch or loop have shadows.

  def of(self, values: Values) -> list[Shadow]:
    return [self.shadows.get(x) for x in values]

  def or_sound(self, b: Builder, x: ir.Value) -> ir.Value:
    return propagation.or_sound(b, self.shadows.get(x), x.shape)

  # Where a bad value is an error.

  def before(self, b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    if op.name in _DECIDED and not op.attrs.get("verbatim"):
      decisive = op.operands[: _DECISIVE_OPERANDS.get(op.name)]
      self.require(b, propagation.join(b, self.of(decisive)), _DECIDED[op.name], enclosing)
    # A scalar read or a gather at a bad index only gives a bad value: kernels look ahead so.
    if not (op.name == "gather" or (op.name == "load" and not op.result.rank)):
      for ref in dict.fromkeys([*memory.refs_read(op), *memory.refs_written(op)]):
        if shadow := self.of_address(b, op, ref):
          whose = f" of {buffers.name_of(ref)}" if buffers.attribute(ref, "name") else ""
          self.require(b, shadow, f"an index{whose}", enclosing)
    if op.name in ("if", "for", "while"):
      self.begin_carries(b, op)

  def of_address(self, b: Builder, op: ir.Op, ref: ir.Value) -> Shadow:
    found = self.of(buffers.indices_of(ref))
    if op.name == "scatter" and (picked := propagation.join(b, self.of(op.operands[3:]))):
      found.append(propagation.worst(b, b.select(op.operands[2], picked, 0)))
    return propagation.join(b, found)

  def require(self, b: Builder, shadow: Shadow, use: str, enclosing: probes.Enclosing) -> None:
    if shadow:
      who, members = probes.by_whom(enclosing)
      with b.when(b.apply("ne", shadow, 0)):
        probes.probe(b, "sink", [shadow], use + who, members)

  # Branches and loops carry shadows after their own values.

  def begin_carries(self, b: Builder, op: ir.Op) -> None:
    self.carries[op] = [i for i, x in enumerate(op.results) if x in self.suspects.values]
    inits = op.operands[len(op.operands) - len(op.results) :]
    groups = list(suspects.carried_values(op))
    for i in self.carries[op]:
      result, *args = groups[i][1]
      type = ir.Tile(result.shape, dtypes.U8)
      op.results.append(self.new_shadow(result, ir.Value(type, op)))
      for region, arg in zip(op.regions, args):
        region.args.append(self.new_shadow(arg, ir.Value(type)))
      if args:
        op.operands.append(self.or_sound(b, inits[i]))

  def new_shadow(self, x: ir.Value, shadow: ir.Value) -> ir.Value:
    self.shadows[x] = shadow
    return shadow

  def end_carries(self, op: ir.Op, enclosing: probes.Enclosing) -> None:
    for region in op.regions:
      b = Builder(region, op.loc)
      if op.name == "while" and region is op.regions[0]:
        self.require(b, self.shadows.get(region.yields[0]), "a loop's condition", enclosing)
      else:
        region.yields += [self.or_sound(b, region.yields[i]) for i in self.carries[op]]

  # What each operation does to shadows.

  def after(self, b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    if op in self.carries:
      self.end_carries(op, enclosing)
    elif op.name == "grid":
      self.expire_scratch(op)
    elif op.name in ("store", "scatter", "copy"):
      if self.memory.has(op.operands[0]):
        self.write(b, op)
    elif op.results and op.result in self.suspects.values:
      if op.result.is_ref:
        self.memory.define(b, op)
      elif op.name in ("load", "gather"):
        self.shadows[op.result] = self.read(b, op)
      else:
        self.shadows[op.result] = propagation.through(b, op, self.of(op.operands))

  def expire_scratch(self, grid: ir.Op) -> None:
    (step,), b = grid.regions, Builder(ir.Region(), grid.loc)
    for root, carried in self.suspects.carried.items():
      if carried.grid is grid:
        with b.when(b.all([b.apply("eq", i, 0) for i in step.args[carried.axis + 1 :]])):
          self.memory.mark(b, root, carried.origin)
    step.ops[:0] = b.region.ops

  def read(self, b: Builder, op: ir.Op) -> Shadow:
    (ref, *picked), shape = op.operands, op.result.shape
    shadow = self.memory.load(b, op)
    if op in self.suspects.straying:
      inside = propagation.or_sound(b, shadow, shape)
      origin = self.table.number(origins.stray(buffers.root_of(ref), op.loc))

      def strayed() -> Values:
        _note_stray(b, op, origin)
        stray = strays.outside(b, ref, strays.indices(b, ref, picked))
        return [b.select(stray, b.const(origin, dtypes.U8), inside)]

      (shadow,) = b.if_(strays.has_strayed(b, op), strayed, lambda: [inside])
    address = self.of_address(b, op, ref) if picked or not shape else None
    # A bad index goes first, since it is the cause of whatever else is wrong with the read.
    if cause := propagation.join(b, [address, *self.of(picked)]):
      return b.select(b.apply("ne", cause, 0), cause, propagation.or_sound(b, shadow, shape))
    return shadow

  def write(self, b: Builder, op: ir.Op) -> None:
    ref = op.operands[0]
    if op.name == "copy":
      self.memory.copy(b, ref, op.operands[1], op.operands[2:])
      if self.memory.has(op.operands[1]):
        _note_write(b, op, None)
      return
    shadow = propagation.join(b, self.of(op.operands[1:3]))
    self.memory.store(b, op, shadow)
    if shadow:
      _note_write(b, op, shadow)


def _note_stray(b: Builder, op: ir.Op, origin: int) -> None:
  """Notes what a check of the read's bounds would have failed with."""
  with b.inside(ir.Region()) as checking:
    strays.check(b, op.operands[0], op.operands[1:])
  for step in checking.ops:
    if step.name == "check":
      with b.when(b.apply("not", step.operands[0])):
        probes.probe(b, "bad_read", [origin], step["message"], step.operands[1:])
    else:
      b.region.ops.append(step)


def _note_write(b: Builder, op: ir.Op, shadow: Shadow) -> None:
  """If `op` may have put bad values in an output, notes where, for the report to name its line."""
  ref = op.operands[0]
  root = buffers.root_of(ref)
  block = root.made_by("block")
  array = block.operands[0] if block else root
  if not buffers.is_result(array) or (block and not block["output"]):
    return
  where = buffers.extent(ref)
  if block and (outer := IndexMap.of(block)):
    where = where.then(outer)
  with b.when(b.apply("ne", propagation.worst(b, shadow), 0) if shadow else b.all([])):
    what = f"the output {buffers.name_of(root)}, where it is written"
    probes.probe(b, "write", [buffers.beside(b, ref, array), *probes.box(b, where)], what)
