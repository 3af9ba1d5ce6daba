"""The MLIR operations that `inline_mgpu` may compute with, on tiles `[operation, thread, element]`.

Along a dimension of size 1 a tile is the same throughout. MLIR's integers have no sign, and are
signed here.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from jax.extend.mlir import ir as mlir_ir
from jaxlib.mlir.dialects import arith

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import avals
from smalti.pallas.frontend.gpu import ptx
from smalti.pallas.frontend.gpu.threads import LANES, THREADS, Thread

_TYPES = {str(t): t for t in dtypes.ALL.values()} | {"i1": dtypes.BOOL, "index": dtypes.I64}


def dtype_of(type: Any) -> dtypes.DType:
  if isinstance(type, mlir_ir.MemRefType) or str(type).startswith("!llvm.ptr"):
    return dtypes.I64
  if found := _TYPES.get(str(getattr(type, "element_type", type)).lower()):
    return found
  raise avals.Unsupported(f"its function computes on values of type {type}")


def width_of(type: Any) -> int:
  return math.prod(type.shape) if isinstance(type, mlir_ir.VectorType) else 1


def case(attribute: Any) -> str:
  """Of an enumeration: `#gpu<dim x>` gives `x`."""
  return re.findall(r"\w+", str(attribute))[-1]


def signless(b: Builder, x: ir.Value) -> ir.Value:
  return b.bitcast(x, dtypes.ALL[f"int{x.dtype.bits}"]) if x.dtype.kind == "uint" else x


def table(b: Builder, indices: np.ndarray) -> ir.Value:
  return b.load(b.table(indices.astype(np.int32), dtypes.I32))


def _unsigned(b: Builder, x: ir.Value) -> ir.Value:
  return x if x.dtype is dtypes.BOOL else b.bitcast(x, dtypes.unsigned(x.dtype.bits))


@dataclasses.dataclass(frozen=True)
class Batch:
  """Operations that differ only in their operands, or constants that differ in value."""

  b: Builder
  thread: Thread
  ops: Sequence[Any]
  memories: Sequence[Any]  # For each operand, the `simt_memory.Memory` that it points into or None.
  mask: ir.Value | None  # The threads that run, unless all do.

  def memory(self, operand: int) -> Any:
    if self.memories[operand] is None:
      raise avals.Unsupported("its function reaches memory that it was not given")
    return self.memories[operand]

  def __getitem__(self, attribute: str) -> Any:
    return self.ops[0].attributes[attribute]

  @property
  def dtype(self) -> dtypes.DType:
    return dtype_of(self.ops[0].result.type)

  @property
  def width(self) -> int:
    return width_of(self.ops[0].result.type)

  def spelled_out(self, xs: Sequence[ir.Value]) -> list[ir.Value]:
    """The first operands, with one shape but for a column for each element that they have."""
    outer = np.broadcast_shapes(*(x.shape[:2] for x in xs))
    return [
      self.b.broadcast(x, (*outer, width_of(v.type))) for x, v in zip(xs, self.ops[0].operands)
    ]


_RULES: dict[str, Callable[..., Any]] = {}
_R = TypeVar("_R", bound=Callable[..., Any])


def rule(*names: str) -> Callable[[_R], _R]:
  def register(function: _R) -> _R:
    _RULES.update(dict.fromkeys(names, function))
    return function

  return register


def check(op: Any) -> None:
  if op.name not in _RULES or len(op.results) > 1:
    raise avals.Unsupported(f"its function has the operation `{op.name}`")


def translate(batch: Batch, operands: Sequence[Any]) -> list[ir.Value]:
  """Its result, or each field of it."""
  result = _RULES[batch.ops[0].name](batch, *operands)
  return result if isinstance(result, list) else [result]


# Arithmetic.

_ELEMENTWISE = {
  **{f"arith.{op}{kind}": op for op in ("add", "sub", "mul") for kind in "if"},
  **{f"arith.{op}i": op for op in ("and", "or", "xor", "shl")},
  **{f"arith.{op}{sign}i": op for op in ("div", "rem", "min", "max") for sign in "su"},
  **{f"arith.{op}f": op[:3] for op in ("div", "neg", "minimum", "maximum")},
  **{"arith.shrui": "shr_logical", "arith.shrsi": "shr_arith", "arith.select": "select"},
  **{f"math.{op}": op for op in ("exp", "exp2", "log", "log2", "tanh", "sqrt", "rsqrt", "fma")},
  **{f"math.{op}": op for op in ("sin", "cos", "erf", "floor", "ceil")},
  **{f"llvm.{op}": op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")},
  **{"llvm.udiv": "div", "llvm.urem": "rem"},
  **{"math.absf": "abs", "math.absi": "abs"},
}


@rule(*_ELEMENTWISE)
def _elementwise(op: Batch, *xs: ir.Value) -> ir.Value:
  b, name = op.b, op.ops[0].name
  operands = [_unsigned(b, x) for x in xs] if re.search(r"ui$|\.u", name) else xs
  return b.bitcast(b.apply(_ELEMENTWISE[name], *operands), op.dtype)


@rule("arith.constant", "llvm.mlir.constant")
def _constant(op: Batch) -> ir.Value:
  def elements(attribute: Any) -> list[Any]:
    if not hasattr(attribute.type, "shape"):
      return [attribute.value] * op.width
    return [attribute.get_splat_value().value] * op.width if attribute.is_splat else list(attribute)

  rows = np.array([[elements(each.attributes["value"])] for each in op.ops]).astype(op.dtype.numpy)
  if rows.tobytes() == rows.flat[0].tobytes() * rows.size:
    return op.b.const(rows.flat[0], op.dtype)
  return op.b.load(op.b.table(rows, op.dtype))


@rule("llvm.mlir.undef", "llvm.mlir.poison")
def _undefined(op: Batch) -> ir.Value:
  return op.b.const(0, op.dtype)


@rule("arith.cmpi")
def _compare_integers(op: Batch, *xs: ir.Value) -> ir.Value:
  predicate = arith.CmpIPredicate(op["predicate"].value).name  # Such as 'eq', 'slt' or 'uge'.
  operands = [_unsigned(op.b, x) for x in xs] if predicate.startswith("u") else xs
  return op.b.apply(predicate[-2:], *operands)


# The ordered comparisons, of which any must hold. All are false of a NaN.
_ORDERED = {
  **{f"O{name.upper()}": (name,) for name in ("eq", "gt", "ge", "lt", "le")},
  **{"ONE": ("lt", "gt"), "ORD": ("lt", "ge"), "AlwaysFalse": ()},
}
_NEGATION_OF = {
  **{"UEQ": "ONE", "UGT": "OLE", "UGE": "OLT", "ULT": "OGE", "ULE": "OGT", "UNE": "OEQ"},
  **{"UNO": "ORD", "AlwaysTrue": "AlwaysFalse"},
}


@rule("arith.cmpf")
def _compare_floats(op: Batch, x: ir.Value, y: ir.Value) -> ir.Value:
  b, predicate = op.b, arith.CmpFPredicate(op["predicate"].value).name
  tests = [b.apply(name, x, y) for name in _ORDERED[_NEGATION_OF.get(predicate, predicate)]]
  holds = functools.reduce(functools.partial(b.apply, "or"), tests, b.const(0, dtypes.BOOL))
  return b.apply("not", holds) if predicate in _NEGATION_OF else holds


@rule("arith.extf", "arith.truncf", "arith.fptosi", "arith.trunci", "arith.index_cast")
def _convert(op: Batch, x: ir.Value) -> ir.Value:
  return op.b.convert(op.b.apply("and", x, 1) if op.dtype is dtypes.BOOL else x, op.dtype)


@rule("arith.extsi", "arith.sitofp")
def _convert_signed(op: Batch, x: ir.Value) -> ir.Value:
  wide = op.b.convert(x, op.dtype)
  return op.b.sub(0, wide) if x.dtype is dtypes.BOOL else wide


@rule("arith.extui", "arith.uitofp", "arith.index_castui")
def _convert_unsigned(op: Batch, x: ir.Value) -> ir.Value:
  return op.b.convert(_unsigned(op.b, x), op.dtype)


@rule("arith.fptoui")
def _convert_to_unsigned(op: Batch, x: ir.Value) -> ir.Value:
  return op.b.bitcast(op.b.convert(x, dtypes.unsigned(op.dtype.bits)), op.dtype)


@rule("llvm.inline_asm")
def _assembly(op: Batch, *xs: ir.Value) -> ir.Value | list[ir.Value]:
  count = op["constraints"].value.count("=")
  outputs = ptx.run(op.b, op["asm_string"].value, count, xs)
  return outputs if count > 1 else op.b.bitcast(outputs[0], op.dtype)


# Vectors and structs.


@rule("llvm.extractvalue")
def _field(op: Batch, struct: Sequence[ir.Value]) -> ir.Value:
  at, *inner = op["position"]
  if inner:
    raise avals.Unsupported("its function reads the sizes or strides of a memref's descriptor")
  return op.b.bitcast(struct[at], op.dtype)


@rule("vector.broadcast")
def _splat(op: Batch, x: ir.Value) -> ir.Value:
  return x


def _position(op: Batch, given: Sequence[ir.Value]) -> ir.Value:
  return op.b.index(given[0] if given else op["static_position"][0])


@rule("vector.extract", "llvm.extractelement")
def _extract(op: Batch, x: ir.Value, *position: ir.Value) -> ir.Value:
  b, at = op.b, _position(op, position)
  result = b.slice_dim(x, 2, 0, 1)
  for i in range(1, x.shape[2]):
    result = b.select(b.apply("eq", at, i), b.slice_dim(x, 2, i, 1), result)
  return result


@rule("vector.insert")
def _insert(op: Batch, x: ir.Value, into: ir.Value, *position: ir.Value) -> ir.Value:
  places = op.b.iota((1, 1, op.width), 2, dtypes.I64)
  return op.b.select(op.b.apply("eq", places, _position(op, position)), x, into)


@rule("llvm.insertelement")
def _insert_element(op: Batch, into: ir.Value, x: ir.Value, position: ir.Value) -> ir.Value:
  return _insert(op, x, into, position)


@rule("vector.from_elements")
def _from_elements(op: Batch, *xs: ir.Value) -> ir.Value:
  return op.b.concatenate(op.spelled_out(xs), 2)


@rule("vector.shuffle", "llvm.shufflevector")
def _shuffle(op: Batch, *xs: ir.Value) -> ir.Value:
  b, picks = op.b, [max(i, 0) for i in op["mask"]]
  both = b.concatenate(op.spelled_out(xs), 2)
  if picks == list(range(picks[0], picks[0] + len(picks))):
    return b.slice_dim(both, 2, picks[0], len(picks))
  return b.concatenate([b.slice_dim(both, 2, i, 1) for i in picks], 2)


@rule("arith.bitcast", "vector.bitcast", "llvm.bitcast")
def _bitcast(op: Batch, x: ir.Value) -> ir.Value:
  return regrouped(op.b, x if op.dtype.bits == x.dtype.bits else op.spelled_out([x])[0], op.dtype)


def regrouped(b: Builder, x: ir.Value, dtype: dtypes.DType) -> ir.Value:
  """Each vector's bits as elements of `dtype`. Narrow ones fill a word from its low bits up."""
  if dtype.bits == x.dtype.bits:
    return b.bitcast(x, dtype)
  bits, word = b.bitcast(x, dtypes.unsigned(x.dtype.bits)), dtypes.unsigned(dtype.bits)
  *outer, width = x.shape
  count, spare = divmod(width * x.dtype.bits, dtype.bits)
  if spare:
    raise avals.Unsupported(f"its function takes {width} of {x.dtype} for elements of {dtype}")
  shape = (*outer, min(width, count), max(width, count) // min(width, count))
  shifts = b.mul(b.iota(shape, 3), min(dtype.bits, x.dtype.bits))
  if dtype.bits > x.dtype.bits:
    fields = b.apply("shl", b.convert(b.reshape(bits, shape), word), b.convert(shifts, word))
    return b.bitcast(b.reduce("or", fields, [3]), dtype)
  fields = b.apply("shr_logical", b.broadcast(bits, shape, range(3)), b.convert(shifts, bits.dtype))
  return b.bitcast(b.reshape(b.convert(fields, word), (*outer, count)), dtype)


# Threads and blocks.


@rule("gpu.thread_id")
def _thread_id(op: Batch) -> ir.Value:
  b = op.b
  if case(op["dimension"]) != "x":
    return b.index(0)
  return b.add(b.iota((1, THREADS, 1), 1, dtypes.I64), b.mul(op.thread.warpgroup, THREADS))


@rule("gpu.block_dim")
def _block_dim(op: Batch) -> ir.Value:
  is_x = case(op["dimension"]) == "x"
  return op.b.index(op.thread.launch.warpgroups * THREADS if is_x else 1)


@rule("gpu.cluster_id", "gpu.cluster_dim", "gpu.cluster_block_id", "gpu.cluster_dim_blocks")
@rule("gpu.block_id", "gpu.grid_dim")
def _place(op: Batch) -> ir.Value:
  b, thread, dim = op.b, op.thread, "xyz".index(case(op["dimension"]))
  grid, cluster = thread.launch.cuda_grid, thread.launch.cuda_cluster
  outer, inner = b.unravel(thread.cluster, grid[::-1]), b.unravel(thread.block, cluster[::-1])
  answers: dict[str, ir.Value | int] = {
    "gpu.cluster_id": outer[2 - dim],
    "gpu.cluster_dim": grid[dim],
    "gpu.cluster_block_id": inner[2 - dim],
    "gpu.cluster_dim_blocks": cluster[dim],
    "gpu.block_id": b.add(b.mul(outer[2 - dim], cluster[dim]), inner[2 - dim]),
    "gpu.grid_dim": grid[dim] * cluster[dim],
  }
  return b.index(answers[op.ops[0].name])


def _lanes(b: Builder) -> ir.Value:
  return b.apply("and", b.iota((1, THREADS, 1), 1), LANES - 1)


@rule("nvvm.elect.sync")
def _elect(op: Batch, *_: ir.Value) -> ir.Value:
  return op.b.apply("eq", _lanes(op.b), 0)


def from_threads(b: Builder, x: ir.Value, sources: ir.Value) -> ir.Value:
  """For each thread, what its thread in `sources` has of `x`."""
  if x.shape[1] == 1:
    return x
  shape = np.broadcast_shapes(x.shape, sources.shape)
  stored = b.spill(b.broadcast(x, shape))
  return b.gather(stored, [b.iota(shape, 0), sources, b.iota(shape, 2)], shape)


@rule("nvvm.shfl.sync")
def _exchange(op: Batch, _: ir.Value, x: ir.Value, by: ir.Value, limits: ir.Value) -> ir.Value:
  """`limits` has the last lane of a segment, and above it the lane's bits that name its segment."""
  b, lane, kind = op.b, _lanes(op.b), case(op["kind"])
  if "return_value_and_is_valid" in op.ops[0].attributes:
    raise avals.Unsupported("its function asks whether a shuffle stayed in its segment")
  by, last, segment = (
    b.apply("and", v, LANES - 1) for v in (by, limits, b.apply("shr_logical", limits, 8))
  )

  def in_segment(low_bits: ir.Value) -> ir.Value:
    return b.apply(
      "or", b.apply("and", lane, segment), b.apply("and", low_bits, b.apply("not", segment))
    )

  moves = {"up": "sub", "down": "add", "bfly": "xor"}
  source = b.apply(moves[kind], lane, by) if kind in moves else in_segment(by)
  source = b.select(b.apply("ge" if kind == "up" else "le", source, in_segment(last)), source, lane)
  return from_threads(b, x, b.add(b.sub(b.iota((1, THREADS, 1), 1), lane), source))


@rule("nvvm.vote.sync")
def _vote(op: Batch, _: ir.Value, x: ir.Value) -> ir.Value:
  """The warps of a warpgroup take one branch here, so they all vote together."""
  vote = case(op["kind"])
  kind = {"any": "or", "all": "and"}.get(vote)
  if kind is None:
    raise avals.Unsupported(f"its function takes a vote of the kind `{vote}`")
  return op.b.reshape(op.b.reduce(kind, x, [1, 2]), (x.shape[0], 1, 1))
