"""The skeleton of a Mosaic GPU kernel: blocks dealt out to SMs, and warpgroups that share them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from smalti.mosaic import ir
from smalti.mosaic.ir import errors, ops
from smalti.pallas.chips import Chip
from smalti.pallas.profile import (
  gpu_chips,
  gpu_memory,
  gpu_registers,
  gpu_work,
  kernels,
  skeleton,
  slicing,
  tasks,
  transfers,
)
from smalti.pallas.profile.assembly import Operand, Register
from smalti.pallas.profile.gpu_chips import THREADS
from smalti.pallas.profile.gpu_memory import Access
from smalti.pallas.profile.tasks import Charge, Task, Wait

IN_EACH_SM = "tensor", "cuda", "sfu", "smem", "tma"
IN_EACH_DEVICE = "l2", "hbm", "nvlink"
_PRODUCER_REGISTERS = 40  # What a warpgroup that only copies keeps, when it gives up the rest.
_SLACK = 1.25  # A compiler that has registers to spare uses more than it needs.
_GOLDEN, _WHOLE = 633, 1024  # Their ratio spreads a sample so that no stride of a grid aliases it.


@dataclasses.dataclass(frozen=True)
class Occupancy:
  clusters: int  # In the grid.
  places: int  # The SMs, in groups of a cluster's size.
  resident: int  # Blocks on one SM.
  limit: str  # What allows no more.


class Sample(NamedTuple):
  """The registers that say how much of the chip runs. At first all of it does."""

  is_sample: Register
  places: Register
  slots: Register  # For clusters, in those places.
  clusters: Register


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Skeleton(tasks.Skeleton):
  cluster: ir.Cluster
  occupancy: Occupancy
  sample: Sample
  streams: Sequence[gpu_memory.Stream]
  allowances: Sequence[tuple[int, int]]


class Compiler(skeleton.Compiler):
  QUEUE = "the tensor cores"

  def __init__(self, kernel: kernels.Kernel, chip: Chip, hardware: gpu_chips.Hardware) -> None:
    super().__init__(kernel.ir, kernel.devices)
    self._chip, self._cluster = chip, kernel.ir.cluster or _of_pallas_call(kernel.ir)
    self._counter = gpu_work.Counter(kernel.ir, hardware)
    self._pressure = gpu_registers.Pressure(kernel.ir, self._counter.elements)
    self._sample = Sample(*(self.code.register(0) for _ in Sample._fields))
    self._memory = gpu_memory.Memory(self, hardware.l2_size, self._sample.is_sample)
    self._occupancy: Occupancy | None = None
    self._sm: Operand = 0
    self._idle = _waits_of_producers(kernel.ir)
    self.shared.update(dict.fromkeys(IN_EACH_SM, chip.cores * kernel.devices))
    self.shared.update(dict.fromkeys(IN_EACH_DEVICE, kernel.devices))

  def compile(self) -> Skeleton:
    plain, occupancy = super().compile(), self._occupancy or Occupancy(0, 1, 1, "")
    slots = min(occupancy.clusters, occupancy.places * occupancy.resident)
    plain.registers[[r.number for r in self._sample]] = (
      0,
      occupancy.places,
      slots,
      occupancy.clusters,
    )
    return Skeleton(
      **vars(plain),
      cluster=self._cluster,
      occupancy=occupancy,
      sample=self._sample,
      streams=self._memory.streams,
      allowances=list(self._memory.allowances.values()),
    )

  def steering(self, op: ir.Op) -> Iterable[ir.Value]:
    return [*slicing.steering(op), *slicing.addresses(op)]

  # Blocks.

  def grid(self, op: ops.Grid) -> None:
    if self._occupancy:  # A block that has cancelled another does its work.
      with self.code.nest(self.sizes(op)) as ids:
        self.region(op.step, ids)
      return
    if any(size.known is None for size in op.sizes):
      raise errors.UnsupportedError(f"{op.loc}: Mosaic GPU takes no grid of dynamic size.")
    code, sample, sizes = self.code, self._sample, [size.known or 0 for size in op.sizes]
    in_turn = [axis for axis, claim in enumerate(op.declared) if claim == "sequential"]
    spread = [1 if axis in in_turn else size for axis, size in enumerate(sizes)]
    self.sizes(op)  # It refuses a grid that is too long to follow.
    occupancy = self._occupancy = self._occupy(math.prod(spread))
    self._memory.begin()
    started = self.integers.allocate((), 0)
    assert started
    slots = min(occupancy.clusters, occupancy.places * occupancy.resident)
    name = "block" if self._cluster.blocks == 1 else "cluster"
    with self.fork(max(2, slots), name, running=sample.slots) as slot:
      place = code.apply("Rem", slot, sample.places)
      code.emit("Mute", a=place)
      first = code.apply("Mul", self.integers.team.device, self._chip.cores)
      self._sm = code.apply("Add", first, code.apply("Mul", place, self._cluster.blocks))
      taken = code.variable(slot)
      with code.repeat(lambda: code.apply("Lt", taken, sample.clusters)):
        self.run(Task("start a block", op.loc, [Charge(op.loc, "block", 1)]))
        ids = self._position(taken, spread)
        written, fetched = code.variable(0), code.variable(0)
        with code.nest(sizes[axis] for axis in in_turn) as turns:
          for axis, turn in zip(in_turn, turns):
            ids[axis] = turn
          self._step(op, ids, fetched if in_turn else None, written)
        self.until(written, Wait("the write of its blocks", op.loc))
        code.emit("Yield")
        count = code.value("Load", started.base)
        code.emit("Store", a=started.base, b=code.apply("Add", count, 1))
        code.emit("Add", taken, count, sample.slots)

  def _position(self, taken: Operand, sizes: Sequence[int]) -> list[Operand]:
    """Clusters start in row-major order. Those of a sample are spread evenly over that."""
    code, apply = self.code, self.code.apply
    jitter = apply("Rem", apply("Mul", taken, _GOLDEN), _WHOLE)
    scaled = apply("Mul", apply("Add", apply("Mul", taken, _WHOLE), jitter), math.prod(sizes))
    number = apply("Div", scaled, apply("Mul", self._sample.clusters, _WHOLE))
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return [code.value("Rem", apply("Div", number, s), n) for s, n in zip(strides, sizes)]

  def _step(
    self, op: ops.Grid, ids: Sequence[Operand], fetched: Register | None, written: Register
  ) -> None:
    """A `pallas_call` fetches its blocks first, and in a pipeline does so a step ahead."""
    code = self.code
    blocks = [b for b in op.step.ops if isinstance(b, ops.Block) and _is_copied(b)]
    self.evaluate(op.step, ids, [start for block in blocks for start in block.starts])
    if inputs := [_access(block) for block in blocks if not block.output]:
      end: Operand = 0
      for access in inputs:
        end = code.apply("Max", end, self._memory.start(access, self._sm, "tma"))
      wait = Wait("the fetch of its blocks", inputs[0].place, tuple(a.traffic for a in inputs))
      self.until(code.select(fetched, fetched, end) if fetched else end, wait)
      code.assign([fetched] if fetched else [], [end] if fetched else [])
    self.region(op.step, ids)
    for access in (_access(block) for block in blocks if block.output):
      code.emit("Max", written, written, self._memory.start(access, self._sm, "tma"))

  def _occupy(self, clusters: int) -> Occupancy:
    chip, cluster, threads = self._chip, self._cluster, self._cluster.warpgroups * THREADS
    allocs = [op for op in self.kernel.body.walk() if isinstance(op, ops.Alloc)]
    tmem = sum(op.chip_bytes or 0 for op in allocs if op.space is ir.Space.TMEM)
    # The block must start with all that its warpgroups will share out.
    asked = cluster.registers * max(1, cluster.warpgroups - 1) + _PRODUCER_REGISTERS
    needed = min(self._budget, _SLACK * self._pressure.most)
    registers = max(needed, asked / cluster.warpgroups)
    reserved = gpu_chips.RESERVED_SMEM
    limits = {
      "SMEM": (chip.smem_bytes + reserved) // (cluster.smem_bytes + reserved),
      "registers": int(gpu_chips.REGISTERS // (registers * threads)),
      "TMEM": chip.tmem_bytes // tmem if tmem else gpu_chips.MAX_BLOCKS,
      "threads": min(gpu_chips.MAX_THREADS // threads, gpu_chips.MAX_BLOCKS),
    }
    if cluster.waits:  # Its author has made sure that enough are resident.
      del limits["registers"]
    limit = min(limits, key=lambda name: max(1, limits[name]))
    return Occupancy(clusters, max(1, chip.cores // cluster.blocks), max(1, limits[limit]), limit)

  @property
  def _budget(self) -> int:
    """A thread's registers, if one warpgroup of three or more gives most of its own away."""
    left = gpu_chips.REGISTERS // THREADS - _PRODUCER_REGISTERS
    return min(gpu_chips.MAX_REGISTERS, left // max(1, self._cluster.warpgroups - 1))

  # Warpgroups.

  def control(self, op: ir.Op) -> None:
    code = self.code
    if (excess := self._pressure.at.get(op, 0) - self._budget) > 0:
      note = f"{self._pressure.at[op]:.0f} registers, and has {self._budget}"
      charge = Charge(op.loc, "spill", 2 * excess * 4 * THREADS, 1, note)
      self.run(Task("spill", op.loc, [charge]), instance=self._sm)
    if isinstance(op, (ops.Async, ops.SemaphoreWait, ops.SemaphoreSignal)):
      if not (isinstance(op, ops.SemaphoreWait) and op in self._idle):
        self.run(Task("synchronise", op.loc, [Charge(op.loc, "sync", 1)], is_shown=False))
    match op:
      case ops.Fork(member="warpgroup"):
        first = self._sm
        with self.fork(op.count.known or 0, op.member, is_kernels=True) as member:
          self._sm = code.apply("Add", first, code.apply("Div", member, self._cluster.warpgroups))
          self.region(op.body, [member])
        self._sm = first
      case ops.SemaphoreSignal() if transfers.device_of(op.cell) is None:
        # It counts at once, since what follows may read the count to learn who came last.
        cell = self.integers.address(op.cell)
        code.emit("Yield")
        count = code.apply("Add", code.value("Load", cell), self.integers[op.amount])
        code.emit("Store", a=cell, b=count)
        code.emit("Signal", 0, cell, 0)
      case _:
        super().control(op)

  def signal_time(self, op: ops.SemaphoreSignal) -> Operand:
    signal = Task("signal", op.loc, [Charge(op.loc, "nvlink", 1)], track="nvlink")
    return self.start(signal, 1, self.integers.team.device)

  def wait(self, op: ops.SemaphoreWait) -> Wait:
    found = super().wait(op)
    what = "another warpgroup" if found.what == "`bar.sync`" else found.what
    return dataclasses.replace(found, what=what, is_idle=op in self._idle)

  def work(self, straight: Sequence[ir.Op]) -> None:
    direct = (Access.of(op) for op in straight if isinstance(op, ops.Access))
    accesses = [access for access in direct if access and access.elements > 1]
    ends = [self._memory.start(access, self._sm, "load") for access in accesses]
    if charges := self._counter.charges(straight):
      flops = sum(gpu_work.flops(op) for op in straight if isinstance(op, ops.Dot))
      heaviest = max(charges, key=lambda charge: charge.amount * (charge.resource != "smem"))
      self.run(Task("mma" if flops else "vectors", heaviest.place, charges, flops), 1, self._sm)
    for access, end in zip(accesses, ends):
      self.until(end, Wait(f"the {access.traffic.label}", access.place, (access.traffic,)))

  def asynchronous(self, op: ops.Async) -> Operand:
    inner = list(op.accesses.walk())
    if dot := next((each for each in inner if isinstance(each, ops.Dot)), None):
      # In a pair of blocks, each SM multiplies its rows by the columns of both.
      pair = max((each.stop.known or 1 for each in inner if isinstance(each, ops.For)), default=1)
      charge = self._counter.product(dot, frozenset(inner), pair)
      task = Task(dot.unit, op.loc, [charge], gpu_work.flops(dot), track="tensor")
      return [self.start(task, pair, self.code.apply("Add", self._sm, i)) for i in range(pair)][0]
    if access := Access.of(op):
      access = dataclasses.replace(access, place=op.loc, shared_by=max(1, len(op.written)))
      return self._memory.start(access, self._sm, "tma")
    if not inner:  # It only commits those before it.
      return 0
    task = Task("copy", op.loc, [Charge(op.loc, "port", 1)], track="tma")
    return self.start(task, transfers.of(op).most_bytes, self._sm)


def _is_copied(block: ops.Block) -> bool:
  return not transfers.is_in_hbm(block.result)


def _access(block: ops.Block) -> Access:
  return Access(block.loc, block.source, block.output, block.result.size, block.starts)


def _of_pallas_call(kernel: ir.Kernel) -> ir.Cluster:
  sizes: Mapping[ir.Op, int] = {
    op: op.result.size * op.result.dtype.bits // 8
    for op in kernel.body.walk()
    if (isinstance(op, ops.Block) and _is_copied(op))
    or (isinstance(op, ops.Alloc) and op.space is ir.Space.SMEM)
  }
  return ir.Cluster(smem_bytes=sum(sizes.values()))


def _waits_of_producers(kernel: ir.Kernel) -> set[ir.Op]:
  """Those in loops that only fetch. They wait because they are ahead, which costs nothing."""
  found: set[ir.Op] = set()
  for loop in kernel.body.walk():
    if isinstance(loop, (ops.For, ops.While)) and loop not in found:
      inner = list(loop.walk())
      tiles = (op for op in inner if isinstance(op, (ops.Dot, ops.Elementwise)))
      accesses = (Access.of(op) for op in inner if isinstance(op, ops.Async))
      if not any(op.result.is_array and op.result.dtype.is_float for op in tiles):
        is_write = {access.is_write for access in accesses if access}
        found.update(inner if is_write == {False} else ())
  return found
