"""Emits a fully lowered kernel as the LLVM function `smalti_main` that the runtime calls."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from smalti.mosaic import ir
from smalti.mosaic.cpu.llvm import builder, matmul, nest, outlining, refs, views
from smalti.mosaic.cpu.llvm import frame as frames
from smalti.mosaic.cpu.llvm.builder import I32, I64, PTR, VOID, Val, Variable, i64
from smalti.mosaic.cpu.llvm.frame import Emitted, Frame
from smalti.mosaic.cpu.llvm.target import Target
from smalti.mosaic.cpu.ops import Matmul, Nest, RuntimeCall, SharedProducts, Tasks
from smalti.mosaic.ir import ops

_OK, _FAILED = builder.const(I32, 0), builder.const(I32, 1)
_NULL = Val(PTR, "null")
_SCALAR_TRIPS_BETWEEN_POLLS = 4096
_PIECE_PARAMETERS = (PTR, I64, I64, PTR)  # Of `Piece`, in runtime/abi.h.


def emit(kernel: ir.Kernel, target: Target) -> str:
  module = builder.Module(kernel.contracts)
  fn = module.function("smalti_main", I32, [PTR, PTR, PTR], exported=True)
  context, buffers, arena = fn.parameters
  _Emitter(Frame(fn, target), context, arena, buffers).region(kernel.body)
  fn.ret(_OK)
  return str(module)


class _Emitter:
  """Has a method `_<mnemonic>` for each operation, which returns what its results are."""

  def __init__(self, frame: Frame, context: Val, arena: Val, buffers: Val = _NULL) -> None:
    self.frame, self.fn = frame, frame.fn
    self.context, self.arena, self.buffers = context, arena, buffers

  def region(self, region: ir.Region, args: Sequence[Val] = ()) -> list[Val]:
    self.frame.values.update(zip(region.args, args, strict=True))
    if len(parts := outlining.parts(region)) > 1:
      self.in_parts(region, parts)
    else:
      self.in_place(region.ops)
    return self.scalars(region.yields)

  def in_place(self, code: Sequence[ir.Op]) -> None:
    for op in code:
      results: Emitted | list[Val] | None = getattr(self, f"_{op.mnemonic}")(op)
      if op.results and results is not None:
        self.frame.values.update(
          zip(op.results, results if isinstance(results, list) else [results])
        )

  def in_parts(self, region: ir.Region, parts: Sequence[list[ir.Op]]) -> None:
    """Emits each part as a function, and calls it."""
    fn, slots = self.fn, outlining.Slots(self.frame)
    needs = [ir.Region(ops=part).captures() for part in parts]
    passed = dict.fromkeys([*itertools.chain(*needs), *region.yields])
    own = {x for op in region.ops for x in op.results}
    address = fn.reserve()
    slots.save(self.frame, address, [x for x in passed if x not in own])
    for part, needed in zip(parts, needs):
      callee = fn.module.function("part", I32, [PTR] * 4)
      context, arena, buffers, there = callee.parameters
      frame = slots.restore(callee, there, needed)
      _Emitter(frame, context, arena, buffers).in_place(part)
      slots.save(frame, there, [x for op in part for x in op.results if x in passed])
      callee.ret(_OK)
      self.stop_on(fn.call(callee.name, I32, self.context, self.arena, self.buffers, address))
    yielded = [x for x in region.yields if x in own]
    self.frame.values |= slots.restore(fn, address, yielded).values
    fn.set_length(address, slots.count)

  def scalars(self, values: Sequence[ir.Value]) -> list[Val]:
    return [self.frame.scalar(v) for v in values]

  def runtime(self, function: str, result: builder.Type, *arguments: Val) -> Val:
    return self.fn.call(function, result, self.context, *arguments)

  def stop_on(self, status: Val) -> None:
    self.fn.return_if(self.fn.compare("ne", status, 0), status)

  def message(self, op: ops.Reporting) -> list[Val]:
    """The format and the values of the op's message."""
    fn, values = self.fn, [self.frame.index(v) for v in op.values]
    return [frames.constant_string(fn, op.message), frames.integers(fn, "message", values)]

  def arguments(self, values: Sequence[ir.Value]) -> list[Val]:
    """As the runtime takes them: addresses and integers."""
    frame = self.frame
    return [frame.view(x).address if x.is_ref else i64(frame.index(x)) for x in values]

  def in_arena(self, op: ops.Alloc | ops.Fork | SharedProducts) -> Val:
    assert op.offset is not None
    return self.fn.offset(self.arena, op.offset)

  def stop_if_null(self, address: Val) -> Val:
    self.fn.return_if(self.fn.compare("eq", address, _NULL), _FAILED)
    return address

  # Refs.

  def _operand(self, op: ops.Operand) -> Emitted:
    return refs.at(self.fn.load(PTR, self.fn.offset(self.buffers, op.index, 8)), op.result)

  def _alloc(self, op: ops.Alloc) -> Emitted:
    return refs.at(self.in_arena(op), op.result)

  def _table(self, op: ops.Table) -> Emitted:
    return refs.at(self.fn.module.data(op.data), op.result)

  def _view(self, op: ops.View) -> Emitted:
    return refs.view(self.frame, op)

  def _regroup(self, op: ops.Regroup | ops.Reinterpret) -> Emitted:
    return refs.at(self.frame.view(op.source).address, op.result)

  _reinterpret = _regroup

  def _choose(self, op: ops.Choose) -> Emitted:
    a, b = self.frame.view(op.if_true), self.frame.view(op.if_false)
    return refs.choose(self.fn, self.frame.scalar(op.condition), a, b, op.result)

  def _member_ref(self, op: ops.MemberRef) -> Emitted:
    here = self.frame.view(op.source)
    distance = self.fn.product(self.frame.index(op.distance), op.frame_bytes)
    return dataclasses.replace(here, address=self.fn.offset(here.address, distance))

  def _remote_ref(self, op: ops.RemoteRef) -> Emitted:
    arguments = *self.arguments([op.source, op.device]), *self.message(op)
    address = self.stop_if_null(self.runtime("smalti_peer", PTR, *arguments))
    return dataclasses.replace(self.frame.view(op.source), address=address)

  # Scalars and memory.

  def _elementwise(self, op: ops.Elementwise | ops.Constant) -> Emitted:
    return self.frame.compute(op, self.scalars(op.operands))

  _constant = _elementwise

  def _load(self, op: ops.Load) -> Emitted:
    return views.load_scalar(self.fn, self.frame.view(op.ref))

  def _store(self, op: ops.Store) -> None:
    mask = self.frame.scalar(op.mask) if op.mask else None
    views.store_scalar(self.fn, self.frame.view(op.ref), self.frame.scalar(op.value), mask)

  def _gather(self, op: ops.Gather | ops.Scatter) -> Emitted:
    scalars = self.scalars([x for x in op.operands if not x.is_ref])
    return nest.emit_indexed(self.frame, op, scalars, 1)

  _scatter = _gather

  def _copy(self, op: ops.Copy) -> None:
    dst, src = self.frame.view(op.dst), self.frame.view(op.src)
    sizes = [self.frame.index(size) for size in op.sizes]
    arguments = refs.copy_arguments(self.fn, dst, src, sizes)
    if op.queued:
      self.runtime("smalti_queue_copy", VOID, *arguments)
    else:
      self.fn.call("smalti_copy", VOID, *arguments)

  def _nest(self, op: Nest) -> None:
    if op.layout.lane_dim is None:  # A single element.
      nest.emit(self.frame, op)
    else:
      self.loops(op, op.body.captures(), matmul.emit_nest if op.dot else nest.emit)

  def _matmul(self, op: Matmul) -> None:
    self.loops(op, list(dict.fromkeys(op.operands)), matmul.emit)

  def loops(self, op: Nest | Matmul, values: Sequence[ir.Value], emit: Callable[..., None]) -> None:
    """Emits a nest or matmul as a function, which the runtime calls if it comes in pieces."""
    if not op.pieces:
      self.frame.outline(op.mnemonic, values, lambda frame: emit(frame, op))
      return
    fn = self.fn.module.function(op.mnemonic, VOID, _PIECE_PARAMETERS)
    frame, environment = self.frame.close_over(fn, fn.parameters[0], values)
    emit(frame, op, nest.Piece(fn.parameters[1], op.pieces))
    self.share(fn, environment, op.pieces)

  def _shared_products(self, op: SharedProducts) -> None:
    fn, pieces = self.fn.module.function(op.mnemonic, VOID, _PIECE_PARAMETERS), op.matmul.pieces
    there, index, previous, arena = fn.parameters
    frame, environment = self.frame.close_over(fn, there, op.body.captures())
    step = frame.values[op.body.args[0]] = fn.binary("udiv", index, pieces)
    emitter, preparation = _Emitter(frame, _NULL, arena), op.body.ops[:-1]
    emitter.in_place([x for x in preparation if not isinstance(x, Nest)])
    with fn.when(fn.compare("ne", step, fn.binary("udiv", previous, pieces))):
      emitter.in_place([x for x in preparation if isinstance(x, Nest)])
    matmul.emit(frame, op.matmul, nest.Piece(fn.binary("urem", index, pieces), pieces))
    self.share(fn, environment, op.count * pieces, self.in_arena(op), op.frame_bytes)

  def share(
    self, piece: builder.Function, environment: Val, count: int, frame: Val = _NULL, size: int = 0
  ) -> None:
    """Ends the function `piece`, and has the runtime call it `count` times."""
    piece.ret()
    address = Val(PTR, f"@{self.fn.module.intern(piece)}")
    self.runtime("smalti_share", VOID, address, environment, i64(count), frame, i64(size))

  # Control.

  def _check(self, op: ops.Check) -> None:
    fn = self.fn
    holds = fn.intrinsic("expect", self.frame.scalar(op.condition), builder.const(builder.I1, 1))
    passed = fn.label()
    fn.branch(fn.binary("xor", holds, 1), fn.label(), passed)
    self.runtime("smalti_fail", VOID, *self.message(op))
    fn.ret(_FAILED)
    fn.start(passed)

  def _call(self, op: RuntimeCall) -> Emitted:
    type = I32 if op.fallible else I64 if op.results else VOID
    message = self.message(op) if op.formats else []
    result = self.runtime(op.function, type, *self.arguments(op.arguments), *message)
    if op.fallible:
      self.stop_on(result)
    return result

  def probe_arguments(self, op: ops.Probe) -> list[Val]:
    fn = self.fn
    message = self.message(op) if op.message else [_NULL] * 2
    given = self.arguments(op.arguments)
    integers = [fn.cast("ptrtoint", x, I64) if x.type == PTR else x for x in given]
    return [frames.integers(fn, "probed", integers), *message, i64(len(op.values))]

  def _probe(self, op: ops.Probe) -> None:
    self.stop_on(self.runtime(f"smalti_probe_{op.function}", I32, *self.probe_arguments(op)))

  def _probe_buffer(self, op: ops.ProbeBuffer) -> Emitted:
    address = self.runtime(f"smalti_probe_{op.function}", PTR, *self.probe_arguments(op))
    return refs.at(self.stop_if_null(address), op.result)

  def _variables(self, op: ir.Op, inits: Sequence[ir.Value] = ()) -> list[Variable]:
    variables = [self.fn.variable(builder.register_type(v.dtype)) for v in op.results]
    _assign(variables, self.scalars(inits))
    return variables

  def _if(self, op: ops.If) -> list[Val]:
    fn, results = self.fn, self._variables(op)
    otherwise, end = fn.label(), fn.label()
    fn.branch(self.frame.scalar(op.condition), fn.label(), otherwise)
    for region, following in zip(op.regions, (otherwise, end)):
      _assign(results, self.region(region))
      fn.jump(end, then_start=following)
    return _read(results)

  def _for(self, op: ops.For) -> list[Val]:
    fn, body, carried = self.fn, op.body, self._variables(op, op.inits)
    slow = any(isinstance(o, (Nest, Matmul, ops.Copy, ops.For, RuntimeCall)) for o in body.walk())
    start, stop = self.frame.index(op.start), self.frame.index(op.stop)
    with fn.loop(start, stop) as i:
      _assign(carried, self.region(body, [i, *_read(carried)]))
      period = 1 if slow else _SCALAR_TRIPS_BETWEEN_POLLS
      with fn.when(fn.compare("eq", fn.binary("and", i, period - 1), period - 1)):
        self.stop_on(self.runtime("smalti_poll", I32))
    return _read(carried)

  def _while(self, op: ops.While) -> list[Val]:
    fn, test, body, carried = self.fn, op.test, op.body, self._variables(op, op.inits)
    head, end = fn.label(), fn.label()
    fn.jump(head, then_start=head)
    (again,) = self.region(test, _read(carried))
    fn.branch(again, fn.label(), end)
    # It may be waiting for another member. After the body, it may hold a lock.
    self.stop_on(self.runtime("smalti_yield", I32))
    _assign(carried, self.region(body, _read(carried)))
    fn.jump(head, then_start=end)
    return _read(carried)

  def _tasks(self, op: Tasks) -> None:
    fn = self.fn
    head, end = fn.label(), fn.label()
    fn.jump(head, then_start=head)
    task = self.runtime("smalti_next_task", I64, self.frame.scalar(op.count))
    fn.branch(fn.compare("slt", task, self.frame.scalar(op.count)), fn.label(), end)
    self.region(op.body, [task])
    fn.jump(head, then_start=end)

  def _fork(self, op: ops.Fork) -> None:
    body = op.body
    member = self.fn.module.function("member", I32, [PTR, PTR, PTR, I64])
    context, environment, arena, index = member.parameters
    frame, shared = self.frame.close_over(member, environment, body.captures())
    _Emitter(frame, context, arena).region(body, [index])
    member.ret(_OK)
    arguments = (
      Val(PTR, f"@{member.name}"),
      shared,
      self.frame.scalar(op.count),
      self.in_arena(op),
      i64(op.frame_bytes),
    )
    self.stop_on(self.runtime("smalti_fork", I32, *arguments))


def _assign(variables: Sequence[Variable], values: Sequence[Val]) -> None:
  for variable, value in zip(variables, values):
    variable.set(value)


def _read(variables: Sequence[Variable]) -> list[Val]:
  return [variable.get() for variable in variables]
