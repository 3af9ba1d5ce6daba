"""Skips a large write to scratch, and what is computed for it, at the trips where it is unread.

A kernel that is pipelined by hand computes a tile ahead at its last step too, since a branch would
cost the chip more. A pipeline fetches blocks that its body overwrites, into buffers whose poison no
step sees.

    for(0, 5) ^(%j):                            for(0, 5) ^(%j):
      store(view(%t, %j % 2), dot(%a, %b))        if load(view(table(1, 1, 1, 1, 0), %j)):
      if %j > 0:                                    store(view(%t, %j % 2), dot(%a, %b))
        use(view(%t, (%j - 1) % 2))               if %j > 0: ...
"""

import collections
from collections.abc import Sequence

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory, unread
from smalti.mosaic.cpu import cost
from smalti.mosaic.ir import dtypes, ops, rewrite
from smalti.mosaic.ir.builder import Builder

_WORTHWHILE_WORK = 60_000  # In the units of `cost.work`: about a store of 1 MiB.


def run(kernel: ir.Kernel) -> None:
  if kernel.checks is not None:  # To the sanitizer, an unread write is an access like any other.
    return
  feeds = unread.sole_stores(kernel.body)
  work = _large_writes(kernel, feeds)
  buffers = {root for op in work for root in memory.roots(op.writes[0]) if _is_scratch(root)}
  if not buffers:
    return
  found = unread.trips_of_writes(kernel, buffers, feeds)
  idle = {op: trips for op, trips in found.items() if op in work and trips.read != trips.reached}
  moved = {part for op in idle for part in work[op]}

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if op not in moved:
      return None
    if op in idle:
      with b.when(_is_read(b, idle[op])):
        b.region.ops += work[op]
    return op.results

  if idle:
    rewrite.rewrite(kernel.body, visit)


def _large_writes(kernel: ir.Kernel, feeds: dict[ir.Op, ops.Store]) -> dict[ir.Op, list[ir.Op]]:
  """Each with what can be skipped along with it: the computations of its region, and itself."""
  found: dict[ir.Op, list[ir.Op]] = {}
  for region in kernel.body.regions():
    parts = collections.defaultdict[ir.Op, list[ir.Op]](list)
    for op in region.ops:
      if op in feeds and not op.reads:  # A load stays, since the memory may change meanwhile.
        parts[feeds[op]].append(op)
      elif isinstance(op, (ops.Store, ops.Copy)):
        if cost.work(whole := ir.Region(ops=[*parts[op], op])) >= _WORTHWHILE_WORK:
          found[op] = whole.ops
  return found


def _is_scratch(root: ir.Value) -> bool:
  alloc = root.made_by(ops.Alloc)
  return bool(alloc and root.rank and alloc.space not in (ir.Space.SEMAPHORE, ir.Space.BARRIER))


def _is_read(b: Builder, trips: unread.Trips) -> ir.Value:
  if not trips.read:
    return b.const(False, dtypes.BOOL)
  flags = np.zeros([len(unread.counter_values(loop)) for loop in trips.loops], bool)
  flags[tuple(zip(*trips.read))] = True
  trip = [b.sub(loop.counter, loop.start) for loop in trips.loops]
  return b.load(b.at(b.table(flags, dtypes.BOOL), *trip))
