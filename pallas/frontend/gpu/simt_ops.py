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
from jaxlib.mlir.dialects import arith

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import avals, refs
from smalti.pallas.frontend.gpu import ptx
from smalti.pallas.frontend.gpu.threads import THREADS, Thread

_TYPES = {str(t): t for t in dtypes.ALL.values()} | {"i1": dtypes.BOOL, "index": dtypes.I64}


def _dtype(type: Any) -> dtypes.DType:
  if found := _TYPES.get(str(getattr(type, "element_type", type)).lower()):
    return found
  raise avals.Unsupported(f"its function computes on values of type {type}")


def _width(type: Any) -> int:
  return math.prod(getattr(type, "shape", ()))


def _case(attribute: Any) -> str:
  """Of an enumeration: `#gpu<dim x>` gives `x`."""
  return re.findall(r"\w+", str(attribute))[-1]


def signless(b: Builder, x: ir.Value) -> ir.Value:
  return b.bitcast(x, dtypes.ALL[f"int{x.dtype.bits}"]) if x.dtype.kind == "uint" else x


def _unsigned(b: Builder, x: ir.Value) -> ir.Value:
  return x if x.dtype is dtypes.BOOL else b.bitcast(x, dtypes.unsigned(x.dtype.bits))


@dataclasses.dataclass(frozen=True)
class _Batch:
  """Operations that differ only in their operands, or constants that differ in value."""

  b: Builder
  thread: Thread
  ops: Sequence[Any]

  def __getitem__(self, attribute: str) -> Any:
    return self.ops[0].attributes[attribute]

  @property
  def dtype(self) -> dtypes.DType:
    return _dtype(self.ops[0].result.type)

  @property
  def width(self) -> int:
    return _width(self.ops[0].result.type)

  def spelled_out(self, xs: Sequence[ir.Value]) -> list[ir.Value]:
    """The first operands, with one shape but for a column for each element that they have."""
    outer = np.broadcast_shapes(*(x.shape[:2] for x in xs))
    return [self.b.broadcast(x, (*outer, _width(v.type))) for x, v in zip(xs, self.ops[0].operands)]


_RULES: dict[str, Callable[..., Any]] = {}
_R = TypeVar("_R", bound=Callable[..., Any])


def _rule(*names: str) -> Callable[[_R], _R]:
  def register(function: _R) -> _R:
    _RULES.update(dict.fromkeys(names, function))
    return function

  return register


def check(op: Any) -> None:
  if op.name not in _RULES or len(op.results) != 1:
    raise avals.Unsupported(f"its function has the operation `{op.name}`")


def translate(
  b: Builder, thread: Thread, ops: Sequence[Any], operands: Sequence[Any]
) -> list[ir.Value]:
  """The result of `ops`, or each field of it."""
  result = _RULES[ops[0].name](_Batch(b, thread, ops), *operands)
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
  **{"math.absf": "abs", "math.absi": "abs"},
}


@_rule(*_ELEMENTWISE)
def _elementwise(op: _Batch, *xs: ir.Value) -> ir.Value:
  b, name = op.b, op.ops[0].name
  operands = [_unsigned(b, x) for x in xs] if name.endswith("ui") else xs
  return b.bitcast(b.apply(_ELEMENTWISE[name], *operands), op.dtype)


@_rule("arith.constant")
def _constant(op: _Batch) -> ir.Value:
  def elements(attribute: Any) -> list[Any]:
    if not hasattr(attribute.type, "shape"):
      return [attribute.value] * op.width
    return [attribute.get_splat_value().value] * op.width if attribute.is_splat else list(attribute)

  rows = np.array([[elements(each.attributes["value"])] for each in op.ops]).astype(op.dtype.numpy)
  if rows.tobytes() == rows.flat[0].tobytes() * rows.size:
    return op.b.const(rows.flat[0], op.dtype)
  return op.b.load(op.b.table(rows, op.dtype))


@_rule("llvm.mlir.undef", "llvm.mlir.poison")
def _undefined(op: _Batch) -> ir.Value:
  return op.b.const(0, op.dtype)


@_rule("arith.cmpi")
def _compare_integers(op: _Batch, *xs: ir.Value) -> ir.Value:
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


@_rule("arith.cmpf")
def _compare_floats(op: _Batch, x: ir.Value, y: ir.Value) -> ir.Value:
  b, predicate = op.b, arith.CmpFPredicate(op["predicate"].value).name
  tests = [b.apply(name, x, y) for name in _ORDERED[_NEGATION_OF.get(predicate, predicate)]]
  holds = functools.reduce(functools.partial(b.apply, "or"), tests, b.const(0, dtypes.BOOL))
  return b.apply("not", holds) if predicate in _NEGATION_OF else holds


@_rule("arith.extf", "arith.truncf", "arith.fptosi", "arith.trunci", "arith.index_cast")
def _convert(op: _Batch, x: ir.Value) -> ir.Value:
  return op.b.convert(op.b.apply("and", x, 1) if op.dtype is dtypes.BOOL else x, op.dtype)


@_rule("arith.extsi", "arith.sitofp")
def _convert_signed(op: _Batch, x: ir.Value) -> ir.Value:
  wide = op.b.convert(x, op.dtype)
  return op.b.sub(0, wide) if x.dtype is dtypes.BOOL else wide


