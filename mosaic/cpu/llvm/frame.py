"""An LLVM function being emitted: what each IR value is in it, and how to pass values on."""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from smalti.mosaic import ir
from smalti.mosaic.cpu.llvm import arithmetic, builder
from smalti.mosaic.cpu.llvm.builder import VOID, Function, Val
from smalti.mosaic.cpu.llvm.target import Target
from smalti.mosaic.cpu.llvm.views import Int, View
from smalti.mosaic.ir import dtypes, ops

Emitted = Val | View

_Part = TypeVar("_Part", bound=Int)


@dataclasses.dataclass
class Frame:
  fn: Function
  target: Target
  values: dict[ir.Value, Emitted] = dataclasses.field(default_factory=dict)

  def scalar(self, value: ir.Value) -> Val:
    emitted = self.values[value]
    assert isinstance(emitted, Val)
    return emitted

  def view(self, value: ir.Value) -> View:
    emitted = self.values[value]
    assert isinstance(emitted, View)
    return emitted

  def index(self, value: ir.Value) -> Int:
    return self.widened(self.scalar(value), value.dtype) if value.known is None else value.known

  def widened(self, x: Val, dtype: dtypes.DType) -> Val:
    """An integer as 64 bits."""
    return self.fn.cast("sext" if dtype.kind == "int" else "zext", x, x.type.of("i64"))

  def compute(self, op: ops.Constant | ops.Elementwise, operands: Sequence[Val]) -> Val:
    """An elementwise operation or constant, on scalars or on vectors."""
    if isinstance(op, ops.Constant):
      return arithmetic.constant(op.result.dtype, op.value)
    types = [x.dtype for x in op.args]
    return arithmetic.emit(self.fn, self.target, op.kind, operands, types, op.result.dtype)

  def registers(self, values: Sequence[ir.Value]) -> list[Val]:
    """What another function must be given to know `values`."""
    parts: list[Int] = []
    for emitted in (self.values[v] for v in values):
      parts += [emitted.address, *emitted.strides] if isinstance(emitted, View) else [emitted]
    return [part for part in parts if _is_register(part) and isinstance(part, Val)]

  def passed_to(self, fn: Function, values: Sequence[ir.Value], received: Iterator[Val]) -> Frame:
    """The frame of `fn`, which has `received` the `registers` of `values`."""

    def moved(part: _Part) -> _Part | Val:
      return next(received) if _is_register(part) else part

    frame = Frame(fn, self.target)
    for value in values:
      emitted = self.values[value]
      if isinstance(emitted, View):
        address = moved(emitted.address)
        strides = tuple(map(moved, emitted.strides))
        frame.values[value] = dataclasses.replace(emitted, address=address, strides=strides)
      else:
        frame.values[value] = moved(emitted)
    return frame

  def outline(self, name: str, values: Sequence[ir.Value], emit: Callable[[Frame], None]) -> None:
    """Emits code that uses `values` as a function, and calls it.

    LLVM's time grows faster than a function's size, and kernels that Python has unrolled repeat
    the same nests, which are then compiled once.
    """
    arguments, module = self.registers(values), self.fn.module
    fn = module.function(name, VOID, [x.type for x in arguments])
    emit(self.passed_to(fn, values, iter(fn.parameters)))
    fn.ret()
    self.fn.call(module.intern(fn), VOID, *arguments)

  def close_over(
    self, fn: Function, environment: Val, values: Sequence[ir.Value]
  ) -> tuple[Frame, Val]:
    """The frame of `fn`, which the runtime will call, and what to pass as its `environment`."""
    shared = self.registers(values)
    received = [fn.load(x.type, fn.offset(environment, i, 8)) for i, x in enumerate(shared)]
    return self.passed_to(fn, values, iter(received)), self.fn.array("environment", shared)


def _is_register(part: Int) -> bool:
  return isinstance(part, Val) and part.name.startswith("%")


def constant_string(fn: Function, text: str) -> Val:
  return fn.module.data(text.encode(errors="replace") + b"\0")


def integers(fn: Function, name: str, values: Sequence[Int]) -> Val:
  """An array for the runtime to read: a constant if it can be, or else the stack array `name`."""
  known = [v % 2**64 for v in values if isinstance(v, int)]
  if len(known) == len(values):
    return fn.module.data(struct.pack(f"<{len(known)}Q", *known))
  return fn.array(name, [builder.i64(v) for v in values])
