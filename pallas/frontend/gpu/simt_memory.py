"""The MLIR operations with which `inline_mgpu` reaches memory, on tiles as in `simt_ops.py`.

Each memref and pointer belongs to one argument of the function, its `Memory`. A memref's value is
its offset there in elements, and a pointer's is its offset in bytes, both in the chip's order.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir as mlir_ir

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import avals, refs
from smalti.pallas.frontend.gpu import ptx, simt_ops, tiling
from smalti.pallas.frontend.gpu.simt_ops import Batch, rule
from smalti.pallas.frontend.gpu.threads import LANES, THREADS
from smalti.pallas.frontend.rules import atomics

LOADS = "memref.load", "vector.load", "llvm.load", "nvvm.ldmatrix"
STORES = (
  "memref.store",
  "vector.store",
  "llvm.store",
  "nvvm.stmatrix",
  "nvvm.cp.async.shared.global",
)

_DYNAMIC_INDEX = -(1 << 31)  # Of `llvm.getelementptr`: an operand gives it.
_REDUCTION = re.compile(
  r"red(?:\.[\w:]+)*?\.(?P<kind>add|min|max|and|or|xor)(?:\.noftz)?(?:\.v\d)?"
  r"\.(?P<type>b?f|[usb])(?P<bits>16|32)(?:x2)?\s+\[\$0\],(?P<values>[\s,$\d]+)"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
  ref: refs.Ref
  tiling: tiling.Tiling

  def at(self, b: Builder, address: ir.Value, bits: int) -> refs.Ref:
    """For each address, which counts bits, the elements that hold that many from there on."""
    size = self.ref.dtype.bits
    if bits % size:
      raise avals.Unsupported(f"its function moves {bits} bits of an array of {self.ref.dtype}")
    shape = (*address.shape[:2], bits // size)
    addresses = b.add(b.index(address), b.mul(b.iota(shape, 2, dtypes.I64), size))
    places = self.place(b, addresses)
    return self.ref.index(b, [b.broadcast(place, shape) for place in places])

  def place(self, b: Builder, address: ir.Value) -> list[ir.Value]:
    """The index of the element that has the bit at `address`."""
    order = tiling.Order(self.ref.shape, self.ref.dtype.bits, self.tiling)
    return b.unravel(b.apply("div", order.row_major(b, address), order.bits), order.shape)


def _read(
  op: Batch, memory: Memory, address: ir.Value, dtype: dtypes.DType, width: int
) -> ir.Value:
  x = memory.at(op.b, address, width * dtype.bits).load(op.b)
  return simt_ops.regrouped(op.b, x, dtype)


def _target(op: Batch, memory: Memory, address: ir.Value, x: ir.Value) -> list[Any]:
  """Where each thread's vector `x` goes, the same as elements of that memory, and their mask."""
  b, outer = op.b, (len(op.ops), THREADS)
  x = simt_ops.regrouped(b, b.broadcast(x, (*outer, x.shape[2])), memory.ref.dtype)
  target = memory.at(b, b.broadcast(address, (*outer, 1)), x.shape[2] * x.dtype.bits)
  return [target, x, op.mask and b.broadcast(op.mask, x.shape)]


def _write(op: Batch, memory: Memory, address: ir.Value, x: ir.Value) -> list[ir.Value]:
  target, x, mask = _target(op, memory, address, x)
  target.store(op.b, x, mask)
  return []


# Memrefs.


def _offset(op: Batch, which: int, offset: ir.Value, indices: Sequence[Any]) -> ir.Value:
  strides, _ = op.ops[0].operands[which].type.get_strides_and_offset()
  for index, stride in zip(indices, strides, strict=True):
    offset = op.b.add(offset, op.b.mul(op.b.index(index), stride))
  return offset


@rule("memref.subview")
def _subview(op: Batch, offset: ir.Value, *dynamic: ir.Value) -> ir.Value:
  if any(list(op["operandSegmentSizes"])[2:]):
    raise avals.Unsupported("its function takes a slice whose size or stride is not static")
  given, unknown = iter(dynamic), mlir_ir.ShapedType.get_dynamic_stride_or_offset()
  return _offset(op, 0, offset, [next(given) if i == unknown else i for i in op["static_offsets"]])


@rule(*(f"memref.{name}" for name in ("collapse_shape", "expand_shape", "transpose", "cast")))
@rule("llvm.addrspacecast")
def _same_place(op: Batch, x: ir.Value) -> ir.Value:
  return x


@rule("memref.load", "vector.load")
def _load(op: Batch, offset: ir.Value, *indices: ir.Value) -> ir.Value:
  address = op.b.mul(_offset(op, 0, offset, indices), op.dtype.bits)
  return _read(op, op.memory(0), address, op.dtype, op.width)


@rule("memref.store", "vector.store")
def _store(op: Batch, x: ir.Value, offset: ir.Value, *indices: ir.Value) -> list[ir.Value]:
  address = op.b.mul(_offset(op, 1, offset, indices), x.dtype.bits)
  return _write(op, op.memory(1), address, op.spelled_out([x])[0])


# Pointers.


@rule("builtin.unrealized_conversion_cast")
def _descriptor(op: Batch, offset: ir.Value) -> list[ir.Value]:
  """A memref as LLVM's struct, of which the first fields are two base pointers and the offset."""
  if not isinstance(op.ops[0].operands[0].type, mlir_ir.MemRefType):
    raise avals.Unsupported("its function makes a memref of a pointer")
  return [op.b.index(0), op.b.index(0), offset]


