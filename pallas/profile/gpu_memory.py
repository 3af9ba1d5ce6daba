"""A GPU's way to GMEM: the SM's own port, then L2, and on a miss HBM.

L2 is followed in the skeleton itself, as a table of the windows that were last touched. A window
hits if less than the cache holds has been brought in since. A sample of the SMs cannot tell what
the others bring in, so there each access misses at the rate that a pilot run of all of them found.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.mosaic.ir.errors import Location
from smalti.pallas.profile import skeleton, slicing, transfers
from smalti.pallas.profile.assembly import Operand, Register
from smalti.pallas.profile.tasks import Charge, Task, Traffic

ALWAYS = 1 << 12  # The rate of an access that never hits.
_ENTRIES = 65521
_MIX = 0x9E3779B97F4A7C15 >> 1


@dataclasses.dataclass(frozen=True)
class Access:
  """Of one window of an array in GMEM."""

  place: Location
  ref: ir.Value
  is_write: bool
  elements: int
  addresses: Sequence[ir.Value]  # Two accesses are of one window if all these are equal.
  sizes: Sequence[ir.Value] = ()  # Of the part that lies inside the array.
  conditions: Sequence[ir.Value] = ()  # Unless all hold, no part does.
  shared_by: int = 1  # The blocks that it is multicast to.

  @staticmethod
  def of(op: ir.Op, conditions: Sequence[ir.Value] = ()) -> Access | None:
    """The first that `op` makes, if it makes any."""
    if isinstance(op, (ops.Access, ops.Copy)):
      for ref in filter(transfers.is_in_hbm, (*op.writes, *op.reads)):
        is_copy = isinstance(op, ops.Copy)
        moved = ref if is_copy else op.value if isinstance(op, ops.Writing) else op.result
        sizes = op.sizes if isinstance(op, ops.Copy) else ()
        addresses = list(slicing.placement(op, ref))
        return Access(op.loc, ref, ref in op.writes, moved.size, addresses, sizes, conditions)
    for region in op.regions:
      guards = [op.condition] if isinstance(op, ops.If) and region is op.then else []
      inner = [*conditions, *guards]
      if found := next(filter(None, (Access.of(each, inner) for each in region.ops)), None):
        return found
    return None

  @property
  def array(self) -> ir.Value:
    return min(slicing.arrays(self.ref), key=lambda array: array.serial)

  @property
  def traffic(self) -> Traffic:
    array = self.array
    name = getattr(array.op, "name", "")
    return Traffic(name, array.size, array.dtype.bits / 8, self.is_write, self.ref.shape)


@dataclasses.dataclass(frozen=True)
class Stream:
  """The tasks of one access, from whose tallies its rate of misses follows."""

  requests: Task
  misses: Task
  shared_by: int
  rate: Register  # Out of `ALWAYS`.


class Memory:
  def __init__(self, compiler: skeleton.Compiler, l2_size: int, is_sample: Register) -> None:
    self._compiler, self._code, self._is_sample = compiler, compiler.code, is_sample
    self._capacity = l2_size // 2  # Each half of L2 keeps its own copy of what its SMs read.
    self.streams: list[Stream] = []
    self._numbers: dict[ir.Value, int] = {}  # Of arrays, the same whatever was compiled before.
    # For each array that fits: the bytes of it that a sample has yet to bring in, and its size.
    self.allowances: dict[ir.Value, tuple[int, int]] = {}

  def begin(self) -> None:
    """Gives each device its cache: the bytes brought in so far, then tags and their times."""
    table = self._compiler.integers.allocate((2 * _ENTRIES + 1,), 0)
    self._table = table.base if table else None

  def start(self, access: Access, sm: Operand, unit: str) -> Operand:
    """Returns when it ends. `unit` is "tma" for a copy, and "load" for an access from registers."""
    compiler, code, place, traffic = self._compiler, self._code, access.place, access.traffic
    count, device = self._bytes(access), compiler.integers.team.device
    whole = access.elements * access.ref.dtype.bits // 8
    port = Task(traffic.label, place, [Charge(place, "port", 1)], traffic=traffic, track=unit)
    end = compiler.start(port, whole, sm)
    if transfers.device_of(access.ref) is not None:
      link = Task(traffic.label, place, [Charge(place, "nvlink", 1)], track="nvlink")
      return code.apply("Max", end, compiler.start(link, count, device))
    share = [Charge(place, "l2", 1 / access.shared_by)]
    stream = Stream(
      Task(traffic.label, place, share, traffic=traffic, track="l2", is_shown=False),
      Task(traffic.label, place, [Charge(place, "hbm", 1)], 0, 1, traffic, track="hbm"),
      access.shared_by,
      code.register(ALWAYS),
    )
    self.streams.append(stream)
    code.emit("Max", end, end, compiler.start(stream.requests, count, device))
    misses = code.variable(1)
    code.branch(
      self._is_sample,
      lambda: self._miss_by_rate(access, count, stream.rate, misses),
      lambda: self._look_up(access, count, misses),
    )
    with code.when(misses):
      code.emit("Max", end, end, compiler.start(stream.misses, count, device))
    return end

  def _bytes(self, access: Access) -> Operand:
    code, integers = self._code, self._compiler.integers
    count: Operand = access.elements
    if access.sizes:
      inside = code.fold("Mul", [integers[x] for x in (*access.sizes, *access.conditions)])
      count = code.known_or(inside, count)
    return code.apply("Div", code.apply("Mul", count, access.ref.dtype.bits), 8)

  def _look_up(self, access: Access, count: Operand, misses: Register) -> None:
    code, table = self._code, self._table
    if table is None:
      return
    number = self._numbers.setdefault(access.array, len(self._numbers))
    key: Operand = (number << 32) + 2 * access.elements + access.is_write
    for x in access.addresses:
      if x.known != 0:
        key = code.value("Mul", code.apply("Add", key, self._compiler.integers[x]), _MIX)
        key = code.value("Xor", key, code.value("Shr", key, 29))
    slot = code.apply("Rem", code.apply("And", key, (1 << 62) - 1), _ENTRIES)
    tag = code.apply("Add", code.apply("Add", table, 1), code.apply("Mul", slot, 2))
    stamp, brought = code.apply("Add", tag, 1), code.value("Load", table)
    age = code.apply("Sub", brought, code.value("Load", stamp))
    is_other = code.apply("Ne", code.value("Load", tag), key)
    is_gone = code.apply("Either", is_other, code.apply("Lt", self._capacity, age))
    code.emit("Move", misses, code.known_or(is_gone, 1))
    code.emit("Store", a=tag, b=key)
    code.emit("Store", a=stamp, b=brought)
    code.emit("Store", a=table, b=code.apply("Add", brought, code.apply("Mul", misses, count)))

  def _miss_by_rate(self, access: Access, count: Operand, rate: Register, misses: Register) -> None:
    code, owed = self._code, self._cell(ALWAYS // 2)
    total = code.apply("Add", code.value("Load", owed), rate)
    code.emit("Div", misses, total, ALWAYS)
    code.emit("Store", a=owed, b=code.apply("Rem", total, ALWAYS))
    if (size := access.traffic.array_bytes) <= self._capacity // 2 and not access.is_write:
      if access.array not in self.allowances:
        self.allowances[access.array] = self._cell(0), size
      cell = self.allowances[access.array][0]
      left = code.value("Load", cell)
      code.emit("And", misses, misses, code.apply("Lt", 0, left))
      code.emit("Store", a=cell, b=code.apply("Sub", left, code.apply("Mul", misses, count)))

  def _cell(self, initial: int) -> int:
    """One that all agents share."""
    integers = self._compiler.integers
    integers.cells += 1
    integers.initial.append((slice(integers.cells - 1, integers.cells), initial))
    return integers.cells - 1
