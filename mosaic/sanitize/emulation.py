"""Does as JAX's interpreters do with new memory and with reads that are out of bounds."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, memory
from smalti.mosaic.analysis.affine import Linear
from smalti.mosaic.ir import dtypes, ops, rewrite
from smalti.mosaic.ir.builder import Builder, Values
from smalti.mosaic.sanitize import accesses, buffers, out_of_bounds_reads, probes

_ANYWHERE = 1 << 50  # Padding that no block index gets beyond.
_HINT = "Keep the read in range, or pass `out_of_bounds_reads='uninitialized'`."


def run(kernel: ir.Kernel) -> None:
  wanted = probes.checks_of(kernel)
  if wanted.out_of_bounds_reads == "raise":
    _reject_out_of_bounds_reads(kernel)
  if wanted.fill:
    if wanted.out_of_bounds_reads == "fill":
      _fill_out_of_bounds_reads(kernel, wanted.fill)
    _fill_new_memory(kernel, wanted.fill)


def _filler(fill: str, dtype: dtypes.DType) -> float:
  return 0 if fill == "zero" else math.nan if dtype.is_float else dtype.limits[1]


def _fill_new_memory(kernel: ir.Kernel, fill: str) -> None:
  reached = buffers.reached_by_peers(kernel)

  def is_new(buffer: ir.Value) -> bool:
    if buffer.made_by(ops.Alloc):
      return memory.buffer(buffer).space not in buffers.INTERNAL_SPACES
    return buffers.is_output(buffer)

  def fill_once(b: Builder, ref: ir.Value, buffer: ir.Value) -> None:
    """For memory that several workers or peers use, any of whom may get to it first."""
    with np.errstate(all="ignore"):
      element = np.asarray(_filler(fill, buffer.dtype)).astype(buffer.dtype.numpy)
    pattern = int.from_bytes(element.tobytes(), "little")
    place = probes.identity(b, ref, buffer)
    probes.probe(b, "fill", [*place, buffer.size, buffer.dtype.itemsize, pattern])

  def after(b: Builder, op: ir.Op, _: probes.Enclosing) -> None:
    if isinstance(op, ops.Block):
      op.fill = _filler(fill, op.result.dtype)
    elif isinstance(op, ops.Peer):
      root = buffers.root_of(op.result)
      buffer = block.source if (block := root.made_by(ops.Block)) else root
      if is_new(buffer):
        fill_once(b, op.result, buffer)
    elif isinstance(op, ops.Alloc) and is_new(op.result):
      if op.result in reached:
        fill_once(b, op.result, op.result)
      else:
        dtype, shape = op.result.dtype, op.result.shape
        b.store(op.result, b.const(_filler(fill, dtype), dtype, shape))
    elif probes.is_start(op):
      for output in op.arguments[3:]:
        fill_once(b, output, output)

  probes.instrument(kernel.body, None, after)


def _reject_out_of_bounds_reads(kernel: ir.Kernel) -> None:
  masks = accesses.load_masks(kernel.body)

  def before(b: Builder, op: ir.Op, _: probes.Enclosing) -> None:
    if out_of_bounds_reads.is_possible(op) and op not in masks and not op.atomic:
      first = len(b.region.ops)
      out_of_bounds_reads.check(b, out_of_bounds_reads.as_one_view(b, op.ref), op.indices)
      for added in b.region.ops[first:]:
        if isinstance(added, ops.Check):
          added.hint = _HINT

  probes.instrument(kernel.body, before, None)


def _fill_out_of_bounds_reads(kernel: ir.Kernel, fill: str) -> None:
  def filled(b: Builder, ref: ir.Value, picked: Values, x: ir.Value) -> ir.Value:
    ref = out_of_bounds_reads.as_one_view(b, ref)
    outside = out_of_bounds_reads.outside(b, ref, out_of_bounds_reads.indices(b, ref, picked))
    return b.select(outside, b.const(_filler(fill, x.dtype), x.dtype), x)

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if isinstance(op, ops.Block) and not op.output and _may_start_outside(op):
      op.padding = ((_ANYWHERE, _ANYWHERE),) * op.source.rank
    elif isinstance(op, ops.Copy) and bounds.is_inside(b, op.src).known != 1:
      return copy(b, op)
    elif isinstance(op, (ops.Load, ops.Gather)):
      op.out_of_range = ops.OutOfRange.FILL
      if out_of_bounds_reads.is_possible(op):
        x = b.value(dataclasses.replace(op), op.result.type)
        ref, picked = op.ref, op.indices
        return b.if_(
          out_of_bounds_reads.has_happened(b, op), lambda: [filled(b, ref, picked, x)], lambda: [x]
        )
    return None

  def copy(b: Builder, op: ops.Copy) -> Values:
    dst, src, sizes = op.dst, op.src, op.sizes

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


def _may_start_outside(block: ops.Block) -> bool:
  array, starts = block.source, block.starts
  ranges = (Linear.of(start).bounds for start in starts)
  return any(low < 0 or high >= n for (low, high), n in zip(ranges, array.shape))
