"""Follows the MLIR of an `inline_mgpu` function for a warpgroup's 128 threads at once.

A scalar becomes a tile `[thread, 1]`, and a vector of n a tile `[thread, n]`. What all threads
agree on has one row, or is a scalar.
"""

import math
from typing import Any

import numpy as np
from jax.extend.mlir import ir as mlir_ir

from smalti.mosaic import dtypes, ir
from smalti.mosaic.builder import Builder
from smalti.pallas import avals, refs
from smalti.pallas.gpu import ptx
from smalti.pallas.gpu.threads import LANES, WARPS, Thread
from smalti.pallas.jax_internals import fragmented_array as fa

_THREADS = WARPS * LANES
_TYPES = {
  **{str(dtype): dtype for dtype in dtypes.ALL.values()},
  **{"i1": dtypes.BOOL, "index": dtypes.I64},
}

# MLIR's integers have no sign, and are signed here. These operations take them as unsigned.
_UNSIGNED = {"divui": "div", "remui": "rem", "minui": "min", "maxui": "max"}
_ELEMENTWISE = {
  **{f"{op}{kind}": op for op in ("add", "sub", "mul") for kind in "if"},
  **{f"{op}i": op for op in ("and", "or", "xor", "shl")},
  **{f"{op}si": op for op in ("div", "rem", "min", "max")},
  **{"shrui": "shr_logical", "shrsi": "shr_arith", "divf": "div", "negf": "neg"},
  **{"minimumf": "min", "maximumf": "max", "select": "select"},
}
_CONVERSIONS = ("extsi", "extf", "trunci", "truncf", "sitofp", "fptosi", "index_cast")
_UNSIGNED_CONVERSIONS = ("extui", "uitofp", "index_castui")
_COMPARISONS = ("eq", "ne", *("lt", "le", "gt", "ge") * 2)  # By number; the last four unsigned.


def _dtype(type: Any) -> dtypes.DType:
  if found := _TYPES.get(str(getattr(type, "element_type", type)).lower()):
    return found
  raise avals.Unsupported(f"its function computes on values of type {type}")


def _width(type: Any) -> int:
  return math.prod(getattr(type, "shape", ()))


