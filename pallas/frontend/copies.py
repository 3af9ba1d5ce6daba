"""Copies from any ref to any other, with sizes that may only be known at run time."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.builder import Builder, Index
from smalti.pallas.frontend import refs
from smalti.pallas.frontend.refs import clipped, packed_refs


def byte_count(b: Builder, ref: refs.Ref) -> ir.Value:
  """The size of `ref` on a chip, where elements narrower than a byte are packed."""
  bits = functools.reduce(b.mul, ref.sizes, b.index(8 if ref.dtype.bits == 1 else ref.dtype.bits))
  return b.apply("shr_arith", b.add(bits, 7), 3)


def copy(b: Builder, dst: refs.Ref, src: refs.Ref, *, add: bool = False) -> None:
  """Unlike a load, a copy fails the call if its source is out of range."""
  if dst.dtype.bits != src.dtype.bits or (add and dst.dtype is not src.dtype):
    raise ValueError(f"The copy at {b.loc} is from a ref of {src.dtype} to one of {dst.dtype}.")
  if len(dst.shape) != len(src.shape) and _long_sizes(dst) == _long_sizes(src):
    dst, src = _squeezed(b, dst), _squeezed(b, src)
  _check_sizes(b, dst, src)
  sizes = [
    x if x is y else min(x, y) if isinstance(x, int) and isinstance(y, int) else _least(b, x, y)
    for x, y in zip(dst.extents, src.extents)
  ]
  _transfer(b, dst, src, sizes, add)


def accumulate(b: Builder, ref: refs.Ref, x: ir.Value) -> None:
  """`ref += x`. An element that `ref` names several times gets every addend."""
  with contextlib.ExitStack() as loops:
    if ref.may_repeat:
      at = [loops.enter_context(b.loop(n)) for n in ref.shape]
      ref, x = ref.index(b, at), b.at(x, *at)
    ref.store(b, b.add(ref.load(b), x))


def masked_load(b: Builder, ref: refs.Ref, mask: ir.Value | None, other: ir.Value) -> ir.Value:
  """Gives `other` where `mask` is clear. Those elements do not count as read."""
  if mask is None or mask.known == 1:
    return ref.load(b)
  mask = b.broadcast(mask, ref.shape)
  x = ref.load(b)
  loaded = cast.args[0] if (cast := ops.computing(x, "bitcast")) else x
  if load := loaded.made_by(ops.Reading):
    load.masked = True
  return b.select(mask, x, other)


@contextlib.contextmanager
def failing_reads(b: Builder) -> Iterator[None]:
  """The loads made inside fail the call if they are out of range."""
  with b.inside(ir.Region()) as loading:
    yield
  for op in loading.walk():
    if isinstance(op, ops.Reading) and not memory.is_temporary(op.ref):
      op.out_of_range = ops.OutOfRange.FAIL
  b.region.ops += loading.ops


def _least(b: Builder, x: Index, y: Index) -> ir.Value:
  return b.apply("min", b.index(x), b.index(y))


def _long_sizes(ref: refs.Ref) -> list[int | None]:
  return [n if isinstance(n, int) else None for n in ref.sizes if n != 1]


def _squeezed(b: Builder, ref: refs.Ref) -> refs.Ref:
  return ref.index(b, [0 if n == 1 else refs.Span(0, n) for n in ref.sizes])


def _check_sizes(b: Builder, dst: refs.Ref, src: refs.Ref) -> None:
  pairs = list(zip(src.sizes, dst.sizes))
  static = [(x, y) for x, y in pairs if isinstance(x, int) and isinstance(y, int)]
  if len(dst.shape) != len(src.shape) or any(x != y for x, y in static):
    source, destination = (
      f"({', '.join(str(n) if isinstance(n, int) else '?' for n in ref.sizes)})"
      for ref in (src, dst)
    )
    raise ValueError(
      f"The copy at {b.loc} is from a ref of shape {source} to one of shape {destination}."
    )
  for dim, (x, y) in enumerate(pairs):
    if x != y:
      sizes = f"in dimension {dim} its source has size {{}}, and its destination {{}}"
      b.check(b.apply("eq", b.index(x), b.index(y)), f"out of bounds copy: {sizes}", [x, y])


def _transfer(b: Builder, dst: refs.Ref, src: refs.Ref, sizes: Sequence[Index], add: bool) -> None:
  if not (add or isinstance(dst, clipped.Clipped) or isinstance(src, clipped.Clipped)):
    if isinstance(dst, refs.Strided) and isinstance(src, refs.Strided):
      # Types narrower than a byte differ in how they fill it.
      if dst.value.dtype is src.value.dtype or dst.dtype.bits >= 8:
        return b.copy(dst.value, src.value, sizes)
    elif isinstance(dst, packed_refs.Packed) and isinstance(src, packed_refs.Packed):
      if len(dst.parts) == len(src.parts):
        for to, part in zip(dst.parts, src.parts):
          _transfer(b, to, part, sizes, add)
        return None
  for window in _static_windows(b, sizes):
    source = src.index(b, window)
    with failing_reads(b):
      x = source.load(b)
    if add:
      accumulate(b, dst.index(b, window), x)
    else:
      dst.index(b, window).store(b, b.bitcast(x, dst.dtype))
  return None


def _static_windows(b: Builder, sizes: Sequence[Index]) -> Iterator[list[refs.Indexer]]:
  """Yields once, inside a loop over each dimension whose size is not static."""
  for n in sizes:
    if not isinstance(n, int):
      b.check(b.apply("ge", n, 0), "out of bounds copy: its size {} is negative", [n])
  with contextlib.ExitStack() as loops:
    yield [refs.Span(0, n) if isinstance(n, int) else loops.enter_context(b.loop(n)) for n in sizes]
