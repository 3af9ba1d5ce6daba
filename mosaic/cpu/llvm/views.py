"""Refs at run time, and moving registers to and from the memory that they describe."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from smalti.mosaic.cpu.llvm import builder
from smalti.mosaic.cpu.llvm.builder import VOID, Function, Type, Val
from smalti.mosaic.ir.dtypes import BOOL, DType

CACHE_LINE = 64

Int = int | Val  # A 64-bit integer, known now or at run time.


@dataclasses.dataclass(frozen=True)
class View:
  address: Val
  shape: tuple[int, ...]
  strides: tuple[Int, ...]  # In elements.
  dtype: DType

  def moved(self, fn: Function, index: Sequence[Int]) -> View:
    """The view whose origin is this one's element at `index`."""
    offset: Int = 0
    for i, stride in zip(index, self.strides):
      offset = fn.sum(offset, fn.product(i, stride))
    return dataclasses.replace(self, address=fn.offset(self.address, offset, self.dtype.itemsize))

  def byte_strides(self, fn: Function) -> list[Int]:
    return [fn.product(stride, self.dtype.itemsize) for stride in self.strides]

  def byte_span(self, fn: Function) -> Int:
    total: Int = self.dtype.itemsize
    for n, stride in zip(self.shape, self.byte_strides(fn)):
      total = fn.sum(total, fn.product(n - 1, stride))
    return 0 if 0 in self.shape else total


def memory_type(dtype: DType, lanes: int = 0) -> Type:
  return Type("i8", lanes) if dtype is BOOL else builder.register_type(dtype, lanes)


def from_memory(fn: Function, x: Val, dtype: DType) -> Val:
  return fn.compare("ne", x, 0) if dtype is BOOL else x


def to_memory(fn: Function, x: Val, dtype: DType) -> Val:
  return fn.cast("zext", x, x.type.of("i8")) if dtype is BOOL else x


def prefetch(fn: Function, address: Val, *, level: int, write: bool = False) -> None:
  """Asks for a line in the cache of `level`. Any address will do: it cannot fault."""
  flags = [builder.const(builder.I32, flag) for flag in (int(write), 4 - level, 1)]
  fn.call("llvm.prefetch.p0", VOID, address, *flags)


def live_mask(lanes: int, live: int) -> Val:
  return builder.const_vector("i1", [lane < live for lane in range(lanes)])


def load_scalar(fn: Function, view: View) -> Val:
  return from_memory(fn, fn.load(memory_type(view.dtype), view.address), view.dtype)


def store_scalar(fn: Function, view: View, x: Val, mask: Val | None = None) -> None:
  if mask is None:
    fn.store(to_memory(fn, x, view.dtype), view.address)
    return
  with fn.when(mask):
    store_scalar(fn, view, x)


def load_vector(fn: Function, view: View, dim: int, lanes: int, live: int) -> Val:
  """`live` elements along `dim` from the view's origin; the other lanes are zero."""
  stride, dtype = view.strides[dim], view.dtype
  if isinstance(stride, int) and (stride in (1, -1) or 1 < stride <= 4):
    first, count = min(0, (live - 1) * stride), (live - 1) * abs(stride) + 1
    x = fn.load(memory_type(dtype, count), fn.offset(view.address, first, dtype.itemsize))
    picks = [lane * stride - first if lane < live else count for lane in range(lanes)]
    if picks != list(range(count)):
      x = fn.shuffle(x, None, picks)
  else:
    x = Val(memory_type(dtype, lanes), "zeroinitializer")
    for lane in range(live):
      address = fn.offset(view.address, fn.product(lane, stride), dtype.itemsize)
      x = fn.insert(x, fn.load(memory_type(dtype), address), lane)
  return from_memory(fn, x, dtype)


def store_vector(
  fn: Function, view: View, dim: int, x: Val, live: int, mask: Val | None = None
) -> None:
  """Stores the first `live` lanes along `dim`, and touches no byte that the mask leaves out."""
  stride, lanes = view.strides[dim], x.type.lanes
  if stride != 1:
    for lane in range(live):
      element = view.moved(fn, [lane if d == dim else 0 for d in range(dim + 1)])
      store_scalar(fn, element, fn.extract(x, lane), mask and fn.extract(mask, lane))
    return
  x = to_memory(fn, x, view.dtype)
  if mask is None:
    fn.store(x if live == lanes else fn.shuffle(x, None, range(live)), view.address)
  else:
    mask = fn.binary("and", mask, live_mask(lanes, live))
    fn.call(f"llvm.masked.store.{x.type.suffix}.p0", VOID, x, view.address, mask)


def addresses(fn: Function, view: View, indices: Sequence[Val], lanes: int) -> Val:
  """The address in each lane of the element at `indices`, which are 64-bit."""
  offset = builder.const(Type("i64", lanes), 0)
  for index, stride in zip(indices, view.strides):
    scaled = fn.binary("mul", fn.splat(index, lanes), fn.splat(builder.i64(stride), lanes))
    offset = fn.binary("add", offset, scaled)
  return fn.offset(view.address, offset, view.dtype.itemsize)


def gather(fn: Function, view: View, indices: Sequence[Val], lanes: int, live: int) -> Val:
  at = addresses(fn, view, indices, lanes)
  if not lanes:
    return load_scalar(fn, dataclasses.replace(view, address=at))
  type = memory_type(view.dtype, lanes)
  name = f"llvm.masked.gather.{type.suffix}.{at.type.suffix}"
  x = fn.call(name, type, at, live_mask(lanes, live), Val(type, "zeroinitializer"))
  return from_memory(fn, x, view.dtype)


def scatter(fn: Function, view: View, indices: Sequence[Val], x: Val, mask: Val, live: int) -> None:
  lanes = x.type.lanes
  at = addresses(fn, view, indices, lanes)
  if not lanes:
    store_scalar(fn, dataclasses.replace(view, address=at), x, mask)
    return
  x, mask = to_memory(fn, x, view.dtype), fn.binary("and", mask, live_mask(lanes, live))
  fn.call(f"llvm.masked.scatter.{x.type.suffix}.{at.type.suffix}", VOID, x, at, mask)
