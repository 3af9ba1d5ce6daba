"""Emits a fully lowered kernel as the LLVM function `smalti_main` that the runtime calls."""

import dataclasses
from collections.abc import Callable, Sequence

from smalti.mosaic import ir
from smalti.mosaic.cpu.llvm import builder, matmul, nest, refs, views
from smalti.mosaic.cpu.llvm import frame as frames
from smalti.mosaic.cpu.llvm.builder import I32, I64, PTR, VOID, Val, Variable, i64
from smalti.mosaic.cpu.llvm.frame import Emitted, Frame
from smalti.mosaic.cpu.llvm.target import Target
from smalti.mosaic.ir import elementwise, ops

_OK, _FAILED = builder.const(I32, 0), builder.const(I32, 1)
_SCALAR_TRIPS_BETWEEN_POLLS = 4096


def emit(kernel: ir.Kernel, target: Target) -> str:
  module = builder.Module()
  fn = module.function("smalti_main", I32, [PTR, PTR, PTR], exported=True)
  context, buffers, arena = fn.parameters
  _Emitter(Frame(fn, target), context, arena, buffers).region(kernel.body)
  fn.ret(_OK)
  return str(module)


class _Emitter:
  """Has a method `_<name>` for each operation, which returns what its results are."""

  def __init__(self, frame: Frame, context: Val, arena: Val, buffers: Val | None = None) -> None:
    self.frame, self.fn = frame, frame.fn
    self.context, self.arena, self.buffers = context, arena, buffers

  def region(self, region: ir.Region, args: Sequence[Val] = ()) -> list[Val]:
    values = self.frame.values
    values.update(zip(region.args, args, strict=True))
    for op in region.ops:
      computes = op.name in elementwise.OPS or op.name == "constant"
      method: Callable[[ir.Op], Emitted | list[Val] | None]
      method = self._compute if computes else getattr(self, f"_{op.name}")
      results = method(op)
      if op.results and results is not None:
        values.update(zip(op.results, results if isinstance(results, list) else [results]))
    return self.scalars(region.yields)

  def scalars(self, values: Sequence[ir.Value]) -> list[Val]:
    return [self.frame.scalar(v) for v in values]

  def runtime(self, function: str, result: builder.Type, *arguments: Val) -> Val:
    return self.fn.call(function, result, self.context, *arguments)

  def stop_on(self, status: Val) -> None:
    self.fn.return_if(self.fn.compare("ne", status, 0), status)

  def message(self, op: ir.Op) -> list[Val]:
    """The format and the values of the op's message, if it has one."""
    if "message" not in op.attrs:
      return []
    fn, values = self.fn, [self.frame.index(v) for v in ops.message_values(op)]
    return [frames.constant_string(fn, op["message"]), frames.integers(fn, "message", values)]

  def arguments(self, op: ir.Op) -> list[Val]:
    """The operands of a call to the runtime, less its message's, as addresses and integers."""
    passed = op.operands[: len(op.operands) - len(ops.message_values(op))]
    frame = self.frame
    return [frame.view(x).address if x.is_ref else i64(frame.index(x)) for x in passed]

  # Refs.

  def _operand(self, op: ir.Op) -> Emitted:
    assert self.buffers is not None
    return refs.at(self.fn.load(PTR, self.fn.offset(self.buffers, op["index"], 8)), op.result)

  def _alloc(self, op: ir.Op) -> Emitted:
    return refs.at(self.fn.offset(self.arena, op["offset"]), op.result)

  def _table(self, op: ir.Op) -> Emitted:
    return refs.at(self.fn.module.data(op["data"]), op.result)

  def _view(self, op: ir.Op) -> Emitted:
    return refs.view(self.frame, op)

  def _regroup(self, op: ir.Op) -> Emitted:
    return refs.at(self.frame.view(op.operands[0]).address, op.result)

  _reinterpret = _regroup

  def _choose(self, op: ir.Op) -> Emitted:
    a, b = map(self.frame.view, op.operands[1:])
    return refs.choose(self.fn, self.frame.scalar(op.operands[0]), a, b, op.result)

  def _guard(self, op: ir.Op) -> Emitted:
    return refs.guard(self.frame, op, self.fn.offset(self.arena, op["offset"]))

  def _peer(self, op: ir.Op) -> Emitted:
    here = self.frame.view(op.operands[0])
    if "function" in op.attrs:
      address = self.runtime(op["function"], PTR, *self.arguments(op), *self.message(op))
      self.fn.return_if(self.fn.compare("eq", address, Val(PTR, "null")), _FAILED)
    else:
      distance = self.fn.product(self.frame.index(op.operands[1]), op.attrs.get("frame_bytes", 0))
      address = self.fn.offset(here.address, distance)
    return dataclasses.replace(here, address=address)

  # Scalars and memory.

  def _compute(self, op: ir.Op) -> Emitted:
    return self.frame.compute(op, self.scalars(op.operands))

  def _load(self, op: ir.Op) -> Emitted:
    return views.load_scalar(self.fn, self.frame.view(op.operands[0]))

  def _store(self, op: ir.Op) -> None:
    views.store_scalar(self.fn, self.frame.view(op.operands[0]), *self.scalars(op.operands[1:]))

  def _gather(self, op: ir.Op) -> Emitted:
    view = self.frame.view(op.operands[0])
    return nest.emit_indexed(self.frame, op, view, self.scalars(op.operands[1:]), 1)

  _scatter = _gather

  def _copy(self, op: ir.Op) -> None:
    dst, src = map(self.frame.view, op.operands[:2])
    sizes = [self.frame.index(size) for size in op.operands[2:]]
    arguments = refs.copy_arguments(self.fn, dst, src, sizes)
    if "queued" in op.attrs:
      self.runtime("smalti_queue_copy", VOID, *arguments)
    else:
      self.fn.call("smalti_copy", VOID, *arguments)

  def _nest(self, op: ir.Op) -> None:
    if op["layout"].lane_dim is None:  # A single element.
      nest.emit(self.frame, op)
    else:
      self.loops(op, op.regions[0].captures(), nest.emit)

  def _matmul(self, op: ir.Op) -> None:
    self.loops(op, list(dict.fromkeys(op.operands)), matmul.emit)

  def loops(self, op: ir.Op, values: Sequence[ir.Value], emit: Callable[..., None]) -> None:
    """Emits a nest or matmul as a function, which the runtime calls if it comes in pieces."""
    if "pieces" not in op.attrs:
      self.frame.outline(op.name, values, lambda frame: emit(frame, op))
      return
    module = self.fn.module
    fn = module.function(op.name, VOID, [PTR, I64])
    frame, environment = self.frame.close_over(fn, fn.parameters[0], values)
    emit(frame, op, nest.Piece(fn.parameters[1], op["pieces"]))
    fn.ret()
    self.runtime(
      "smalti_share", VOID, Val(PTR, f"@{module.intern(fn)}"), environment, i64(op["pieces"])
    )

  # Control.

  def _check(self, op: ir.Op) -> None:
    fn = self.fn
    holds = fn.intrinsic("expect", self.frame.scalar(op.operands[0]), builder.const(builder.I1, 1))
    passed = fn.label()
    fn.branch(fn.binary("xor", holds, 1), fn.label(), passed)
    self.runtime("smalti_fail", VOID, *self.message(op))
    fn.ret(_FAILED)
    fn.start(passed)

  def _call(self, op: ir.Op) -> Emitted:
    fallible = op.attrs.get("fallible")
    type = I32 if fallible else I64 if op.results else VOID
    result = self.runtime(op["function"], type, *self.arguments(op), *self.message(op))
    if fallible:
      self.stop_on(result)
    return result

  def _probe(self, op: ir.Op) -> Emitted | None:
    fn, count = self.fn, len(ops.message_values(op))
    message = self.message(op) or [Val(PTR, "null")] * 2
    integers = [fn.cast("ptrtoint", x, I64) if x.type == PTR else x for x in self.arguments(op)]
    arguments = frames.integers(fn, "probed", integers), *message, i64(count)
    if not op.results:
      self.stop_on(self.runtime(op["function"], I32, *arguments))
      return None
    address = self.runtime(op["function"], PTR, *arguments)
    fn.return_if(fn.compare("eq", address, Val(PTR, "null")), _FAILED)
    return refs.at(address, op.result)

  def _variables(self, op: ir.Op, inits: Sequence[ir.Value] = ()) -> list[Variable]:
    variables = [self.fn.variable(builder.register_type(v.dtype)) for v in op.results]
    _assign(variables, self.scalars(inits))
    return variables

  def _if(self, op: ir.Op) -> list[Val]:
    fn, results = self.fn, self._variables(op)
    otherwise, end = fn.label(), fn.label()
    fn.branch(self.frame.scalar(op.operands[0]), fn.label(), otherwise)
    for region, following in zip(op.regions, (otherwise, end)):
      _assign(results, self.region(region))
      fn.jump(end, then_start=following)
    return _read(results)

  def _for(self, op: ir.Op) -> list[Val]:
    fn, (body,), carried = self.fn, op.regions, self._variables(op, op.operands[2:])
    slow = any(o.name in ("nest", "matmul", "copy", "for", "call") for o in body.walk())
    start, stop = map(self.frame.index, op.operands[:2])
    with fn.loop(start, stop) as i:
      _assign(carried, self.region(body, [i, *_read(carried)]))
      period = 1 if slow else _SCALAR_TRIPS_BETWEEN_POLLS
      with fn.when(fn.compare("eq", fn.binary("and", i, period - 1), period - 1)):
        self.stop_on(self.runtime("smalti_poll", I32))
    return _read(carried)

  def _while(self, op: ir.Op) -> list[Val]:
    fn, (test, body), carried = self.fn, op.regions, self._variables(op, op.operands)
    head, end = fn.label(), fn.label()
    fn.jump(head, then_start=head)
    (again,) = self.region(test, _read(carried))
    fn.branch(again, fn.label(), end)
    _assign(carried, self.region(body, _read(carried)))
    self.stop_on(self.runtime("smalti_yield", I32))  # It may be waiting for another member.
    fn.jump(head, then_start=end)
    return _read(carried)

  def _tasks(self, op: ir.Op) -> None:
    fn = self.fn
    head, end = fn.label(), fn.label()
    fn.jump(head, then_start=head)
    task = self.runtime("smalti_next_task", I64)
    fn.branch(fn.compare("slt", task, self.frame.scalar(op.operands[0])), fn.label(), end)
    self.region(op.regions[0], [task])
    fn.jump(head, then_start=end)

  def _fork(self, op: ir.Op) -> None:
    (body,) = op.regions
    member = self.fn.module.function("member", I32, [PTR, PTR, PTR, I64])
    context, environment, arena, index = member.parameters
    frame, shared = self.frame.close_over(member, environment, body.captures())
    _Emitter(frame, context, arena).region(body, [index])
    member.ret(_OK)
    arguments = (
      Val(PTR, f"@{member.name}"),
      shared,
      self.frame.scalar(op.operands[0]),
      self.fn.offset(self.arena, op["offset"]),
      i64(op["frame_bytes"]),
    )
    self.stop_on(self.runtime("smalti_fork", I32, *arguments))


def _assign(variables: Sequence[Variable], values: Sequence[Val]) -> None:
  for variable, value in zip(variables, values):
    variable.set(value)


def _read(variables: Sequence[Variable]) -> list[Val]:
  return [variable.get() for variable in variables]
