"""Finds where a NaN or an infinity that reaches an output was first made.

Each float tile and each buffer that is written gets a shadow, as in `track_taint.py`. An element of
it is zero if the value is valid, and else the number that the runtime gave to the element of the
operation that made it. A value that is selected away takes its shadow with it.

    %y = log(%x);  store(%out, %y)
gains
    %s = select(is_nan(%y), %x_shadow, 0)
    if any(is_nan(%y) & (%s == 0)): %s = where those are, note_origin() - iota
    store(%out_shadow, %s)
and the kernel ends with `report_origin` of the first invalid element of its results.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder
from smalti.mosaic.ir.fills import Fill
from smalti.mosaic.sanitize import buffers, control_flow, probes, propagation
from smalti.mosaic.sanitize.propagation import Shadow

# What the kernel's error starts with, and has too if an operation made the value.
HEADING, ORIGIN = "The invalid value is element ", "It comes from "


def run(kernel: ir.Kernel) -> None:
  if kernel.traced_values:
    tracer = _Tracer(kernel)
    probes.instrument(kernel.body, tracer.before, tracer.after)
    tracer.judge(Builder(kernel.body, kernel.loc))


class _Shadows(propagation.Shadows):
  def dtype(self, x: ir.Value) -> dtypes.DType:
    return dtypes.I64


class _Tracer:
  def __init__(self, kernel: ir.Kernel) -> None:
    self.kernel, self.shadows = kernel, _Shadows(set())
    walk = list(kernel.body.walk())
    written = memory.written_roots(walk)
    written |= {op.source for op in walk if isinstance(op, ops.Block) and op.result in written}
    written |= {op.result for op in walk if isinstance(op, ops.Block) and op.source in written}
    self.written = {root for root in written if root.dtype.is_float}
    self.floats = {x for op in walk for x in op.results if not x.is_ref and x.dtype.is_float}
    self.buffers: dict[ir.Value, ir.Value] = {}  # The shadow of each root.
    self.carries: dict[ir.Op, control_flow.Carries] = {}

  def before(self, b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    if isinstance(op, control_flow.Control):
      self.carries[op] = control_flow.Carries(b, op, self.shadows, self.floats, pure=False)

  def after(self, b: Builder, op: ir.Op, enclosing: probes.Enclosing) -> None:
    shadows = self.shadows
    match op:
      case _ if op in self.carries:
        self.carries.pop(op).finish(b)
      case ops.Grid() if not any(inner.orders_steps for inner in op.walk()):
        # The shadows are in one thread's arena, so even a kernel that only copies must stay there.
        _note(Builder(op.step, op.loc), "a step", (), enclosing)
      case ops.Buffer() if op.result in self.written:
        self.buffers[op.result] = self.define(b, op)
      case ops.Copy() if target := self.mirror(b, op.dst):
        b.copy(target, self.mirror(b, op.src) or _zeros(b, op.src.shape), op.sizes)
      case ops.Store() | ops.Scatter() if target := self.mirror(b, op.ref):
        shadow = shadows[op.value] or self.blame(b, op.value, None, "a constant", enclosing)
        b.op(dataclasses.replace(op, ref=target, value=shadow, atomic=False))
      case _ if not op.results or op.result not in self.floats or isinstance(op, ops.Constant):
        pass
      case ops.Load() | ops.Gather():
        stored = self.mirror(b, op.ref)
        inherited = stored and b.value(dataclasses.replace(op, ref=stored), _shadow_type(op.result))
        shadows[op.result] = self.blame(b, op.result, inherited, _describe_read(op), enclosing)
      case ops.Elementwise(kind="select"):
        either = [shadows.passed_to(b, x, x) for x in op.args[1:]]
        inherited = b.select(op.args[0], *either)
        shadows[op.result] = self.blame(b, op.result, inherited, "a constant", enclosing)
      case ops.Elementwise() | ops.Reduce() | ops.Dot():
        name = f"`{op.kind}`" if isinstance(op, ops.Elementwise) else f"`{op.mnemonic}`"
        shadows[op.result] = self.blame(b, op.result, self.earliest(b, op), name, enclosing)
      case _ if any(shadows[x] for x in propagation.moved_operands(op)):
        moved = [shadows[x] for x in op.operands]
        shadows[op.result] = propagation.through(b, op, moved, dtypes.I64)

  # Values.

  def is_invalid(self, b: Builder, x: ir.Value) -> ir.Value:
    is_nan, is_not_finite = b.apply("ne", x, x), b.apply("not", b.apply("is_finite", x))
    if "inf" not in self.kernel.traced_values:
      return is_nan
    if "nan" in self.kernel.traced_values:
      return is_not_finite
    return b.all([is_not_finite, b.apply("not", is_nan)])

  def earliest(self, b: Builder, op: ops.Elementwise | ops.Reduce | ops.Dot) -> Shadow:
    """For each element of the result, the greatest number of all that it is computed from."""
    found = [self.shadows[x] for x in op.operands]
    if isinstance(op, ops.Reduce):
      return found[0] and b.reduce("max", found[0], op.dims)
    if isinstance(op, ops.Dot):
      shape, last = op.result.shape, op.result.rank - 1
      kept = [*range(last)], [*range(last - 1), last]
      found = [
        x and b.broadcast(b.reduce("max", x, [summed]), shape, dims)
        for x, summed, dims in zip(found, (last, last - 1), kept)
      ]
    present = [x for x in found if x]
    return functools.reduce(functools.partial(b.apply, "max"), present) if present else None

  def blame(
    self, b: Builder, x: ir.Value, inherited: Shadow, what: str, enclosing: probes.Enclosing
  ) -> ir.Value:
    """The shadow of `x`. Its invalid elements that have inherited no number were made by `what`."""
    invalid = self.is_invalid(b, x)
    shadow = b.select(invalid, propagation.or_clean(b, inherited, x.shape, dtypes.I64), 0)
    is_new = b.all([invalid, b.apply("eq", shadow, 0)])

    def numbered() -> list[ir.Value]:
      first = _note(b, what, x.shape, enclosing)
      return [b.select(is_new, b.sub(first, _flat_index(b, x.shape)), shadow)]

    return b.if_(b.reduce("or", is_new, range(x.rank)), numbered, lambda: [shadow])[0]

  # Memory.

  def define(self, b: Builder, op: ops.Buffer) -> ir.Value:
    type = ir.Ref(op.result.shape, dtypes.I64)
    if isinstance(op, ops.Block):
      source, contents = self.buffers[op.source], ops.Contents.FETCHED
      return b.value(dataclasses.replace(op, source=source, fill=0, contents=contents), type)
    return b.value(ops.Alloc(name=op.name, space=op.space, fill=Fill.ZERO), type)

  def mirror(self, b: Builder, ref: ir.Value) -> Shadow:
    """The same view of the shadow as `ref` is of its buffer, unless it has another type."""
    shadow, chain = self.buffers.get(buffers.root_of(ref)), buffers.derivation(ref)
    if shadow is None or any(op.result.dtype is not op.source.dtype for op in chain):
      return None
    for op in chain:
      shadow = b.value(dataclasses.replace(op, source=shadow), ir.Ref(op.result.shape, dtypes.I64))
    return shadow

  def judge(self, b: Builder) -> None:
    """Reports the first invalid element of the results, of those that have an origin if any do."""
    operands = [op.result for op in b.region.ops if isinstance(op, ops.Operand)]
    results = [x for x in operands if buffers.is_result(x) and x.dtype.is_float and x.size]
    if self.kernel.collective:
      b.op(ops.DeviceBarrier())
    for ref in filter(self.buffers.__contains__, results):
      shadow = self.buffers[ref]
      is_made = b.all([self.is_invalid(b, b.load(ref)), b.apply("ne", b.load(shadow), 0)])
      with _at_first(b, is_made) as index:
        b.op(ops.ReportOrigin(b.load(b.at(shadow, *index)), message=_element(ref), values=index))
    for ref in results:
      with _at_first(b, self.is_invalid(b, b.load(ref))) as index:
        unmade = "it was never written, or was copied from an input or from unwritten memory"
        b.check(b.const(0, dtypes.BOOL), f"{_element(ref)}: {unmade}", index)


@contextlib.contextmanager
def _at_first(b: Builder, mask: ir.Value) -> Iterator[list[ir.Value]]:
  """A branch that is taken if any of `mask` is set. It gets the index of the first such."""
  first = b.reduce("min", b.select(mask, _flat_index(b, mask.shape), mask.size), range(mask.rank))
  with b.when(b.apply("lt", first, mask.size)):
    yield b.unravel(first, mask.shape)


def _element(ref: ir.Value) -> str:
  return f"{HEADING}[{', '.join(['{}'] * ref.rank)}] of {buffers.name_of(ref)}"


def _note(b: Builder, what: str, shape: ir.Shape, enclosing: probes.Enclosing) -> ir.Value:
  who, members = probes.by_whom(enclosing)
  sizes = b.table(np.array(shape, np.int64), dtypes.I64)
  op = ops.NoteOrigin(sizes, message=f"{ORIGIN}{what}{who}", values=members)
  return b.value(op, ir.Tile((), dtypes.I64))


def _describe_read(op: ops.Load | ops.Gather) -> str:
  if memory.is_temporary(op.ref) or isinstance(memory.buffer(op.ref), ops.Table):
    return "a constant, or an index out of range"
  return (
    f"a read of {buffers.name_of(op.ref)} (an input, an edge block's padding, or memory that is "
    "unwritten or out of range)"
  )


def _shadow_type(x: ir.Value) -> ir.Tile:
  return ir.Tile(x.shape, dtypes.I64)


def _flat_index(b: Builder, shape: ir.Shape) -> ir.Value:
  return b.ravel([b.iota(shape, d, dtypes.I64) for d in range(len(shape))], shape)


def _zeros(b: Builder, shape: ir.Shape) -> ir.Value:
  zero = b.table(np.zeros(1, np.int64), dtypes.I64)
  return b.slice(zero, [0], shape, ((None, 0),) * len(shape))
