"""Gives each allocation an offset in its thread's arena, reusing memory that is no longer live.

Each member of a fork has a frame of its own, laid out the same way, and so has each thread that
takes part in shared products. Semaphores come first and are never reused, since the runtime zeroes
them once and peers may signal them at any time. So does other memory that peers reach.

    %a = alloc();  use(%a);  %b = alloc();  use(%b)
becomes
    %a = alloc() {offset=0};  use(%a);  %b = alloc() {offset=0};  use(%b)
"""

from typing import NamedTuple

from smalti.mosaic import ir
from smalti.mosaic.analysis import liveness, memory
from smalti.mosaic.cpu.ops import Nest, Read, SharedProducts, Write
from smalti.mosaic.ir import ops

_ALIGNMENT = 64
_Framed = ops.Fork | SharedProducts  # These have frames of their own.
_Placed = ops.Alloc | _Framed  # These take room in the arena.
_COUNTERS = (ir.Space.SEMAPHORE, ir.Space.BARRIER)


class _Frame(NamedTuple):
  size: int
  permanent: int  # How much of its start is never reused.
  zeroed: list[tuple[int, int]]


def run(kernel: ir.Kernel) -> None:
  arena = _lay_out(kernel.body)
  kernel.arena_bytes, kernel.zeroed = arena.size, arena.zeroed


def _aligned(size: int) -> int:
  return -(-size // _ALIGNMENT) * _ALIGNMENT


def _own_ops(region: ir.Region) -> list[ir.Op]:
  """The operations that run in this frame."""
  found = []
  for op in region.ops:
    found.append(op)
    if not isinstance(op, _Framed):
      found += (inner for r in op.regions for inner in _own_ops(r))
  return found


def _depths(frame: ir.Region) -> dict[ir.Value, int]:
  """For each allocation in `frame`, how many forks further in it is made."""
  found = {}
  for op in _own_ops(frame):
    if isinstance(op, ops.Alloc):
      found[op.result] = 0
    elif isinstance(op, ops.Fork):
      found |= {ref: depth + 1 for ref, depth in _depths(op.body).items()}
  return found


def _peers(region: ir.Region) -> list[ops.Peer]:
  return [op for op in region.walk() if isinstance(op, ops.Peer)]


def _lay_out(frame: ir.Region) -> _Frame:
  sizes: dict[ir.Op, int] = {}
  zeroed: list[tuple[int, int]] = []
  fixed = 0
  reached = {root for op in _peers(frame) for root in memory.roots(op.result)}
  for op in _own_ops(frame):
    if isinstance(op, ops.Alloc):
      strides = op.strides or memory.dense_strides(op.result.shape)
      size = _aligned(memory.span(op.result.shape, strides) * op.result.dtype.itemsize)
      permanent = op.space is ir.Space.SEMAPHORE or op.result in reached
      if permanent and op.space in _COUNTERS:
        zeroed.append((fixed, fixed + size))
    elif isinstance(op, SharedProducts):
      op.frame_bytes = _lay_out(op.body).size
      size, permanent = op.frame_bytes, False
    elif isinstance(op, ops.Fork):
      op.frame_bytes, kept, inner = _lay_out(op.body)
      size, permanent = op.frame_bytes * (op.count.known or 0), kept > 0
      for start in range(fixed, fixed + size, op.frame_bytes) if inner else ():
        zeroed += ((start + first, start + end) for first, end in inner)
      depths = _depths(op.body)
      for peer in _peers(op.body):
        roots = memory.roots(peer.result)
        if isinstance(peer, ops.MemberRef) and all(depths.get(r) == peer.depth for r in roots):
          peer.frame_bytes = op.frame_bytes
    else:
      continue
    if permanent:
      op.offset = fixed
      fixed += size
    else:
      sizes[op] = size
  return _Frame(_place(frame, sizes, [(0, fixed)]), fixed, zeroed)


def _overwritten(
  alloc: _Placed, lifetimes: liveness.Lifetimes, live: dict[ir.Op, tuple[int, int]]
) -> ops.Alloc | None:
  """A buffer that a nest reads for the last time, each element just as it makes `alloc`'s."""
  nest = lifetimes.first_use.get(alloc)
  if not (isinstance(alloc, ops.Alloc) and isinstance(nest, Nest)):
    return None
  accesses = [(op, x) for op in nest.body.ops for x in op.operands if x.is_ref]

  def pattern(root: ir.Op, kind: type[ir.Op]) -> object:
    found = [(op, x) for op, x in accesses if root in liveness.holders(x)]
    if len(found) != 1 or not isinstance(found[0][0], kind):
      return None
    (base, where), ref = memory.locate(found[0][1]), root.result
    whole = base is ref and not where.repeats and 0 not in memory.strides(ref)
    return (where, ref.shape, memory.strides(ref), ref.dtype.itemsize) if whole else None

  wanted = pattern(alloc, Write)
  for donor, extent in live.items() if wanted else ():
    if isinstance(donor, ops.Alloc) and lifetimes.last_use[donor] is nest:
      if list(live.values()).count(extent) == 1 and pattern(donor, Read) == wanted:
        return donor
  return None


def _place(region: ir.Region, sizes: dict[ir.Op, int], taken: list[tuple[int, int]]) -> int:
  """First fit, beside the ranges that are `taken` throughout. Returns the highest end."""
  lifetimes, top = liveness.of(region), max(end for _, end in taken)
  live: dict[ir.Op, tuple[int, int]] = {}
  for op in region.ops:
    if op in sizes and isinstance(op, _Placed):
      if donor := _overwritten(op, lifetimes, live):
        op.offset, live[op] = donor.offset, live[donor]
      else:
        offset = 0
        for start, end in sorted([*taken, *live.values()]):
          if offset + sizes[op] > start:
            offset = max(offset, end)
        op.offset, live[op] = offset, (offset, offset + sizes[op])
        top = max(top, offset + sizes[op])
    if not isinstance(op, _Framed | Nest):
      for inner in op.regions:
        top = max(top, _place(inner, sizes, [*taken, *live.values()]))
    for holder in lifetimes.dying_at[op]:
      live.pop(holder, None)
  return top