@_rule("arith.extui", "arith.uitofp", "arith.index_castui")
def _convert_unsigned(op: _Batch, x: ir.Value) -> ir.Value:
  return op.b.convert(_unsigned(op.b, x), op.dtype)


@_rule("arith.fptoui")
def _convert_to_unsigned(op: _Batch, x: ir.Value) -> ir.Value:
  return op.b.bitcast(op.b.convert(x, dtypes.unsigned(op.dtype.bits)), op.dtype)


@_rule("llvm.inline_asm")
def _assembly(op: _Batch, *xs: ir.Value) -> ir.Value | list[ir.Value]:
  count = op["constraints"].value.count("=")
  outputs = ptx.run(op.b, op["asm_string"].value, count, xs)
  return outputs if count > 1 else op.b.bitcast(outputs[0], op.dtype)


# Vectors and structs.


@_rule("llvm.extractvalue")
def _field(op: _Batch, struct: Sequence[ir.Value]) -> ir.Value:
  (at,) = op["position"]
  return op.b.bitcast(struct[at], op.dtype)


@_rule("vector.broadcast")
def _splat(op: _Batch, x: ir.Value) -> ir.Value:
  return x


def _position(op: _Batch, given: Sequence[ir.Value]) -> ir.Value:
  return op.b.index(given[0] if given else op["static_position"][0])


@_rule("vector.extract", "llvm.extractelement")
def _extract(op: _Batch, x: ir.Value, *position: ir.Value) -> ir.Value:
  b, at = op.b, _position(op, position)
  result = b.slice_dim(x, 2, 0, 1)
  for i in range(1, x.shape[2]):
    result = b.select(b.apply("eq", at, i), b.slice_dim(x, 2, i, 1), result)
  return result


@_rule("vector.insert")
def _insert(op: _Batch, x: ir.Value, into: ir.Value, *position: ir.Value) -> ir.Value:
  places = op.b.iota((1, 1, op.width), 2, dtypes.I64)
  return op.b.select(op.b.apply("eq", places, _position(op, position)), x, into)


@_rule("llvm.insertelement")
def _insert_element(op: _Batch, into: ir.Value, x: ir.Value, position: ir.Value) -> ir.Value:
  return _insert(op, x, into, position)


@_rule("vector.from_elements")
def _from_elements(op: _Batch, *xs: ir.Value) -> ir.Value:
  return op.b.concatenate(op.spelled_out(xs), 2)


@_rule("vector.shuffle", "llvm.shufflevector")
def _shuffle(op: _Batch, *xs: ir.Value) -> ir.Value:
  b, picks = op.b, [max(i, 0) for i in op["mask"]]
  both = b.concatenate(op.spelled_out(xs), 2)
  if picks == list(range(picks[0], picks[0] + len(picks))):
    return b.slice_dim(both, 2, picks[0], len(picks))
  return b.concatenate([b.slice_dim(both, 2, i, 1) for i in picks], 2)


@_rule("arith.bitcast", "vector.bitcast", "llvm.bitcast")
def _bitcast(op: _Batch, x: ir.Value) -> ir.Value:
  """Narrow elements fill a word from its low bits up."""
  b, dtype = op.b, op.dtype
  if dtype.bits == x.dtype.bits:
    return b.bitcast(x, dtype)
  (x,) = op.spelled_out([x])
  bits, word = b.bitcast(x, dtypes.unsigned(x.dtype.bits)), dtypes.unsigned(dtype.bits)
  *outer, width = x.shape
  shape = (*outer, min(width, op.width), max(width, op.width) // min(width, op.width))
  shifts = b.mul(b.iota(shape, 3), min(dtype.bits, x.dtype.bits))
  if dtype.bits > x.dtype.bits:
    fields = b.apply("shl", b.convert(b.reshape(bits, shape), word), b.convert(shifts, word))
    return b.bitcast(b.reduce("or", fields, [3]), dtype)
  fields = b.apply("shr_logical", b.broadcast(bits, shape, range(3)), b.convert(shifts, bits.dtype))
  return b.bitcast(b.reshape(b.convert(fields, word), (*outer, op.width)), dtype)


# Threads and memory.


@_rule("gpu.thread_id")
def _thread_id(op: _Batch) -> ir.Value:
  b = op.b
  if _case(op["dimension"]) != "x":
    return b.index(0)
  return b.add(b.iota((1, THREADS, 1), 1, dtypes.I64), b.mul(op.thread.warpgroup, THREADS))


@_rule("gpu.block_dim")
def _block_dim(op: _Batch) -> ir.Value:
  is_x = _case(op["dimension"]) == "x"
  return op.b.index(op.thread.launch.warpgroups * THREADS if is_x else 1)


@_rule("memref.load")
def _load(op: _Batch, ref: refs.Ref, *indices: ir.Value) -> ir.Value:
  shape = np.broadcast_shapes((1, 1, 1), *(i.shape for i in indices))
  return signless(op.b, ref.gather(op.b, indices, shape))


@_rule("nvvm.vote.sync")
def _vote(op: _Batch, _: ir.Value, x: ir.Value) -> ir.Value:
  """The warps of a warpgroup take one branch here, so they all vote together."""
  vote = _case(op["kind"])
  kind = {"any": "or", "all": "and"}.get(vote)
  if kind is None:
    raise avals.Unsupported(f"its function takes a vote of the kind `{vote}`")
  return op.b.reshape(op.b.reduce(kind, x, [1, 2]), (x.shape[0], 1, 1))
