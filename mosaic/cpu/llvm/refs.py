"""Emits the operations that make one ref from others, and copies between refs."""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu.llvm import frame as frames
from smalti.mosaic.cpu.llvm.builder import Function, Val, i64
from smalti.mosaic.cpu.llvm.frame import Frame
from smalti.mosaic.cpu.llvm.views import Int, View
from smalti.mosaic.ir import errors, ops


def at(address: Val, ref: ir.Value) -> View:
  """The view of `ref`, whose strides are all known."""
  strides = tuple(s for s in memory.strides(ref) if s is not None)
  if len(strides) < ref.rank:
    raise errors.CompilerBug(f"{memory.definition(ref).mnemonic} of a ref with unknown strides")
  return View(address, ref.shape, strides, ref.dtype)


def view(frame: Frame, op: ops.View) -> View:
  fn = frame.fn
  source = frame.view(op.source).moved(fn, [frame.index(start) for start in op.starts])
  strides = (0 if dim is None else fn.product(source.strides[dim], step) for dim, step in op.axes)
  return View(source.address, op.result.shape, tuple(strides), source.dtype)


def choose(fn: Function, condition: Val, a: View, b: View, result: ir.Value) -> View:
  strides = (
    fn.select(condition, i64(x), i64(y)) if known is None else known
    for known, x, y in zip(memory.strides(result), a.strides, b.strides)
  )
  return View(fn.select(condition, a.address, b.address), a.shape, tuple(strides), a.dtype)


def copy_arguments(fn: Function, dst: View, src: View, sizes: Sequence[Int]) -> list[Val]:
  """What each of the runtime's copies takes."""
  geometry = frames.integers(fn, "geometry", [*sizes, *dst.byte_strides(fn), *src.byte_strides(fn)])
  return [dst.address, src.address, i64(len(sizes)), i64(dst.dtype.itemsize), geometry]
