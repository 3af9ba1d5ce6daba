"""Where an asynchronous copy goes from and to."""

import dataclasses

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.errors import Location
from smalti.pallas.profile.tasks import Charge, Task, Traffic

_OFF_CHIP = (ir.Space.ANY, ir.Space.DEVICE, ir.Space.HBM, ir.Space.HOST, ir.Space.GMEM)


@dataclasses.dataclass(frozen=True)
class Transfer:
  traffic: Traffic | None  # None if it stays on the chip.
  hbm_sides: int  # How many of its source and destination are in HBM.
  most_bytes: int
  device: ir.Value | None  # The one that it writes to, if that is another.


def of(op: ops.Async) -> Transfer:
  inner = list(op.accesses.walk())
  sides = [[ref for each in inner for ref in getattr(each, side)] for side in ("reads", "writes")]
  read, written = (next((ref for ref in side if is_in_hbm(ref)), None) for side in sides)
  traffic = None
  if ref := written or read:
    array = min(memory.roots(ref), key=lambda root: root.serial)
    base, where = memory.locate(ref)
    extent = tuple(1 if dim is None else base.shape[dim] for dim, _ in where.axes)
    name, each = memory.buffer(array).name, array.dtype.bits / 8
    traffic = Traffic(name, array.size, each, written is not None, ref.shape, extent)
  most = max(map(_bytes, sides[1]), default=0)
  device = next(filter(None, map(device_of, sides[1])), None)
  return Transfer(traffic, (read is not None) + (written is not None), most, device)


def task(place: Location, traffic: Traffic | None, hbm_bytes: float, padding: float = 1) -> Task:
  """A copy within one device. `hbm_bytes` is for one of its quantity."""
  if traffic is None:
    return Task("copy", place, [Charge(place, "vmem copy", 1)], track="dma")
  note = f"The block {list(traffic.block)} of `{traffic.name}`" * (padding > 1)
  charge = Charge(place, "hbm", hbm_bytes, 1 - 1 / padding, note)
  return Task(traffic.label, place, [charge], 0, hbm_bytes, traffic, track="dma")


def is_in_hbm(ref: ir.Value) -> bool:
  buffers = map(memory.buffer, memory.roots(ref))
  return any(
    b.space in _OFF_CHIP or (isinstance(b, ops.Operand) and b.space is ir.Space.DEFAULT)
    for b in buffers
  )


def device_of(ref: ir.Value) -> ir.Value | None:
  """The device that `ref` is on, if it is not this one."""
  while isinstance(ref.op, ops.Derived) and not isinstance(ref.op, ops.RemoteRef):
    ref = ref.op.source
  return ref.op.device if isinstance(ref.op, ops.RemoteRef) else None


def _bytes(ref: ir.Value) -> int:
  return ref.size * ref.dtype.bits // 8
