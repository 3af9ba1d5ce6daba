"""Runs single elementwise ops over NumPy arrays, with no frontend or runtime in between."""

import ctypes
import dataclasses
import itertools
from collections.abc import Sequence

import llvmlite.binding as llvm
import numpy as np

from smalti.mosaic.cpu.llvm import arithmetic, builder, compile
from smalti.mosaic.cpu.llvm import target as targets
from smalti.mosaic.cpu.llvm.builder import I32, I64, PTR, VOID
from smalti.mosaic.ir import dtypes, elementwise
from smalti.mosaic.ir.dtypes import BOOL, DType


@dataclasses.dataclass(frozen=True)
class Op:
  name: str
  operands: tuple[DType, ...]
  result: DType

  def __str__(self) -> str:
    return f"{self.name}{list(self.operands)} -> {self.result}"


def ops_on(dtype: DType) -> list[Op]:
  """Every op that computes on `dtype`, conversions aside."""
  ops = []
  for name, signature in elementwise.OPS.items():
    if not signature.is_total:  # Each has a test of its own.
      continue
    if dtype.kind in signature.kinds and signature.form in ("uniform", "predicate"):
      result = BOOL if signature.form == "predicate" else dtype
      ops.append(Op(name, (dtype,) * signature.arity, result))
  return ops


def conversions_of(dtype: DType) -> list[Op]:
  ops = [Op(name, (dtype,), to) for name in ("convert", "bitcast") for to in dtypes.ALL.values()]
  return [op for op in ops if elementwise.check(op.name, op.operands, op.result) is None]


def module_of(ops: Sequence[Op], target: targets.Target, lanes: int) -> builder.Module:
  """A function `op<i>(count, result, *operands)` for each op."""
  module = builder.Module()
  for i, op in enumerate(ops):
    fn = module.function(f"op{i}", VOID, [I64] + [PTR] * (1 + len(op.operands)), exported=True)
    count, output, *inputs = fn.parameters
    with fn.loop(0, count, lanes or 1) as index:
      operands = []
      for address, dtype in zip(inputs, op.operands):
        stored = builder.register_type(dtypes.U8 if dtype is BOOL else dtype, lanes)
        value = fn.load(stored, fn.offset(address, index, dtype.itemsize))
        operands.append(fn.cast("trunc", value, builder.register_type(dtype, lanes)))
      result = arithmetic.emit(fn, target, op.name, operands, op.operands, op.result)
      if op.result is BOOL:
        result = fn.cast("zext", result, result.type.of("i8"))
      fn.store(result, fn.offset(output, index, op.result.itemsize))
    fn.ret()
  return module


def _add_flushing_caller(module: builder.Module, target: targets.Target) -> None:
  """`flushing(f, *arguments)` calls `f` with subnormals flushed, as the runtime does."""
  fn = module.function("flushing", VOID, [PTR, I64, PTR, PTR, PTR, PTR], exported=True)
  callee, *arguments = fn.parameters
  call = f"call void {callee.name}({', '.join(map(str, arguments))})"
  if target.is_x86:
    saved, flushing = fn.variable(I32), fn.variable(builder.const(I32, 0x9FC0))
    fn.call("llvm.x86.sse.stmxcsr", VOID, saved.address)
    fn.call("llvm.x86.sse.ldmxcsr", VOID, flushing.address)
    fn.do(call)
    fn.call("llvm.x86.sse.ldmxcsr", VOID, saved.address)
  else:
    mode = fn.call("llvm.aarch64.get.fpcr", I64)
    fn.call("llvm.aarch64.set.fpcr", VOID, fn.binary("or", mode, 1 << 24))
    fn.do(call)
    fn.call("llvm.aarch64.set.fpcr", VOID, mode)
  fn.ret()


def _stored(dtype: DType) -> np.dtype:
  """NumPy leaves the high bits of a narrow integer's byte clear, and the IR extends into them."""
  return np.dtype(f"{dtype.kind}8") if dtype.is_integer and dtype.bits < 8 else dtype.numpy


class Runner:
  """Ops compiled together, for this machine or for a subset of its features."""

  _names = itertools.count()

  def __init__(self, ops: Sequence[Op], target: targets.Target, lanes: int) -> None:
    module = module_of(ops, target, lanes)
    _add_flushing_caller(module, target)
    library = llvm.JITLibraryBuilder().add_object_img(compile.to_object(str(module), target))
    for fn in module.functions:
      library.export_symbol(fn.name)
    self._ops, self._lanes = list(ops), lanes or 1
    self._jit = llvm.create_lljit_compiler()
    self._code = library.add_current_process().link(self._jit, f"ops{next(self._names)}")

  def __call__(self, op: Op, *operands: np.ndarray) -> np.ndarray:
    """The result; narrow integers come as the bytes that hold them."""
    count = len(operands[0])
    padded = count + -count % self._lanes
    arrays = [np.zeros(padded, _stored(dtype)) for dtype in (op.result, *op.operands)]
    for array, operand in zip(arrays[1:], operands):
      array[:count] = operand.astype(array.dtype, copy=False)
    addresses = [array.ctypes.data for array in arrays] + [0] * (4 - len(arrays))
    flushing = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6)(self._code["flushing"])
    flushing(self._code[f"op{self._ops.index(op)}"], padded, *addresses)
    return arrays[0][:count]