@rule("llvm.ptrtoint", "llvm.inttoptr")
def _as_integer(op: Batch, x: ir.Value) -> ir.Value:
  return op.b.convert(x, op.dtype)


@rule("llvm.getelementptr")
def _element_pointer(op: Batch, pointer: ir.Value, *dynamic: ir.Value) -> ir.Value:
  b, element, (static, *inner) = op.b, op["elem_type"].value, op["rawConstantIndices"]
  if inner:
    raise avals.Unsupported("its function points into a struct")
  size = -(-simt_ops.width_of(element) * simt_ops.dtype_of(element).bits // 8)
  return b.add(pointer, b.mul(b.index(dynamic[0] if static == _DYNAMIC_INDEX else static), size))


@rule("llvm.load")
def _load_at(op: Batch, pointer: ir.Value) -> ir.Value:
  return _read(op, op.memory(0), op.b.mul(pointer, 8), op.dtype, op.width)


@rule("llvm.store")
def _store_at(op: Batch, x: ir.Value, pointer: ir.Value) -> list[ir.Value]:
  return _write(op, op.memory(1), op.b.mul(pointer, 8), op.spelled_out([x])[0])


@rule("nvvm.cp.async.shared.global")
def _copy(op: Batch, dst: ir.Value, src: ir.Value, *valid: ir.Value) -> list[ir.Value]:
  """If it is told how many bytes are valid, zeros follow those."""
  b, source = op.b, op.memory(1)
  dtype = source.ref.dtype
  x = _read(op, source, b.mul(src, 8), dtype, 8 * op["size"].value // dtype.bits)
  for size in valid:
    starts = b.mul(b.iota((1, 1, x.shape[2]), 2), dtype.bits)
    x = b.select(b.apply("lt", starts, b.mul(size, 8)), x, 0)
  return _write(op, op.memory(0), b.mul(dst, 8), x)


def reduction(op: Any) -> re.Match[str] | None:
  """The parts of `op`, if it is PTX's `red`."""
  text = ptx.instructions(op.attributes["asm_string"].value) if op.name == "llvm.inline_asm" else []
  return _REDUCTION.fullmatch(text[0]) if len(text) == 1 else None


def reduce_into(op: Batch, found: re.Match[str], xs: Sequence[ir.Value]) -> list[ir.Value]:
  b, memory, kind = op.b, op.memory(0), found["kind"]
  dtype = memory.ref.dtype
  if dtype.bits != int(found["bits"]) or dtype.is_float != found["type"].endswith("f"):
    raise avals.Unsupported(f"its function applies `{found[0]}` to an array of {dtype}")
  if dtype.is_integer and kind in ("min", "max"):
    kind = found["type"] + kind
  values = [xs[int(n)] for n in re.findall(r"\d+", found["values"])]
  joined = b.concatenate([b.broadcast(x, (len(op.ops), THREADS, 1)) for x in values], 2)
  target, x, mask = _target(op, memory, b.mul(xs[0], 8), joined)
  atomics.update(b, target, kind, x, mask)
  return []


# Matrices of 8 by 8 halfwords. Thread 8i + r of a warp points at row r of matrix i, and register i
# of thread 4r + c holds columns 2c and 2c + 1 of that row, or of the transposed matrix.


def _halfwords(op: Batch, pointer: ir.Value, matrix: int) -> list[ir.Value]:
  """The addresses of the two halves of each thread's register for that matrix."""
  attributes = " ".join(str(op.ops[0].attributes[key]) for key in op.ops[0].attributes)
  if re.search(r"b8|= 16\b", attributes):
    raise avals.Unsupported(f"its function moves matrices of the kind `{attributes}`")
  b, threads = op.b, np.arange(THREADS)
  first, (row, pair) = threads // LANES * LANES + 8 * matrix, np.divmod(threads % LANES, 4)
  addresses = []
  for half in range(2):
    r, c = (
      (row, 2 * pair + half) if simt_ops.case(op["layout"]) == "row" else (2 * pair + half, row)
    )
    start = simt_ops.from_threads(b, pointer, simt_ops.table(b, (first + r).reshape(1, -1, 1)))
    column = b.index(simt_ops.table(b, c.reshape(1, -1, 1)))
    addresses.append(b.add(b.mul(start, 8), b.mul(column, 16)))
  return addresses


@rule("nvvm.ldmatrix")
def _load_matrices(op: Batch, pointer: ir.Value) -> list[ir.Value]:
  def register(matrix: int) -> ir.Value:
    halves = [_read(op, op.memory(0), at, dtypes.I16, 1) for at in _halfwords(op, pointer, matrix)]
    return simt_ops.regrouped(op.b, op.b.concatenate(halves, 2), dtypes.I32)

  return [register(matrix) for matrix in range(op["num"].value)]


@rule("nvvm.stmatrix")
def _store_matrices(op: Batch, pointer: ir.Value, *registers: ir.Value) -> list[ir.Value]:
  for matrix, register in enumerate(registers):
    halves = simt_ops.regrouped(op.b, register, dtypes.I16)
    for half, address in enumerate(_halfwords(op, pointer, matrix)):
      _write(op, op.memory(0), address, op.b.slice_dim(halves, 2, half, 1))
  return []
