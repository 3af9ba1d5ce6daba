"""Treats reads that are out of bounds as the parameters of JAX's TPU and GPU interpreters ask.

With `out_of_bounds_reads='raise'`, each such read fails the call:

    load(%x[%i : %i + 8])               check(0 <= %i <= 24)
                                        load(%x[%i : %i + 8])

With 'uninitialized' none does, not even that of a copy or of an input's block. `bound_accesses` and
`place_blocks` then give the kernel's `fill` for what is outside.
"""

import functools
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds
from smalti.mosaic.analysis.affine import Linear
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder, Values
from smalti.mosaic.sanitize import accesses, out_of_bounds_reads, probes

_ANYWHERE = 1 << 50  # Padding that no block index gets beyond.
_HINT = "Keep the read in range, or pass `out_of_bounds_reads='uninitialized'`."


def run(kernel: ir.Kernel) -> None:
  wanted = probes.checks_of(kernel).out_of_bounds_reads
  if wanted == "raise":
    _reject_out_of_bounds_reads(kernel)
  elif wanted == "fill":
    _allow_out_of_bounds_reads(kernel)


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


def _allow_out_of_bounds_reads(kernel: ir.Kernel) -> None:
  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if isinstance(op, ops.Block) and not op.output and _may_start_outside(op):
      op.padding = ((_ANYWHERE, _ANYWHERE),) * op.source.rank
    elif isinstance(op, ops.Copy) and bounds.is_inside(b, op.src).known != 1:
      return copy(b, op)
    elif isinstance(op, (ops.Load, ops.Gather)):
      op.out_of_range = ops.OutOfRange.FILL
    return None

  def copy(b: Builder, op: ops.Copy) -> Values:
    dst, src, sizes = op.dst, op.src, op.sizes

    def as_written() -> Values:
      b.region.ops.append(op)
      return []

    def by_element() -> Values:
      with b.loop(functools.reduce(b.mul, sizes, b.index(1))) as flat:
        at = b.unravel(flat, sizes)
        b.store(b.at(dst, *at), b.bitcast(b.load(b.at(src, *at)), dst.dtype))
      return []

    inside = bounds.is_inside(b, src, [Linear.of(size) for size in sizes])
    return b.if_(inside, as_written, by_element)

  rewrite.rewrite(kernel.body, visit)


def _may_start_outside(block: ops.Block) -> bool:
  array, starts = block.source, block.starts
  ranges = (Linear.of(start).bounds for start in starts)
  return any(low < 0 or high >= n for (low, high), n in zip(ranges, array.shape))
