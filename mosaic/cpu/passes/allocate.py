"""Gives each allocation an offset in its thread's arena, reusing memory that is no longer live.

Each member of a fork has a frame of its own, laid out the same way. Semaphores come first and are
never reused, since the runtime zeroes them once and peers may signal them at any time. So does
other memory that peers reach.
"""

import collections

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory

_ALIGNMENT = 64


def run(kernel: ir.Kernel) -> None:
  kernel.attrs["arena_bytes"], kernel.attrs["zeroed_bytes"] = _lay_out(kernel.body)


def _aligned(size: int) -> int:
  return -(-size // _ALIGNMENT) * _ALIGNMENT


def _own_ops(region: ir.Region) -> list[ir.Op]:
  """The operations that run in this frame."""
  found = []
  for op in region.ops:
    found.append(op)
    if op.name != "fork":
      found += (inner for r in op.regions for inner in _own_ops(r))
  return found


def _peers(region: ir.Region) -> list[ir.Op]:
  return [op for op in region.walk() if op.name == "peer"]


def _lay_out(frame: ir.Region) -> tuple[int, int]:
  """Returns the frame's size, and how much of its start must be zero."""
  sizes, fixed = {}, 0
  reached = {root for op in _peers(frame) for root in memory.roots(op.result)}
  for op in _own_ops(frame):
    if op.name == "alloc":
      strides = op.attrs.get("strides") or memory.dense_strides(op.result.shape)
      size = _aligned(memory.span(op.result.shape, strides) * op.result.dtype.itemsize)
      permanent = op["space"] == "semaphore" or op.result in reached
    elif op.name == "guard":
      strides = memory.guard_strides(op.result.shape, memory.strides(op.operands[0]))
      size = _aligned(memory.span(op.result.shape, strides) * op.result.dtype.itemsize)
      permanent = False
    elif op.name == "fork":
      op.attrs["frame_bytes"], zeroed = _lay_out(op.regions[0])
      size, permanent = op["frame_bytes"] * (op.operands[0].known or 0), zeroed > 0
      own = {inner.result for inner in _own_ops(op.regions[0]) if inner.name == "alloc"}
      for peer in _peers(op.regions[0]):
        if memory.roots(peer.result) <= own:
          peer.attrs["frame_bytes"] = op["frame_bytes"]
    else:
      continue
    if permanent:
      op.attrs["offset"] = fixed
      fixed += size
    else:
      sizes[op] = size
  return _place(frame, sizes, [(0, fixed)]), fixed


def _holders(ref: ir.Value) -> list[ir.Op]:
  """The operations whose memory `ref` may be."""
  op = memory.definition(ref)
  return [op, *(holder for x in op.operands if x.is_ref for holder in _holders(x))]


def _overwritten(
  alloc: ir.Op, nest: ir.Op | None, last_use: dict[ir.Op, ir.Op], live: dict[ir.Op, tuple[int, int]]
) -> ir.Op | None:
  """A buffer that `nest` reads for the last time, each element just as it makes `alloc`'s."""
  if alloc.name != "alloc" or nest is None or nest.name != "nest":
    return None
  accesses = [(op, x) for op in nest.regions[0].ops for x in op.operands if x.is_ref]

  def pattern(root: ir.Op, name: str) -> object:
    found = [(op, x) for op, x in accesses if root in _holders(x)]
    if len(found) != 1 or found[0][0].name != name:
      return None
    (base, where), ref = memory.locate(found[0][1]), root.result
    whole = base is ref and not where.repeats and 0 not in memory.strides(ref)
    return (where, ref.shape, memory.strides(ref), ref.dtype.itemsize) if whole else None

  wanted = pattern(alloc, "write")
  for donor, extent in live.items() if wanted else ():
    free = donor.name == "alloc" and last_use[donor] is nest
    if free and list(live.values()).count(extent) == 1 and pattern(donor, "read") == wanted:
      return donor
  return None


def _place(region: ir.Region, sizes: dict[ir.Op, int], taken: list[tuple[int, int]]) -> int:
  """First fit, beside the ranges that are `taken` throughout. Returns the highest end."""
  first_use: dict[ir.Op, ir.Op] = {}
  last_use: dict[ir.Op, ir.Op] = {}
  for op in region.ops:
    last_use[op] = op
    for ref in {x for x in op.uses() if x.is_ref}:
      for holder in _holders(ref):
        last_use[holder] = op
        if op.name != "view":
          first_use.setdefault(holder, op)
  dying = collections.defaultdict(list)
  for holder, op in last_use.items():
    dying[op].append(holder)

  top = max(end for _, end in taken)
  live: dict[ir.Op, tuple[int, int]] = {}
  for op in region.ops:
    if op in sizes and (donor := _overwritten(op, first_use.get(op), last_use, live)):
      op.attrs["offset"], live[op] = donor["offset"], live[donor]
    elif op in sizes:
      offset = 0
      for start, end in sorted([*taken, *live.values()]):
        if offset + sizes[op] > start:
          offset = max(offset, end)
      op.attrs["offset"] = offset
      live[op] = offset, offset + sizes[op]
      top = max(top, offset + sizes[op])
    if op.name not in ("fork", "nest"):
      for inner in op.regions:
        top = max(top, _place(inner, sizes, [*taken, *live.values()]))
    for holder in dying[op]:
      live.pop(holder, None)
  return top
