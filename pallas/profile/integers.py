"""Compiles a kernel's integer arithmetic, and the memory that it uses, for the machine.

A scalar is a register. A ref, or a small tile, is a strided run of the machine's cells. Whatever
has no code here is unknown.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.pallas.profile.assembly import UNKNOWN, Assembler, Operand

MAX_CELLS = 1 << 22  # Of one buffer, over all its copies.

_BINARY = {
  name.lower(): name for name in "Add Sub Mul Div Rem Min Max And Or Xor Shl Eq Ne Lt Le".split()
} | {"shr_arith": "Shr"}
_ON_BOOLEANS = {"add": "Either", "or": "Either", "max": "Either", "mul": "And", "min": "And"}
_COUNTERS = (ir.Space.SEMAPHORE, ir.Space.BARRIER)


@dataclasses.dataclass(frozen=True)
class Pointer:
  """Element `i` is the cell `base + offset + i . strides`, if that is among `size` from `base`."""

  base: Operand
  size: Operand
  strides: tuple[int, ...]
  offset: Operand = 0
  # From here to the same buffer of the next member of its fork, and of the next device.
  member_stride: int = 0
  device_stride: int = 0


@dataclasses.dataclass(frozen=True)
class Team:
  """The agents that run the code being compiled, each with buffers of its own."""

  index: Operand = 0
  count: int = 1
  is_kernels: bool = False  # Whether the innermost fork is one that the kernel has.
  device: Operand = 0
  devices: int = 1


class Integers:
  def __init__(self, code: Assembler) -> None:
    self.code, self.team = code, Team()
    self.cells = 0
    self.initial: list[tuple[slice, np.ndarray | int]] = []  # All other cells start unknown.
    self.operands: dict[ops.Operand, slice] = {}
    self.scalars: dict[ir.Value, Operand] = {}
    self._pointers: dict[ir.Value, Pointer | None] = {}

  def __getitem__(self, x: ir.Value) -> Operand:
    return self.scalars.get(x, UNKNOWN) if x.known is None else x.known

  def address(self, ref: ir.Value, indices: Sequence[Operand] = ()) -> Operand:
    return self._address(self._pointers.get(ref), indices)

  def _address(self, pointer: Pointer | None, indices: Sequence[Operand]) -> Operand:
    if pointer is None:
      return UNKNOWN
    return self.code.address(pointer.base, self._offset(pointer, indices), pointer.size)

  def _offset(self, pointer: Pointer, indices: Sequence[Operand]) -> Operand:
    terms = [self.code.apply("Mul", i, stride) for i, stride in zip(indices, pointer.strides)]
    return self.code.fold("Add", [pointer.offset, *terms])

  def _element(self, x: ir.Value, indices: Sequence[Operand]) -> Operand:
    """Of a ref, a tile or a scalar."""
    if not x.is_ref and (not x.rank or x.known is not None):
      return self[x]
    address = self.address(x, indices)
    return UNKNOWN if address == UNKNOWN else self.code.value("Load", address)

  def allocate(self, shape: ir.Shape, initial: np.ndarray | int | None = None) -> Pointer | None:
    """New cells for each agent of the team, unless they would be too many."""
    team, size = self.team, int(np.prod(shape))
    if size * team.count > MAX_CELLS:
      return None
    first, self.cells = self.cells, self.cells + size * team.count
    if initial is not None:
      self.initial.append((slice(first, self.cells), initial))
    base = self.code.apply("Add", first, self.code.apply("Mul", team.index, size))
    strides = memory.dense_strides(shape)
    return Pointer(
      base, size, strides, 0, size * team.is_kernels, size * team.count // team.devices
    )

  def compile(self, op: ir.Op) -> None:
    """`op` has no regions."""
    if isinstance(op, (ops.Store, ops.Scatter, ops.Copy)):
      self._write(op)
    elif op.result.is_ref:
      self._pointers[op.result] = self._ref(op)
    elif op.result.known is None:
      self._tile(op)

  def _ref(self, op: ir.Op) -> Pointer | None:
    code, result = self.code, op.result
    source = None
    if isinstance(op, ops.Derived) and op.source.dtype is result.dtype:
      source = self._pointers.get(op.source)
    match op:
      case ops.Window() if source:
        offset = self._offset(source, [self[start] for start in op.starts])
        walked = tuple(n or 0 for n in memory.strides_along(op.axes, source.strides))
        return dataclasses.replace(source, offset=offset, strides=walked)
      case ops.MemberRef() if source:
        moved = code.apply("Mul", self[op.distance], source.member_stride)
        return dataclasses.replace(source, base=code.apply("Add", source.base, moved))
      case ops.RemoteRef() if source:
        distance = code.apply("Sub", self[op.device], self.team.device)
        moved = code.apply("Mul", distance, source.device_stride)
        return dataclasses.replace(source, base=code.apply("Add", source.base, moved))
      case ops.Regroup() if source:
        strides = memory.regrouped(op.source.shape, source.strides, result.shape) or ()
        is_static = len(strides) == result.rank
        return dataclasses.replace(source, strides=strides) if is_static else None
      case ops.Choose():
        return self._choose(op)
      case ops.Table():
        return self.allocate(result.shape, np.frombuffer(op.data, _stored(result.dtype)))
      case ops.Operand():
        first, pointer = self.cells, self.allocate(result.shape)
        if pointer:
          self.operands[op] = slice(first, self.cells)
        return pointer
      case ops.Alloc():
        return self.allocate(result.shape, 0 if op.space in _COUNTERS else None)
    return None

  def _choose(self, op: ops.Choose) -> Pointer | None:
    first, second = self._pointers.get(op.if_true), self._pointers.get(op.if_false)
    if first is None or second is None or first.strides != second.strides:
      return None
    select = functools.partial(self.code.select, self[op.condition])
    return dataclasses.replace(
      first,
      base=select(first.base, second.base),
      size=select(first.size, second.size),
      offset=select(first.offset, second.offset),
    )

  def _write(self, op: ops.Store | ops.Scatter | ops.Copy) -> None:
    code = self.code
    if isinstance(op, ops.Copy):
      if self._pointers.get(op.dst):
        sizes = [code.apply("Max", self[n], 0) for n in op.sizes]
        with code.nest(sizes) as at:
          code.emit("Store", a=self.address(op.dst, at), b=self._element(op.src, at))
    elif self._pointers.get(op.ref):
      with code.nest(op.value.shape) as at:
        indices = [self._element(i, at) for i in op.indices] or at
        address, x = self.address(op.ref, indices), self._element(op.value, at)
        if op.mask:
          x = code.select(self._element(op.mask, at), x, code.value("Load", address))
        code.emit("Store", a=address, b=x)

  def _tile(self, op: ir.Op) -> None:
    code, element, result = self.code, self._element, op.result
    define = functools.partial(self._define, result)
    match op:
      case ops.Elementwise():
        define(lambda at: _elementwise(code, op, [element(x, at) for x in op.args]))
      case ops.SemaphoreRead():
        code.emit("Yield")
        define(lambda at: element(op.cell, at))
      case ops.Load():
        define(lambda at: element(op.ref, at))
      case ops.Gather():
        define(lambda at: element(op.ref, [element(i, at) for i in op.indices]))
      case ops.Iota():
        define(lambda at: at[op.dim])
      case ops.Annotate():
        define(lambda at: element(op.source, at))
      case ops.Broadcast():
        dims = list(zip(op.dims, op.source.shape))
        define(lambda at: element(op.source, [at[d] if n > 1 else 0 for d, n in dims]))
      case ops.Transpose():
        define(lambda at: element(op.source, [at[op.order.index(d)] for d in range(result.rank)]))
      case ops.Slice():
        define(lambda at: element(op.source, self._walked(op, at)))
      case ops.Reshape():
        define(lambda at: element(op.source, self._reshaped(at, result.shape, op.source.shape)))
      case ops.Reduce():
        define(lambda at: self._reduce(op, at))

  def _define(self, x: ir.Value, element: Callable[[Sequence[Operand]], Operand]) -> None:
    if not x.rank:
      self.scalars[x] = element(())
      return
    self._pointers[x] = self.allocate(x.shape)
    with self.code.nest(x.shape) as at:
      self.code.emit("Store", a=self.address(x, at), b=element(at))

  def _walked(self, op: ops.Window, at: Sequence[Operand]) -> list[Operand]:
    indices = [self[start] for start in op.starts]
    for i, (dim, step) in zip(at, op.axes):
      if dim is not None:
        indices[dim] = self.code.apply("Add", indices[dim], self.code.apply("Mul", i, step))
    return indices

  def _reshaped(self, at: Sequence[Operand], old: ir.Shape, new: ir.Shape) -> list[Operand]:
    flat = self._offset(Pointer(0, 0, memory.dense_strides(old)), at)
    return [
      self.code.apply("Rem", self.code.apply("Div", flat, stride), n)
      for n, stride in zip(new, memory.dense_strides(new))
    ]

  def _reduce(self, op: ops.Reduce, at: Sequence[Operand]) -> Operand:
    x, code = op.source, self.code
    total = code.variable(max(int(ops.identity(op.kind, x.dtype)), UNKNOWN + 1))
    with code.nest([x.shape[d] for d in op.dims]) as inner:
      kept, reduced = iter(at), iter(inner)
      indices = [next(reduced if d in op.dims else kept) for d in range(x.rank)]
      code.emit(_opcode(op.kind, x.dtype), total, total, self._element(x, indices))
    return total


def _stored(dtype: dtypes.DType) -> np.dtype:
  return np.dtype(np.int8) if dtype.bits < 8 else dtype.numpy


def _opcode(kind: str, dtype: dtypes.DType) -> str:
  return (dtype is dtypes.BOOL and _ON_BOOLEANS.get(kind)) or _BINARY[kind]


def _wrapped(code: Assembler, x: Operand, dtype: dtypes.DType) -> Operand:
  if dtype.bits == 64:
    return x
  is_signed = dtype.kind == "int"
  return code.apply("Extend", x, dtype.bits) if is_signed else code.apply("And", x, dtype.limits[1])


def _elementwise(code: Assembler, op: ops.Elementwise, xs: Sequence[Operand]) -> Operand:
  dtype, given = op.result.dtype, op.args[-1].dtype
  if given.is_float:
    return UNKNOWN
  match op.kind:
    case "select":
      return code.select(*xs)
    case "gt" | "ge":
      return code.apply("Lt" if op.kind == "gt" else "Le", xs[1], xs[0])
    case "convert" if dtype is dtypes.BOOL:
      return code.apply("Ne", xs[0], 0)
    case "convert" | "bitcast":
      low, high = op.args[0].bounds or given.limits
      fits = dtype.limits[0] <= low and high <= dtype.limits[1]
      return xs[0] if fits else _wrapped(code, xs[0], dtype)
    case "not":
      return code.apply("Xor", xs[0], -1 if dtype.kind == "int" else dtype.limits[1])
    case "neg":
      return _wrapped(code, code.apply("Sub", 0, xs[0]), dtype)
    case "abs":
      return code.apply("Max", xs[0], code.apply("Sub", 0, xs[0]))
    case "sign":
      return code.apply("Max", code.apply("Min", xs[0], 1), -1)
    case "shr_logical" if dtype.bits < 64:
      bits = _wrapped(code, xs[0], dtypes.unsigned(dtype.bits))
      return _wrapped(code, code.apply("Shr", bits, xs[1]), dtype)
    case "shr_logical":
      kept = code.apply("Shr", (1 << 63) - 1, code.apply("Sub", xs[1], 1))
      return code.select(xs[1], code.apply("And", code.apply("Shr", *xs), kept), xs[0])
    case kind if kind in _BINARY:
      x = code.apply(_opcode(kind, given), *xs)
      return _wrapped(code, x, dtype) if _may_overflow(op) else x
  return UNKNOWN


def _may_overflow(op: ops.Elementwise) -> bool:
  """Sums of indices are taken not to."""
  dtype = op.result.dtype
  if dtype is dtypes.BOOL or (op.result.bounds or dtype.limits) != dtype.limits:
    return False
  return op.kind in ("mul", "shl") or (op.kind in ("add", "sub") and dtype is not dtypes.I32)
