"""A kernel's reads and writes, and the bytes that each touches, for the race detector."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import bounds, memory
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder, Index, Values
from smalti.mosaic.sanitize import buffers, probes, strays

_WRITE, _ATOMIC, _SCATTERED = 1, 2, 4  # `AccessFlags` of probes.h.


@dataclasses.dataclass(frozen=True)
class Access:
  ref: ir.Value
  write: bool
  sizes: Sequence[ir.Value] | None = None  # Of a copy.
  indices: Sequence[ir.Value] | None = None  # Of a gather or scatter.
  mask: ir.Value | None = None


def of(op: ir.Op, load_mask: ir.Value | None = None) -> Iterator[Access]:
  if not op.operands:
    return
  ref, *rest = op.operands
  if op.name in ("load", "gather"):
    yield Access(ref, False, indices=rest or None, mask=load_mask)
  elif op.name == "store":
    yield Access(ref, True, mask=rest[1] if rest[1:] else None)
  elif op.name == "scatter":
    yield Access(ref, True, indices=rest[2:], mask=rest[1])
  elif op.name == "copy":
    yield Access(rest[0], False, sizes=rest[1:])
    yield Access(ref, True, sizes=rest[1:])


def load_masks(body: ir.Region) -> dict[ir.Op, ir.Value]:
  """The mask of each masked load, which a frontend writes as a load and then a select."""
  order = {op: i for i, op in enumerate(body.walk())}
  masks = {}
  for op in order:
    if op.name == "select":
      mask, x, _ = op.operands
      x = cast.operands[0] if (cast := x.made_by("bitcast")) else x
      mask = _before_broadcasting(mask)
      load = x.made_by("load", "gather")
      if load and load.loc == op.loc and (mask.op is None or order[mask.op] < order[load]):
        masks[load] = mask
  return masks


def _before_broadcasting(x: ir.Value) -> ir.Value:
  op = x.made_by("broadcast")
  as_numpy_does = op and op["dims"] == tuple(range(x.rank - op.operands[0].rank, x.rank))
  return op.operands[0] if op and as_numpy_does else x


def describe(access: Access, enclosing: probes.Enclosing) -> tuple[str, list[ir.Value]]:
  """A part of a message, and its values."""
  flight = next((op for op in enclosing if op.name == "async"), None)
  if flight is None:
    action = "a write to" if access.write else "a read of"
  elif "queue" in flight["events"]:
    action = f"a tensor core's {'write to' if access.write else 'read of'}"
  else:
    action = "a copy to" if access.write else "a copy from"
  who, members = probes.by_whom(enclosing)
  return f"{action} {buffers.name_of(access.ref)}{who}", members


def report(b: Builder, op: ir.Op, access: Access, send: Callable[[list[Index]], object]) -> None:
  """Calls `send` with the flags, geometry and footprint of an access that `op` has just made."""
  ref, root = access.ref, buffers.root_of(access.ref)
  flags = _WRITE * access.write + _ATOMIC * bool(op.attrs.get("atomic"))
  geometry = [root.dtype.itemsize, *probes.listed(root.shape)]
  strides = _byte_strides(ref)

  def window() -> Values:
    sizes: Sequence[Index] = access.sizes or ref.shape
    pairs = [x for size, stride in zip(sizes, strides) for x in (size, stride)]
    send([flags, *geometry, _offset(b, ref), ref.dtype.itemsize, *probes.listed(pairs)])
    return []

  def elements() -> Values:
    indices = strays.indices(b, ref, access.indices)
    offsets = _offset(b, ref)
    for index, stride in zip(indices, strides):
      offsets = b.add(offsets, b.mul(index, stride))
    live = b.all([b.apply("not", strays.outside(b, ref, indices)), *filter(None, [access.mask])])
    spilled = b.spill(b.select(live, offsets, b.const(-1, dtypes.I64)))
    send([flags + _SCATTERED, *geometry, spilled, ref.dtype.itemsize, 1, spilled.size])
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
    if op.name == "view":
      for start, stride in zip(op.operands[1:], _byte_strides(op.operands[0])):
        offset = b.add(offset, b.mul(start, stride))
  return offset
