"""Emits the operations that make one ref from others, and copies between refs."""

import dataclasses
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.cpu.llvm import frame as frames
from smalti.mosaic.cpu.llvm.builder import I64, VOID, Function, Val, i64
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


def guard(frame: Frame, op: ops.Guard, spare: Val) -> View:
  fn, wanted, root = frame.fn, frame.view(op.source), frame.view(op.root)
  strides = memory.guard_strides(wanted.shape, memory.strides(op.source))
  safe = dataclasses.replace(wanted, address=spare, strides=strides)
  offset = fn.binary("sub", *(fn.cast("ptrtoint", v.address, I64) for v in (wanted, root)))
  room = fn.binary("sub", i64(root.byte_span(fn)), i64(wanted.byte_span(fn)))
  overhangs = fn.binary("or", fn.compare("slt", offset, 0), fn.compare("sgt", offset, room))
  with fn.when(overhangs):
    sizes = [1 if stride == 0 else n for n, stride in zip(safe.shape, strides)]
    limits = root.address, fn.offset(root.address, root.byte_span(fn))
    fn.call("smalti_copy_clipped", VOID, *copy_arguments(fn, safe, wanted, sizes), *limits)
  return choose(fn, overhangs, safe, wanted, op.result)