def _elements(layout: Any, shape: ir.Shape) -> np.ndarray:
  """`[register, thread, slot]`: the flat index of the element that is there."""
  flat = np.arange(math.prod(shape))
  if isinstance(layout, fa.WGStridedFragLayout):
    return flat.reshape(-1, _THREADS, layout.vec_size)
  x = flat.reshape(shape)
  for tile in layout.tiling.tiles:
    lead = x.ndim - len(tile)
    x = x.reshape(*x.shape[:lead], *(m for n, t in zip(x.shape[lead:], tile) for m in (n // t, t)))
    x = x.transpose(*range(lead), *range(lead, x.ndim, 2), *range(lead + 1, x.ndim, 2))
  rank, hardware = x.ndim, []
  for dim in (*layout.warp_dims, *layout.lane_dims, layout.vector_dim):
    hardware.append(rank + dim if isinstance(dim, int) else x.ndim)
    if not isinstance(dim, int):
      x = np.repeat(x[..., None], dim.times, -1)
  return np.moveaxis(x, hardware, range(-len(hardware), 0)).reshape(
    -1, _THREADS, layout.vector_length
  )


class Code:
  """What each MLIR value is in tile IR."""

  def __init__(self, b: Builder, thread: Thread) -> None:
    self.b, self.thread = b, thread
    self._values: dict[Any, Any] = {}

  def placeholder(self, type: Any, meaning: ir.Value | refs.Ref) -> Any:
    value = mlir_ir.Operation.create("builtin.unrealized_conversion_cast", [type]).result
    self._values[value] = meaning
    return value

  def compute(self, op: Any) -> None:
    """Translates an operation that only computes a value."""
    if len(op.results) == 1 and op.result in self._values:
      return
    name = "arith" if op.name.startswith("arith.") else op.name.replace(".", "_")
    method = getattr(self, f"_{name}", None)
    if method is None or len(op.results) != 1:
      raise avals.Unsupported(f"its function has the operation `{op.name}`")
    self._values[op.result] = method(op, *(self._values[x] for x in op.operands))

  def uniform(self, value: Any) -> ir.Value:
    """A scalar that the running threads are taken to agree on."""
    x, warp = self._values[value], self.thread.warp
    first = self.b.mul(warp, LANES) if warp and x.rank and x.shape[0] > 1 else 0
    return self.b.at(x, first, 0) if x.rank else x

  # Between arrays and registers.

  def _signless(self, x: ir.Value) -> ir.Value:
    return self.b.bitcast(x, dtypes.ALL[f"int{x.dtype.bits}"]) if x.dtype.kind == "uint" else x

  def _unsigned(self, x: ir.Value) -> ir.Value:
    return self.b.bitcast(x, dtypes.unsigned(x.dtype.bits)) if x.dtype.kind == "int" else x

  def _pick(self, x: ir.Value, flat: np.ndarray) -> ir.Value:
    b = self.b
    indices = b.load(b.table(flat.astype(np.int32), dtypes.I32))
    return b.gather(b.spill(b.reshape(x, (x.size,))), [indices], flat.shape)

  def scatter(self, x: ir.Value, layout: Any, element: Any) -> np.ndarray:
    """The registers that hold `x`, as Mosaic GPU arranges them."""
    b, x = self.b, self._signless(x)
    if isinstance(layout, fa.WGSplatFragLayout):
      scalar = b.at(x, *[0] * x.rank)
      return np.array(self.placeholder(element, scalar), dtype=object)
    type, held = layout.registers_element_type(element), self._pick(x, _elements(layout, x.shape))
    registers = np.empty(layout.registers_shape(x.shape), dtype=object)
    for i in range(registers.size):
      registers.flat[i] = self.placeholder(type, b.at(held, i))
    return registers

  def assemble(self, array: Any, dtype: dtypes.DType) -> ir.Value:
    """The tile that a `FragmentedArray` holds."""
    b, shape = self.b, tuple(array.shape)
    if isinstance(array.layout, fa.WGSplatFragLayout):
      x = b.broadcast(self.uniform(array.registers.item()), shape)
    else:
      elements = _elements(array.layout, shape)
      one = (1, *elements.shape[1:])
      held = b.concatenate([b.broadcast(self._values[r], one) for r in array.registers.flat], 0)
      x = self._pick(held, np.unique(elements, return_index=True)[1].reshape(shape))
    if x.dtype.bits != dtype.bits:
      raise ValueError(f"{b.loc} returns an array of {x.dtype}, but declares {dtype}.")
    return b.bitcast(x, dtype)

  # Operations, by their names.

  def _arith(self, op: Any, *xs: ir.Value) -> ir.Value:
    b, name, dtype = self.b, op.name.removeprefix("arith."), _dtype(op.result.type)
    if name == "constant":
      attribute = op.attributes["value"]
      if not hasattr(op.result.type, "shape"):
        return b.const(attribute.value, dtype)
      if attribute.is_splat:
        return b.const(attribute.get_splat_value().value, dtype)
      return b.load(b.table(np.array([list(attribute)]).astype(dtype.numpy), dtype))
    if name in _ELEMENTWISE:
      return b.apply(_ELEMENTWISE[name], *xs)
    if name in _UNSIGNED:
      return b.bitcast(b.apply(_UNSIGNED[name], *map(self._unsigned, xs)), dtype)
    if name == "cmpi":
      number = op.attributes["predicate"].value
      return b.apply(_COMPARISONS[number], *(map(self._unsigned, xs) if number > 5 else xs))
    if name in (*_CONVERSIONS, *_UNSIGNED_CONVERSIONS) and dtype is not dtypes.BOOL:
      x = self._unsigned(xs[0]) if name in _UNSIGNED_CONVERSIONS else xs[0]
      wide = b.convert(x, dtype)
      return b.apply("neg", wide) if x.dtype is dtypes.BOOL and name in _CONVERSIONS else wide
    if name == "bitcast":
      return b.bitcast(xs[0], dtype)
    raise avals.Unsupported(f"its function has the operation `{op.name}`")

  def _rows(self, x: ir.Value, type: Any) -> ir.Value:
    """`x`, of that MLIR type, with a column for each of its elements."""
    return self.b.broadcast(x, (x.shape[0] if x.rank else 1, _width(type)))

  def _gpu_thread_id(self, op: Any) -> ir.Value:
    b = self.b
    if "x" not in str(op.attributes["dimension"]):
      return b.index(0)
    return b.add(b.index(b.iota((_THREADS, 1), 0)), b.mul(self.thread.warpgroup, _THREADS))

  def _gpu_block_dim(self, op: Any) -> ir.Value:
    is_x = "x" in str(op.attributes["dimension"])
    return self.b.index(self.thread.launch.warpgroups * _THREADS if is_x else 1)

  def _vector_broadcast(self, op: Any, x: ir.Value) -> ir.Value:
    return x

  def _llvm_mlir_undef(self, op: Any) -> ir.Value:
    return self.b.const(0, _dtype(op.result.type))

  def _vector_extract(self, op: Any, x: ir.Value) -> ir.Value:
    (at,) = op.attributes["static_position"]
    return self.b.slice_dim(self._rows(x, op.operands[0].type), 1, at, 1)

  def _vector_insert(self, op: Any, x: ir.Value, into: ir.Value) -> ir.Value:
    b, (at,) = self.b, op.attributes["static_position"]
    return b.select(b.apply("eq", b.iota((1, _width(op.result.type)), 1), at), x, into)

  def _vector_bitcast(self, op: Any, x: ir.Value) -> ir.Value:
    """Narrow elements fill a word from its low bits up."""
    b, dtype = self.b, _dtype(op.result.type)
    x = self._rows(x, op.operands[0].type)
    bits, word = b.bitcast(x, dtypes.unsigned(x.dtype.bits)), dtypes.unsigned(dtype.bits)
    rows, widths = x.shape[0], (x.shape[1], _width(op.result.type))
    shape = (rows, min(widths), max(widths) // min(widths))
    shifts = b.mul(b.iota(shape, 2), min(dtype.bits, x.dtype.bits))
    if dtype.bits >= x.dtype.bits:
      fields = b.apply("shl", b.convert(b.reshape(bits, shape), word), b.convert(shifts, word))
      return b.bitcast(b.reduce("or", fields, [2]), dtype)
    fields = b.apply("shr_logical", b.broadcast(bits, shape, (0, 1)), b.convert(shifts, bits.dtype))
    return b.bitcast(b.reshape(b.convert(fields, word), (rows, widths[1])), dtype)

  def _vector_shuffle(self, op: Any, *xs: ir.Value) -> ir.Value:
    b, rows = self.b, max(x.shape[0] if x.rank else 1 for x in xs)
    both = b.concatenate(
      [b.broadcast(x, (rows, _width(v.type))) for x, v in zip(xs, op.operands)], 1
    )
    picks = list(op.attributes["mask"])
    if picks == list(range(picks[0], picks[0] + len(picks))):
      return b.slice_dim(both, 1, picks[0], len(picks))
    return b.concatenate([b.slice_dim(both, 1, max(i, 0), 1) for i in picks], 1)

  def _llvm_inline_asm(self, op: Any, *xs: ir.Value) -> ir.Value | list[ir.Value]:
    """Several outputs make a list, which stands for LLVM's struct."""
    count = op.attributes["constraints"].value.count("=")
    outputs = ptx.run(self.b, op.attributes["asm_string"].value, count, xs)
    return outputs if count > 1 else self.b.bitcast(outputs[0], _dtype(op.result.type))

  def _llvm_extractvalue(self, op: Any, struct: list[ir.Value]) -> ir.Value:
    (at,) = op.attributes["position"]
    return self.b.bitcast(struct[at], _dtype(op.result.type))

  def _memref_load(self, op: Any, ref: Any, *indices: ir.Value) -> ir.Value:
    return self._signless(ref.gather(self.b, indices, (_THREADS, 1)))

  def _nvvm_vote_sync(self, op: Any, _: ir.Value, x: ir.Value) -> ir.Value:
    """Warps that run as a warpgroup take one branch here, so they all vote together."""
    kind = str(op.attributes["kind"])
    if "any" not in kind and "all" not in kind:
      raise avals.Unsupported(f"its function takes a vote of the kind {kind}")
    return self.b.reduce("or" if "any" in kind else "and", x, range(x.rank))
