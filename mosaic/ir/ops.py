"""The operations of the tile IR: what each means, touches, and must look like.

Elementwise operations are in `elementwise.py`. Indices and sizes are i64 scalars. An operation
with a `message` attribute formats it with its last operands, one for each `{}`.

A semaphore is a cell: a scalar i64 ref in the space 'semaphore', perhaps behind a `peer`. A cell in
the space 'barrier' is zeroed by a store and only counts up: its waits take nothing from it. All
synchronisation is `fork`, `async`, and a `call` of `smalti_signal(cell, amount)`,
`smalti_wait(cell, at_least, decrement)`, `smalti_read(cell)` or `smalti_meet()`. A `load` or
`gather` with the attribute `checked` is part of a copy, and must be in range.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes, elementwise

REDUCTIONS = ("add", "mul", "min", "max", "and", "or", "xor")


@dataclasses.dataclass(frozen=True)
class Spec:
  meaning: str
  # Whether operands, results and attributes fit together.
  well_formed: Callable[[ir.Op], bool]
  reads: tuple[int, ...] = ()  # The operands whose memory it reads.
  writes: tuple[int, ...] = ()
  visible: bool = False  # It acts beyond memory, so it stays even if nothing uses it.
  syncs: bool = False  # Others may read or write shared memory while it runs.
  repeats: bool = False  # Its regions may run many times.
  unique: bool = False  # Two alike are still different things.


def _types(values: Sequence[ir.Value]) -> list[ir.Type]:
  return [v.type for v in values]


def _indices(values: Sequence[ir.Value], count: int | None = None) -> bool:
  return count in (None, len(values)) and all(v.type == ir.Tile((), dtypes.I64) for v in values)


def _is(value: ir.Value, shape: Sequence[int], dtype: dtypes.DType) -> bool:
  return value.type == ir.Tile(tuple(shape), dtype)


def _makes_ref(op: ir.Op) -> bool:
  return op.result.is_ref


def _window(op: ir.Op) -> bool:
  source, *starts = op.operands
  return (
    source.is_ref == op.result.is_ref
    and source.dtype is op.result.dtype
    and _indices(starts, source.rank)
    and len(op["axes"]) == op.result.rank
    and all(dim is None or 0 <= dim < source.rank for dim, _ in op["axes"])
  )


def _same_elements(op: ir.Op) -> bool:
  (source,) = op.operands
  return (source.size, source.dtype) == (op.result.size, op.result.dtype)


def _broadcast(op: ir.Op) -> bool:
  (x,), shape = op.operands, op.result.shape
  return len(op["dims"]) == x.rank and all(n in (1, shape[d]) for n, d in zip(x.shape, op["dims"]))


def _concatenate(op: ir.Op) -> bool:
  d, shape = op["dim"], op.result.shape
  pieces = [(*shape[:d], x.shape[d], *shape[d + 1 :]) for x in op.operands]
  fit = all(_is(x, piece, op.result.dtype) for x, piece in zip(op.operands, pieces))
  return fit and sum(piece[d] for piece in pieces) == shape[d]


def _reduces(op: ir.Op, x: ir.Value, result: ir.Value) -> bool:
  kept = tuple(n for d, n in enumerate(x.shape) if d not in op["dims"])
  return op["kind"] in REDUCTIONS and (result.shape, result.dtype) == (kept, x.dtype)


def _dot(op: ir.Op) -> bool:
  lhs, rhs = op.operands
  *batch, m, k = lhs.shape
  return rhs.shape[:-1] == (*batch, k) and op.result.shape == (*batch, m, rhs.shape[-1])


def _matmul(op: ir.Op) -> bool:
  out, lhs, rhs = op.operands[:3]
  panels, k, width = rhs.shape[:3]
  return lhs.shape[:2] == (out.shape[0], k) and panels == math.ceil(out.shape[1] / width)


def _store(op: ir.Op, shape: Sequence[int] | None = None) -> bool:
  ref, value, *mask = op.operands
  shape = ref.shape if shape is None else shape
  masked = all(_is(m, shape, dtypes.BOOL) for m in mask)
  return ref.is_ref and _is(value, shape, ref.dtype) and len(mask) < 2 and masked


def _addresses(ref: ir.Value, indices: Sequence[ir.Value], x: ir.Value) -> bool:
  fit = all(i.shape == x.shape and i.dtype.is_integer for i in indices)
  return ref.is_ref and x.dtype is ref.dtype and len(indices) == ref.rank and fit


def _scatter(op: ir.Op) -> bool:
  ref, value, mask, *indices = op.operands
  return _addresses(ref, indices, value) and _is(mask, value.shape, dtypes.BOOL)


def _copy(op: ir.Op) -> bool:
  dst, src, *sizes = op.operands
  return dst.dtype.bits == src.dtype.bits and dst.rank == src.rank and _indices(sizes, dst.rank)


def _if(op: ir.Op) -> bool:
  yields = all(_types(r.yields) == _types(op.results) for r in op.regions)
  return _is(op.operands[0], (), dtypes.BOOL) and len(op.regions) == 2 and yields


def _for(op: ir.Op) -> bool:
  (body,), carried = op.regions, _types(op.operands[2:])
  agree = carried == _types(body.args[1:]) == _types(body.yields) == _types(op.results)
  return _indices([*op.operands[:2], body.args[0]]) and agree


def _while(op: ir.Op) -> bool:
  test, body = op.regions
  lists = op.operands, test.args, body.args, body.yields
  agree = all(_types(values) == _types(op.results) for values in lists)
  return agree and _types(test.yields) == [ir.Tile((), dtypes.BOOL)]


def _space(op: ir.Op) -> bool:
  return _indices(op.operands) and _indices(op.regions[0].args, len(op.operands))


def _scalars(op: ir.Op) -> bool:
  return not any(v.is_array for v in (*op.operands, *op.results))


SPECS: dict[str, Spec] = {
  # Memory.
  "operand": Spec("{index, name, space, strides?}: a buffer of the call", _makes_ref, unique=True),
  "alloc": Spec(
    "{name, space, strides?}: uninitialized memory; zeroed once if the space is 'semaphore'",
    _makes_ref,
    unique=True,
  ),
  "table": Spec("{data}: read-only bytes", _makes_ref),
  "block": Spec(
    "(array, *starts) {axes, name, space, output, padding}: this grid step's copy of a window",
    _window,
    visible=True,
  ),
  "view": Spec(
    "(ref, *starts) {axes}: dimension i walks `step` along `dim`, where axes[i] = (dim, step)",
    _window,
  ),
  "regroup": Spec(
    "(ref): a reshape that merges dimensions as the strides allow, or retypes a dense temporary",
    lambda op: len({x.size * x.dtype.itemsize for x in (op.operands[0], op.result)}) == 1,
  ),
  "reinterpret": Spec(
    "(ref) {strides?}: its bytes as other elements, all of which lie inside it", _makes_ref
  ),
  "choose": Spec(
    "(condition, ref, ref): one of two refs",
    lambda op: _types(op.operands[1:]) == [op.result.type] * 2,
  ),
  "guard": Spec(
    "(ref, root): ref, or where it overhangs root a copy that is safe to read",
    lambda op: op.operands[0].type == op.result.type,
    reads=(0,),
  ),
  "peer": Spec(
    "(ref, *ids) {function?}: the same ref on another device, as the runtime finds it; with no "
    "function, in the member that is ids[0] further on in the fork that allocates it, if any does",
    lambda op: op.operands[0].type == op.result.type and _indices(op.operands[1:]),
  ),
  # Tiles.
  "constant": Spec("{value}: a scalar", lambda op: op.result.rank == 0),
  "iota": Spec(
    "{dim}: each element's index",
    lambda op: op["dim"] < op.result.rank and op.result.dtype.is_integer,
  ),
  "broadcast": Spec("(x) {dims, layout?}: dimension i of x becomes dims[i]", _broadcast),
  "transpose": Spec(
    "(x) {order}: dimension i is order[i] of x",
    lambda op: op.result.shape == tuple(op.operands[0].shape[d] for d in op["order"]),
  ),
  "slice": Spec("(x, *starts) {axes}: as view, of a tile, and always in range", _window),
  "reshape": Spec("(x): the same elements in row-major order", _same_elements),
  "concatenate": Spec("(*xs) {dim}", _concatenate),
  "reduce": Spec("(x) {kind, dims}", lambda op: _reduces(op, op.operands[0], op.result)),
  "dot": Spec("(lhs[..., m, k], rhs[..., k, n]): accumulates in the result's type", _dot),
  "annotate": Spec(
    "(x) {...}: x, with a claim about it (multiple_of, layout) that only tools read",
    lambda op: op.operands[0].type == op.result.type,
  ),
  # Accesses.
  "load": Spec(
    "(ref): what it holds now",
    lambda op: op.operands[0].is_ref and _is(op.result, op.operands[0].shape, op.operands[0].dtype),
    reads=(0,),
  ),
  "store": Spec("(ref, x, mask?)", _store, writes=(0,)),
  "gather": Spec(
    "(ref, *indices)",
    lambda op: _addresses(op.operands[0], op.operands[1:], op.result),
    reads=(0,),
  ),
  "scatter": Spec("(ref, x, mask, *indices): in row-major order", _scatter, writes=(0,)),
  "copy": Spec(
    "(dst, src, *sizes) {asynchronous?, queued?}: the bits of the first `sizes` elements",
    _copy,
    reads=(1,),
    writes=(0,),
  ),
  "async": Spec(
    "(amount, *cells) [accesses] {events}: one copy, in flight until it is waited for. Each cell "
    "is signalled at its event: once the source is 'read', or once the destination is 'written'. "
    "A cell whose event is 'queue' only names a queue, whose operations end in order",
    lambda op: _indices(op.operands[:1]) and len(op["events"]) == len(op.operands) - 1,
    visible=True,
    syncs=True,
  ),
  # Control.
  "if": Spec("(condition) [then, else]", _if),
  "for": Spec("(start, stop, *carried) [body(i, *carried)]", _for, repeats=True),
  "while": Spec(
    "(*carried) [test(*carried), body(*carried)]: it may spin until another member has written",
    _while,
    visible=True,
    syncs=True,
    repeats=True,
  ),
  "grid": Spec(
    "(*sizes) [step(*ids)] {independent?, unordered?}: every step, in row-major order unless the "
    "kernel may count on none",
    _space,
    repeats=True,
  ),
  "fork": Spec(
    "(count) [member(i)] {member?}: members, cores by default, that may wait on each other",
    lambda op: _space(op) and op.operands[0].known is not None,
    syncs=True,
    repeats=True,
  ),
  "check": Spec(
    "(condition, *values) {message, hint?}: fails the call unless the condition holds",
    lambda op: _scalars(op) and op.operands[0].dtype is dtypes.BOOL,
    visible=True,
  ),
  "call": Spec(
    "(*arguments, *values) {function, fallible?, message?}: a function of the runtime",
    _scalars,
    visible=True,
    syncs=True,
  ),
  "drain": Spec(
    "(queue, count): waits until at most `count` of the queue's operations are in flight",
    lambda op: op.operands[0].is_ref and _indices(op.operands[1:], 1),
    visible=True,
  ),
  "probe": Spec(
    "(*arguments, *values) {function, message?}: a call of the sanitizer, which may fail. It takes "
    "refs for their addresses, and may give a ref to memory of its own",
    _scalars,
    visible=True,
  ),
  # Made by passes, in place of the grid and of every tile but scalars.
  "tasks": Spec("(count) [task(i)]: spread over threads, in any order", _space, repeats=True),
  "store_reduced": Spec(
    "(ref, x) {kind, dims}", lambda op: _reduces(op, op.operands[1], op.operands[0]), writes=(0,)
  ),
  "matmul": Spec(
    "(out[m, n], lhs[m, k], rhs[panels, k, width], *to_prefetch) {accumulate, layout, product, "
    "masked?}: if masked, the rows of lhs may well start or end with many zeros",
    _matmul,
    reads=(1, 2),
    writes=(0,),
  ),
  "nest": Spec(
    "{shape, layout?, order?, strips?} [element]: scalar code, run for each element of the shape",
    lambda op: all(map(_scalars, op.regions[0].ops)),
    repeats=True,
  ),
  # Only in a nest. Their refs have the nest's shape.
  "position": Spec("{dim}: this element's index", lambda op: op.result.dtype.is_integer),
  "read": Spec("(ref)", lambda op: _is(op.result, (), op.operands[0].dtype), reads=(0,)),
  "write": Spec("(ref, x, mask?)", lambda op: _store(op, ()), writes=(0,)),
  "accumulate": Spec(
    "(ref, x) {kind, dims}: writes the reduction over dims", lambda op: _store(op, ()), writes=(0,)
  ),
}


def _elementwise(op: ir.Op) -> bool:
  complaint = elementwise.check(op.name, [x.dtype for x in op.operands], op.result.dtype)
  return complaint is None and all(_is(x, op.result.shape, x.dtype) for x in op.operands)


SPECS.update({name: Spec("elementwise", _elementwise) for name in elementwise.OPS})


def message_values(op: ir.Op) -> list[ir.Value]:
  """The operands that fill in the op's message."""
  count = op.attrs.get("message", "").replace("{{", "").count("{")
  return op.operands[len(op.operands) - count :]


def escape(text: str) -> str:
  """`text` as it must stand in a message to come out unchanged."""
  return text.replace("{", "{{").replace("}", "}}")


def identity(kind: str, dtype: dtypes.DType) -> float:
  """The result of reducing nothing."""
  if kind in ("add", "or", "xor"):
    return 0
  if kind == "mul":
    return 1
  if kind == "and":
    return -1 if dtype.kind == "int" else dtype.limits[1]
  low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
  return low if kind == "max" else high
