"""In a kernel whose grid runs on one thread, lets other threads do its asynchronous copies.

Copies still seem to take effect where they are issued, whatever the kernel waits for: it settles
the memory that it is about to touch, which finishes the copies that touch it too.
"""

import collections
from collections.abc import Iterable

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import rewrite
from smalti.mosaic.ir.builder import Builder

_WORTHWHILE_BYTES = 2 << 10


def run(kernel: ir.Kernel) -> None:
  walk = list(kernel.body.walk())
  has_spare_threads = kernel.attrs["max_workers"] == 1 and not kernel.attrs.get("collective")
  if not has_spare_threads or any(op.name in ("peer", "probe") for op in walk):
    return
  # Settling costs more than a scalar access does.
  by_scalars = _roots(op for op in walk if op.name in ("load", "store", "call"))
  copies = [op for op in walk if op.name == "copy" and "asynchronous" in op.attrs]
  queued = {
    op
    for op in copies
    if op.operands[0].size * op.operands[0].dtype.itemsize >= _WORTHWHILE_BYTES
    and by_scalars.isdisjoint(_roots([op]))
  }
  if not queued:
    return
  shared = _roots(queued) & memory.written_roots(walk)
  in_nests = {inner for op in walk if op.name == "nest" for inner in op.regions[0].ops}

  def visit(b: Builder, op: ir.Op) -> None:
    if op in queued:
      op.attrs["queued"] = True
    elif op.name == "nest" or not (op.regions or op in in_nests):
      for ref in dict.fromkeys(ref for inner in op.walk() for ref in _refs(inner)):
        if not shared.isdisjoint(memory.roots(ref)):
          _settle(b, ref)

  rewrite.rewrite(kernel.body, visit)
  for region in kernel.body.regions():
    if buffers := {op.result for op in region.ops if op.name == "alloc"} & shared:
      _settle_after_last_use(region, buffers)


def _settle_after_last_use(region: ir.Region, buffers: set[ir.Value]) -> None:
  """That is when a buffer's memory goes to another."""
  last_use = {
    root: op
    for op in region.ops
    for ref in op.uses()
    if ref.is_ref
    for root in memory.roots(ref) & buffers
  }
  dying = collections.defaultdict(list)
  for root in sorted(last_use, key=lambda root: root.serial):
    dying[last_use[root]].append(root)
  old, region.ops = region.ops, []
  for op in old:
    region.ops.append(op)
    for root in dying[op]:
      _settle(Builder(region, op.loc), root)


def _refs(op: ir.Op) -> list[ir.Value]:
  return [*memory.refs_read(op), *memory.refs_written(op)]


def _roots(ops: Iterable[ir.Op]) -> set[ir.Value]:
  return {root for op in ops for ref in _refs(op) for root in memory.roots(ref)}


def _settle(b: Builder, ref: ir.Value) -> None:
  strides = memory.strides(ref)
  if None in strides:
    for root in sorted(memory.roots(ref), key=lambda root: root.serial):
      _settle(b, root)
    return
  reaches = [(n - 1) * (stride or 0) for n, stride in zip(ref.shape, strides)]
  ends = sum(r for r in reaches if r < 0), 1 + sum(r for r in reaches if r > 0)
  offsets = [b.index(end * ref.dtype.itemsize) for end in ends]
  b.op("call", [ref, *offsets], function="smalti_settle")
