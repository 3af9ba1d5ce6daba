"""A kernel's reads and writes, and the bytes that each touches, for the race detector."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder, Index, Values
from smalti.mosaic.sanitize import buffers, out_of_bounds_reads, probes


@dataclasses.dataclass(frozen=True)
class Access:
  ref: ir.Value
  write: bool
  sizes: Sequence[ir.Value] | None = None  # Of a copy.
  indices: Sequence[ir.Value] | None = None  # Of a gather or scatter.
  mask: ir.Value | None = None
  atomic: bool = False
  frees: bool = False  # It is the end of the memory's life.
  action: str = ""  # What messages call it, if not a read, write or copy. The ref's name follows.


def of(op: ir.Op, load_mask: ir.Value | None = None) -> Iterator[Access]:
  if isinstance(op, (ops.Load, ops.Gather)):
    yield Access(op.ref, False, indices=op.indices or None, mask=load_mask, atomic=op.atomic)
  elif isinstance(op, (ops.Store, ops.Scatter)):
    yield Access(op.ref, True, indices=op.indices or None, mask=op.mask, atomic=op.atomic)
  elif isinstance(op, ops.Copy):
    yield Access(op.src, False, sizes=op.sizes)
    yield Access(op.dst, True, sizes=op.sizes)
  elif isinstance(op, ops.Free):
    yield Access(op.ref, True, frees=True, action=f"{op.cause}, which frees")


def load_masks(body: ir.Region) -> dict[ir.Op, ir.Value]:
  """The mask of each `masked` load, which is computed before it."""
  masks: dict[ir.Op, ir.Value] = {}
  for op in body.walk():
    if isinstance(op, ops.Elementwise) and op.kind == "select":
      mask, x, _ = op.args
      x = cast.args[0] if (cast := ops.computing(x, "bitcast")) else x
      if (load := x.made_by(ops.Reading)) and load.masked:
        masks.setdefault(load, mask)
  return masks


def describe(access: Access, enclosing: probes.Enclosing) -> tuple[str, list[ir.Value]]:
  """A part of a message, and its values."""
  flight = next((op for op in enclosing if isinstance(op, ops.Async)), None)
  if access.action:
    action = access.action
  elif flight is None:
    action = "a write to" if access.write else "a read of"
  elif flight.queue:
    action = f"a tensor core's {'write to' if access.write else 'read of'}"
  else:
    action = "a copy to" if access.write else "a copy from"
  who, members = probes.by_whom(enclosing)
  return f"{action} {buffers.name_of(access.ref)}{who}", members


def report(b: Builder, access: Access, send: Callable[[list[Index]], object]) -> None:
  """Calls `send` with the kind, geometry and footprint of an access that has just been made."""
  ref, root = access.ref, buffers.root_of(access.ref)
  head: list[Index] = [access.write, access.atomic, access.frees, root.dtype.itemsize]
  head += probes.listed(root.shape)
  strides = _byte_strides(ref)

  def window() -> Values:
    sizes: Sequence[Index] = access.sizes or ref.shape
    pairs = [x for size, stride in zip(sizes, strides) for x in (size, stride)]
    send([*head, False, _offset(b, ref), ref.dtype.itemsize, *probes.listed(pairs)])
    return []

  def elements() -> Values:
    indices = out_of_bounds_reads.indices(b, ref, access.indices)
    offsets = _offset(b, ref)
    for index, stride in zip(indices, strides):
      offsets = b.add(offsets, b.mul(index, stride))
    live = b.all(
      [b.apply("not", out_of_bounds_reads.outside(b, ref, indices)), *filter(None, [access.mask])]
    )
    spilled = b.spill(b.select(live, offsets, b.const(-1, dtypes.I64)))
    send([*head, True, spilled, ref.dtype.itemsize, 1, spilled.size])
    return []

  if access.indices:
    elements()
  elif access.sizes is not None:
    window()
  else:
    # A load may overhang, and then the strides would lead to elements that it does not read.
    whole = bounds.is_inside(b, ref)
    if access.mask is not None:
      whole = b.all([whole, b.reduce("and", access.mask, range(access.mask.rank))])
    b.if_(whole, window, elements)


def _byte_strides(ref: ir.Value) -> list[int]:
  return [(stride or 0) * ref.dtype.itemsize for stride in memory.strides(ref)]


def _offset(b: Builder, ref: ir.Value) -> ir.Value:
  """Of the first element of `ref` in its root, in bytes."""
  offset = b.index(0)
  for op in buffers.derivation(ref):
    if isinstance(op, ops.View):
      for start, stride in zip(op.starts, _byte_strides(op.source)):
        offset = b.add(offset, b.mul(start, stride))
  return offset
