"""Appends operations to a region, folding what intervals and identities decide."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.ir import Axes, dtypes, errors, intervals, ops
from smalti.mosaic.ir.dtypes import BOOL, I64, DType

Operand = ir.Value | int | float  # A number takes the type of the operands beside it.
Index = ir.Value | int
Values = Sequence[ir.Value]
_SomeOp = TypeVar("_SomeOp", bound=ir.Op)

LONGEST_CONSTANT_ROW = 1 << 14
_PREDICATES = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "is_finite"})
_COMMUTATIVE = frozenset(ops.REDUCTIONS)


def unit_axes(rank: int) -> Axes:
  return tuple((d, 1) for d in range(rank))


def splat_source(value: ir.Value) -> ir.Value | None:
  """The scalar that every element of `value` is, if it is plain to see."""
  if value.rank == 0:
    return value
  op = value.made_by(ops.Broadcast)
  return op.source if op and op.source.rank == 0 and op.layout is None else None


class Builder:
  """New operations go to the end of `region`, and take `loc` as their source location."""

  def __init__(self, region: ir.Region, loc: errors.Location = errors.UNKNOWN) -> None:
    self.region, self.loc = region, loc
    self._integers: dict[tuple[ir.Region, int, DType], ir.Value] = {}
    self._arithmetic: dict[Hashable, ir.Value] = {}

  def op(self, op: _SomeOp, *types: ir.Type) -> _SomeOp:
    """Appends `op`, with results of these types."""
    op.loc, op.results = self.loc, [ir.Value(t, op) for t in types]
    self.region.ops.append(op)
    return op

  def value(self, op: ir.Op, type: ir.Type) -> ir.Value:
    return self.op(op, type).results[0]

  @contextlib.contextmanager
  def inside(self, region: ir.Region) -> Iterator[ir.Region]:
    outer, self.region = self.region, region
    try:
      yield region
    finally:
      self.region = outer

  # Elementwise operations.

  def const(self, value: Any, dtype: DType, shape: Sequence[int] = ()) -> ir.Value:
    if dtype.is_float:
      with np.errstate(all="ignore"):
        number = np.asarray(value).astype(dtype.numpy)[()]
      scalar = self.value(ops.Constant(number), ir.Tile((), dtype))
    else:
      low, high = dtype.limits
      whole = int(bool(value)) if dtype is BOOL else (int(value) - low) % (high - low + 1) + low
      scalar = self._integer(whole, dtype)
    return self.broadcast(scalar, shape) if len(shape) else scalar

  def _integer(self, whole: int, dtype: DType) -> ir.Value:
    """Made once in each region, or half of all operations would be copies of a few constants."""
    key = self.region, whole, dtype
    if key not in self._integers:
      self._integers[key] = self.value(ops.Constant(whole), ir.Tile((), dtype))
      self._integers[key].bounds = whole, whole
    return self._integers[key]

  def index(self, value: Index) -> ir.Value:
    if not isinstance(value, ir.Value):
      return self._integers.get((self.region, value, I64)) or self.const(value, I64)
    return value if value.dtype is I64 else self.convert(value, I64)

  def apply(self, name: str, *operands: Operand, dtype: DType | None = None) -> ir.Value:
    """An elementwise operation. Scalars and dimensions of size 1 are broadcast.

    Arithmetic on indices repeats itself, so a scalar integer is computed once in each region.
    """
    key = self.region, name, operands, dtype
    if result := self._arithmetic.get(key):
      return result
    result = self._apply(name, operands, dtype)
    if not result.shape and all(map(_is_integer, (result, *operands))):
      self._arithmetic[key] = result
    return result

  def _apply(self, name: str, operands: Sequence[Operand], dtype: DType | None) -> ir.Value:
    typed = operands[1:] if name == "select" else operands
    like = next((x.dtype for x in typed if isinstance(x, ir.Value)), dtype or I64)
    dtype = dtype or (BOOL if name in _PREDICATES else like)
    if (
      not (dtype.is_float or like.is_float)
      and (whole := _folded(name, operands, like, dtype)) is not None
    ):
      return self._integer(whole, dtype)
    xs = [x if isinstance(x, ir.Value) else self.const(x, like) for x in operands]
    shapes = {x.shape for x in xs}
    shape = xs[0].shape if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    if shape and all(scalars := [splat_source(x) for x in xs]):
      return self.broadcast(self.apply(name, *filter(None, scalars), dtype=dtype), shape)
    if (same := _unchanged(name, xs, dtype)) is not None:
      return self.broadcast(same, shape)
    bounds = None
    if not dtype.is_float and not any(x.dtype.is_float for x in xs):
      given = [intervals.of(x) for x in xs]
      if name == "select":
        given[2] = _where_false(xs[0], xs[2])
      bounds = intervals.infer(name, given, dtype)
      if bounds and bounds[0] == bounds[1]:
        return self.const(bounds[0], dtype, shape)
    if len(shapes) > 1:
      xs = [self.broadcast(x, shape) for x in xs]
    result = self.value(ops.Elementwise(name, xs), ir.Tile(shape, dtype))
    result.bounds = bounds
    return result

  def add(self, a: Operand, b: Operand) -> ir.Value:
    return self.apply("add", a, b)

  def sub(self, a: Operand, b: Operand) -> ir.Value:
    return self.apply("sub", a, b)

  def mul(self, a: Operand, b: Operand) -> ir.Value:
    return self.apply("mul", a, b)

  def select(self, condition: ir.Value, if_true: Operand, if_false: Operand) -> ir.Value:
    return self.apply("select", condition, if_true, if_false)

  def convert(self, x: ir.Value, dtype: DType) -> ir.Value:
    return self.apply("convert", x, dtype=dtype)

  def bitcast(self, x: ir.Value, dtype: DType) -> ir.Value:
    return self.apply("bitcast", x, dtype=dtype)

  def clamp(self, x: ir.Value, low: Operand, high: Operand) -> ir.Value:
    return self.apply("min", self.apply("max", x, low), high)

  def all(self, conditions: Values) -> ir.Value:
    if not conditions:
      return self.const(1, BOOL)
    return functools.reduce(functools.partial(self.apply, "and"), conditions)

  def unravel(self, flat: ir.Value, sizes: Sequence[Index]) -> list[ir.Value]:
    """The row-major coordinates of `flat`. The first is not wrapped."""
    coordinates = []
    for size in reversed(sizes[1:]):
      coordinates.append(self.apply("rem", flat, size))
      flat = self.apply("div", flat, size)
    return [flat, *reversed(coordinates)] if sizes else []

  def ravel(self, coordinates: Values, sizes: Sequence[Index]) -> ir.Value:
    flat = coordinates[0] if coordinates else self.index(0)
    for coordinate, size in zip(coordinates[1:], sizes[1:]):
      flat = self.add(self.mul(flat, size), coordinate)
    return flat

  # Operations that move elements.

  def _moved(self, op: ops.Derived, shape: Sequence[int]) -> ir.Value:
    x = op.source
    if x.rank and (scalar := splat_source(x)):
      return self.broadcast(scalar, shape)
    result = self.value(op, ir.Tile(tuple(shape), x.dtype))
    result.bounds = x.bounds
    return result

  def iota(self, shape: Sequence[int], dim: int, dtype: DType = dtypes.I32) -> ir.Value:
    result = self.value(ops.Iota(dim), ir.Tile(tuple(shape), dtype))
    result.bounds = (0, shape[dim] - 1) if 0 < shape[dim] <= dtype.limits[1] else None
    return result

  def broadcast(
    self, x: ir.Value, shape: Sequence[int], dims: Sequence[int] | None = None
  ) -> ir.Value:
    """Dimension i of `x` becomes dims[i]; by default they line up on the right, as in NumPy."""
    dims = tuple(range(len(shape) - x.rank, len(shape)) if dims is None else dims)
    if x.shape == tuple(shape) and dims == tuple(range(x.rank)):
      return x
    return self._moved(ops.Broadcast(x, dims), shape)

  def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
    if list(order) == sorted(order):
      return x
    return self._moved(ops.Transpose(x, tuple(order)), [x.shape[d] for d in order])

  def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
    if op := x.made_by(ops.Reshape):
      x = op.source
    return x if x.shape == tuple(shape) else self._moved(ops.Reshape(x), shape)

  def slice(
    self, x: ir.Value, starts: Sequence[Index], shape: Sequence[int], axes: Axes | None = None
  ) -> ir.Value:
    """A window of a tile, which must lie inside it, or a view of a ref, which need not.

    Dimension i of the result walks `step` along `dim` of `x`, where axes[i] = (dim, step).
    """
    axes = unit_axes(x.rank) if axes is None else tuple(axes)
    unmoved = all((s.known if isinstance(s, ir.Value) else s) == 0 for s in starts)
    if unmoved and x.shape == tuple(shape) and axes == unit_axes(x.rank):
      return x
    origin = [self.index(start) for start in starts]
    if x.is_ref:
      return self.value(ops.View(x, origin, axes), ir.Ref(tuple(shape), x.dtype))
    return self._moved(ops.Slice(x, origin, axes), shape)

  def slice_dim(self, x: ir.Value, dim: int, start: Index, size: int) -> ir.Value:
    starts = [start if d == dim else 0 for d in range(x.rank)]
    return self.slice(x, starts, (*x.shape[:dim], size, *x.shape[dim + 1 :]))

  def at(self, x: ir.Value, *indices: Index) -> ir.Value:
    """`x[indices]`, of a tile or a ref."""
    count = len(indices)
    starts = [*indices, *[0] * (x.rank - count)]
    return self.slice(x, starts, x.shape[count:], unit_axes(x.rank)[count:])

  def concatenate(self, xs: Values, dim: int) -> ir.Value:
    xs = [x for x in xs if x.shape[dim]] or xs[:1]
    if len(xs) == 1:
      return xs[0]
    shape = (*xs[0].shape[:dim], sum(x.shape[dim] for x in xs), *xs[0].shape[dim + 1 :])
    return self.value(ops.Concatenate(xs, dim), ir.Tile(shape, xs[0].dtype))

  def reduce(self, kind: str, x: ir.Value, dims: Sequence[int]) -> ir.Value:
    shape = tuple(n for d, n in enumerate(x.shape) if d not in dims)
    if x.size == 0:
      return self.const(ops.identity(kind, x.dtype), x.dtype, shape)
    if all(x.shape[d] == 1 for d in dims):
      return self.reshape(x, shape)
    return self.value(ops.Reduce(x, kind, tuple(sorted(dims))), ir.Tile(shape, x.dtype))

  def dot(self, lhs: ir.Value, rhs: ir.Value, dtype: DType) -> ir.Value:
    shape = (*lhs.shape[:-1], rhs.shape[-1])
    if lhs.size == 0 or rhs.size == 0:
      return self.const(0, dtype, shape)
    return self.value(ops.Dot(lhs, rhs), ir.Tile(shape, dtype))

  # Memory.

  def alloc(
    self, shape: Sequence[int], dtype: DType, name: str = "", space: ir.Space = ir.Space.TEMP
  ) -> ir.Value:
    return self.value(ops.Alloc(name=name, space=space), ir.Ref(tuple(shape), dtype))

  def spill(self, x: ir.Value) -> ir.Value:
    """A new temporary that holds `x`."""
    ref = self.alloc(x.shape, x.dtype)
    self.store(ref, x)
    return ref

  def table(self, array: np.ndarray, dtype: DType) -> ir.Value:
    """A read-only ref that holds `array`."""
    stored = array.astype(np.int8) if dtype.kind == "int" and dtype.bits < 8 else array
    return self.value(ops.Table(stored.tobytes()), ir.Ref(array.shape, dtype))

  def constant_ref(self, value: float, dtype: DType, shape: ir.Shape) -> ir.Value:
    """A read-only ref that is all `value`. It repeats a row, or one element if that is long."""
    by_row = bool(shape) and shape[-1] <= LONGEST_CONSTANT_ROW
    row = self.table(np.full(shape[-1] if by_row else 1, value).astype(dtype.numpy), dtype)
    axes = [(0, 1) if by_row and d == len(shape) - 1 else (None, 0) for d in range(len(shape))]
    return self.slice(row, [0], shape, tuple(axes))

  def regroup(self, ref: ir.Value, shape: Sequence[int], dtype: DType | None = None) -> ir.Value:
    return self.value(ops.Regroup(ref), ir.Ref(tuple(shape), dtype or ref.dtype))

  def load(self, ref: ir.Value) -> ir.Value:
    if ref.size == 0:
      return self.const(0, ref.dtype, ref.shape)
    return self.value(ops.Load(ref), ir.Tile(ref.shape, ref.dtype))

  def store(self, ref: ir.Value, x: ir.Value, mask: ir.Value | None = None) -> None:
    if ref.size and (mask is None or mask.known != 0):
      self.op(ops.Store(ref, x, None if mask is None or mask.known == 1 else mask))

  def gather(self, ref: ir.Value, indices: Values, shape: Sequence[int]) -> ir.Value:
    if ref.size == 0:
      return self.const(0, ref.dtype, shape)
    indices = [self.broadcast(i, shape) for i in indices]
    return self.value(ops.Gather(ref, indices), ir.Tile(tuple(shape), ref.dtype))

  def scatter(
    self, ref: ir.Value, indices: Values, x: ir.Value, mask: ir.Value | None = None
  ) -> None:
    mask, *indices = [self.broadcast(v, x.shape) for v in (mask or self.const(1, BOOL), *indices)]
    self.op(ops.Scatter(ref, x, mask, indices))

  def copy(self, dst: ir.Value, src: ir.Value, sizes: Sequence[Index]) -> None:
    self.op(ops.Copy(dst, src, [self.index(size) for size in sizes]))

  # Control.

  def check(
    self, condition: ir.Value, message: str, values: Sequence[Index] = (), hint: str = ""
  ) -> None:
    if condition.known != 1:
      self.op(ops.Check(condition, message=message, values=[*map(self.index, values)], hint=hint))

  def if_(
    self, condition: ir.Value, then: Callable[[], Values], otherwise: Callable[[], Values]
  ) -> Values:
    if condition.known is not None:
      return then() if condition.known else otherwise()
    op = ops.If(condition, self._region([], then), self._region([], otherwise))
    return self.op(op, *(v.type for v in op.then.yields)).results

  @contextlib.contextmanager
  def when(self, condition: ir.Value) -> Iterator[None]:
    if condition.known == 1:
      yield
      return
    with self.inside(ir.Region()) as then:
      yield
    if condition.known is None:
      self.op(ops.If(condition, then, ir.Region()))

  def for_(self, start: Index, stop: Index, inits: Values, body: Callable[..., Values]) -> Values:
    """`body(i, *carried)` gives the next carried values."""
    first, end = self.index(start), self.index(stop)
    region = self._region([counter(first, end), *(ir.Value(v.type) for v in inits)], body)
    return self.op(ops.For(first, end, list(inits), region), *(v.type for v in inits)).results

  @contextlib.contextmanager
  def loop(self, count: Index) -> Iterator[ir.Value]:
    """The body runs for each index below `count`."""
    zero, end = self.index(0), self.index(count)
    if end.known == 1:
      yield zero
      return
    with self.inside(ir.Region([counter(zero, end)])) as body:
      yield body.args[0]
    self.op(ops.For(zero, end, (), body))

  @contextlib.contextmanager
  def fork(self, count: int, member: str = "core") -> Iterator[ir.Value]:
    """The body runs as each of `count` members, which may wait on each other."""
    with self.inside(ir.Region([counter(self.index(0), self.index(count))])) as body:
      yield body.args[0]
    self.op(ops.Fork(self.index(count), body, member))

  def while_(
    self, inits: Values, test: Callable[..., Values], body: Callable[..., Values]
  ) -> Values:
    first, second = (self._region([ir.Value(v.type) for v in inits], f) for f in (test, body))
    return self.op(ops.While(list(inits), first, second), *(v.type for v in inits)).results

  @contextlib.contextmanager
  def grid(self, sizes: Sequence[Index], declared: Sequence[str | None] = ()) -> Iterator[Values]:
    zero, ends = self.index(0), [self.index(size) for size in sizes]
    with self.inside(ir.Region([counter(zero, end) for end in ends])) as step:
      yield step.args
    self.op(ops.Grid(ends, step, declared=tuple(declared)))

  def _region(self, args: list[ir.Value], body: Callable[..., Values]) -> ir.Region:
    with self.inside(ir.Region(args)) as region:
      region.yields = list(body(*args))
    return region


def counter(start: ir.Value, stop: ir.Value) -> ir.Value:
  """A region argument that counts from `start` to below `stop`."""
  low = intervals.of(start)[0]
  return ir.Value(ir.Tile((), I64), bounds=(low, max(low, intervals.of(stop)[1] - 1)))


def _is_integer(x: Operand) -> bool:
  return not x.dtype.is_float if isinstance(x, ir.Value) else isinstance(x, int)


def _folded(name: str, operands: Sequence[Operand], like: DType, dtype: DType) -> int | None:
  """The result, if all operands are known integers. Most arithmetic on sizes and indices is so."""
  points = []
  for x in operands:
    known = (None if x.shape else x.known) if isinstance(x, ir.Value) else x
    if type(known) is not int or not like.limits[0] <= known <= like.limits[1]:
      return None
    points.append((known, known))
  result = intervals.infer(name, points, dtype)
  return result[0] if result and result[0] == result[1] else None


def _where_false(condition: ir.Value, x: ir.Value) -> intervals.Interval:
  """The interval of `x`, less an end of it that `condition` tests for."""
  (low, high), test = intervals.of(x), ops.computing(condition, "eq")
  if test and test.args[0] is x and low < high:
    return low + (test.args[1].known == low), high - (test.args[1].known == high)
  return low, high


def _unchanged(name: str, xs: Values, dtype: DType) -> ir.Value | None:
  """The operand that an elementwise operation is bound to return."""
  if name in ("convert", "bitcast"):
    inner = ops.computing(xs[0], "bitcast") if name == "bitcast" else None
    source = inner.args[0] if inner and xs[0].dtype is not dtype else xs[0]
    return source if source.dtype is dtype else None
  if name == "select":
    return None if xs[0].known is None else xs[2 - xs[0].known]
  if dtype.is_float or len(xs) != 2:
    return None
  if name == "ne" and xs[1].known == 0 and (op := ops.computing(xs[0], "convert")):
    return op.args[0] if op.args[0].dtype is BOOL else None
  if name in ("and", "or", "min", "max") and xs[0] is xs[1]:
    return xs[0]
  if name in ("min", "max"):
    for small, large in xs, xs[::-1]:
      if intervals.of(small)[1] <= intervals.of(large)[0]:
        return small if name == "min" else large
  if name in _COMMUTATIVE:
    neutral = ops.identity(name, dtype)
    return xs[0] if xs[1].known == neutral else xs[1] if xs[0].known == neutral else None
  right_neutral = {"sub": 0, "shl": 0, "shr_logical": 0, "shr_arith": 0, "div": 1}
  return xs[0] if name in right_neutral and xs[1].known == right_neutral[name] else None
