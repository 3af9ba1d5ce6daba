"""Does as JAX's interpreters do with new memory and with reads that are out of bounds."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds
from smalti.mosaic.analysis.affine import Linear
from smalti.mosaic.ir import dtypes, rewrite
from smalti.mosaic.ir.builder import Builder, Values
from smalti.mosaic.sanitize import accesses, buffers, checks, probes, strays

_ANYWHERE = 1 << 50  # Padding that no block index gets beyond.
_HINT = "Keep the read in range, or pass `out_of_bounds_reads='uninitialized'`."


def run(kernel: ir.Kernel) -> None:
  wanted = checks.of(kernel)
  if wanted.stray_reads == "raise":
    _reject_strays(kernel)
  if wanted.fill:
    if wanted.stray_reads == "fill":
      _fill_strays(kernel, wanted.fill)
    _fill_new_memory(kernel, wanted.fill)


def _filler(fill: str, dtype: dtypes.DType) -> float:
  return 0 if fill == "zero" else math.nan if dtype.is_float else dtype.limits[1]


def _fill_new_memory(kernel: ir.Kernel, fill: str) -> None:
  reached = buffers.reached_by_peers(kernel)

  def is_new(buffer: ir.Value) -> bool:
    if buffer.made_by("alloc"):
      return buffers.attribute(buffer, "space") not in buffers.INTERNAL_SPACES
    return buffers.attribute(buffer, "role") == "output"

  def fill_once(b: Builder, ref: ir.Value, buffer: ir.Value) -> None:
    """For memory that several workers or peers use, any of whom may get to it first."""
    with np.errstate(all="ignore"):
      element = np.asarray(_filler(fill, buffer.dtype)).astype(buffer.dtype.numpy)
    pattern = int.from_bytes(element.tobytes(), "little")
    place = probes.identity(b, ref, buffer)
    probes.probe(b, "fill", [*place, buffer.size, buffer.dtype.itemsize, pattern])

  def after(b: Builder, op: ir.Op, _: probes.Enclosing) -> None:
    if op.name == "block":
      op.attrs["fill"] = _filler(fill, op.result.dtype)
    elif op.name == "peer":
      root = buffers.root_of(op.result)
      buffer = block.operands[0] if (block := root.made_by("block")) else root
      if is_new(buffer):
        fill_once(b, op.result, buffer)
    elif op.name == "alloc" and is_new(op.result):
      if op.result in reached:
        fill_once(b, op.result, op.result)
      else:
        dtype, shape = op.result.dtype, op.result.shape
        b.store(op.result, b.const(_filler(fill, dtype), dtype, shape))
    elif op.attrs.get("function") == "smalti_probe_start":
      for output in op.operands[2:]:
        fill_once(b, output, output)

  probes.instrument(kernel.body, None, after)


def _reject_strays(kernel: ir.Kernel) -> None:
  masks = accesses.load_masks(kernel.body)

  def before(b: Builder, op: ir.Op, _: probes.Enclosing) -> None:
    if strays.may_stray(op) and op not in masks and "atomic" not in op.attrs:
      first = len(b.region.ops)
      strays.check(b, strays.as_one_view(b, op.operands[0]), op.operands[1:])
      for added in b.region.ops[first:]:
        if added.name == "check":
          added.attrs["hint"] = _HINT

  probes.instrument(kernel.body, before, None)


def _fill_strays(kernel: ir.Kernel, fill: str) -> None:
  def filled(b: Builder, ref: ir.Value, picked: Values, x: ir.Value) -> ir.Value:
    ref = strays.as_one_view(b, ref)
    stray = strays.outside(b, ref, strays.indices(b, ref, picked))
    return b.select(stray, b.const(_filler(fill, x.dtype), x.dtype), x)

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if op.name == "block" and not op["output"] and _may_start_outside(op):
      op.attrs["padding"] = ((_ANYWHERE, _ANYWHERE),) * op.operands[0].rank
    elif op.name == "copy" and bounds.is_inside(b, op.operands[1]).known != 1:
      return copy(b, op)
    elif op.name in ("load", "gather"):
      op.attrs.pop("checked", None)
      if strays.may_stray(op):
        x = b.value(op.name, op.operands, op.result.type, **op.attrs)
        ref, *picked = op.operands
        return b.if_(strays.has_strayed(b, op), lambda: [filled(b, ref, picked, x)], lambda: [x])
    return None

  def copy(b: Builder, op: ir.Op) -> Values:
    dst, src, *sizes = op.operands

    def as_written() -> Values:
      b.region.ops.append(op)
      return []

    def by_element() -> Values:
      with b.loop(functools.reduce(b.mul, sizes, b.index(1))) as flat:
        at = b.unravel(flat, sizes)
        element = b.at(src, *at)
        b.store(b.at(dst, *at), b.bitcast(filled(b, element, (), b.load(element)), dst.dtype))
      return []

    inside = bounds.is_inside(b, src, [Linear.of(size) for size in sizes])
    return b.if_(inside, as_written, by_element)

  rewrite.rewrite(kernel.body, visit)


def _may_start_outside(block: ir.Op) -> bool:
  array, *starts = block.operands
  ranges = (Linear.of(start).bounds for start in starts)
  return any(low < 0 or high >= n for (low, high), n in zip(ranges, array.shape))
