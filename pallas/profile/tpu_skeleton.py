"""The skeleton of a TensorCore kernel: its block pipeline, its cores, and its copies."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.pallas.check import tiles
from smalti.pallas.profile import kernels, skeleton, tpu_work, transfers
from smalti.pallas.profile.assembly import Operand, Register
from smalti.pallas.profile.tasks import Charge, Task, Traffic, Wait
from smalti.pallas.profile.tpu_chips import Hardware


@dataclasses.dataclass(frozen=True)
class _Stream:
  """The blocks of one operand, as the pipeline moves them."""

  block: ops.Block
  copy: Task
  wait: Wait
  is_single: bool
  starts: Sequence[Register]  # Of this step's block.
  ready: Register  # When the copy that this step waits for ends.


class Compiler(skeleton.Compiler):
  def __init__(self, kernel: kernels.Kernel, hardware: Hardware) -> None:
    super().__init__(kernel.ir, kernel.devices)
    self._hardware, self._single_buffered = hardware, kernel.single_buffered
    self._counter = tpu_work.Counter(kernel.ir, hardware)
    self.shared.update(hbm=kernel.devices, ici=2 * kernel.devices)

  def work(self, straight: Sequence[ir.Op]) -> None:
    if charges := self._counter.charges(straight):
      dots = [op for op in straight if isinstance(op, ops.Dot)]
      flops = sum(2 * op.result.size * op.lhs.shape[-1] for op in dots)
      heaviest = max(charges, key=lambda charge: charge.amount)
      name = "matmul" if dots else "scalars" if heaviest.resource == "scalar" else "vectors"
      self.run(Task(name, heaviest.place, charges, flops))

  def asynchronous(self, op: ops.Async) -> Operand:
    code, team, copy = self.code, self.integers.team, transfers.of(op)
    count = self.bound(op.amount, copy.most_bytes, "the number of bytes copied", op.loc)
    if copy.device is None:
      return self.start(_copy(op, copy.traffic, copy.hbm_sides, 1), count, team.device)
    # A device has a link to either side, on a ring.
    ahead = code.apply(
      "Sub", code.apply("Add", self.integers[copy.device], team.devices), team.device
    )
    ahead = code.apply("Rem", ahead, team.devices)
    ahead = self.guess(ahead, 1, "this copy goes to a neighbour", op.loc, [copy.device])
    link = code.apply(
      "Add", code.apply("Mul", team.device, 2), code.apply("Lt", team.devices // 2, ahead)
    )
    charges = [Charge(op.loc, "ici", 1), Charge(op.loc, "remote hbm", copy.hbm_sides)]
    return self.start(Task("send", op.loc, charges, 0, copy.hbm_sides, track="ici"), count, link)

  def signal_time(self, op: ops.SemaphoreSignal) -> Operand:
    if transfers.device_of(op.cell) is None:
      return 0
    return self.start(
      Task("signal", op.loc, [Charge(op.loc, "ici", 0)], track="ici"),
      0,
      self.code.apply("Mul", self.integers.team.device, 2),
    )

  def grid(self, op: ops.Grid) -> None:
    with self._each_core(op, self.sizes(op)) as (firsts, ends):
      self._pipeline(op, firsts, ends)

  @contextlib.contextmanager
  def _each_core(
    self, op: ops.Grid, sizes: Sequence[Operand]
  ) -> Iterator[tuple[list[Operand], list[Operand]]]:
    """Two cores take halves of the first parallel axis, unless the kernel has placed them."""
    code, firsts, ends = self.code, list[Operand]([0] * len(sizes)), list(sizes)
    axes = [
      a for a, claim in enumerate(op.declared) if "parallel" in (claim or "") and sizes[a] != 1
    ]
    if not axes or self.integers.team.is_kernels:
      yield firsts, ends
      return
    cores, axis = self._hardware.cores, axes[0]
    with self.fork(cores, "core") as core:
      run = code.apply("Div", code.apply("Add", sizes[axis], cores - 1), cores)
      firsts[axis] = code.apply("Mul", core, run)
      ends[axis] = code.apply("Min", code.apply("Add", firsts[axis], run), sizes[axis])
      yield firsts, ends

  def _pipeline(self, op: ops.Grid, firsts: Sequence[Operand], ends: Sequence[Operand]) -> None:
    """A step starts to fetch the next one's blocks, and ends by starting to write its own."""
    code, blocks = self.code, [x for x in op.step.ops if isinstance(x, ops.Block) and x.result.size]
    lengths = [
      code.apply("Max", code.apply("Sub", end, first), 0) for first, end in zip(firsts, ends)
    ]
    count = code.fold("Mul", lengths)
    bookkeeping = Task("pipeline", op.loc, [Charge(op.loc, "step", 1)])
    with code.when(count):
      ids = [code.variable(first) for first in firsts]
      streams = [self._stream(*each) for each in zip(blocks, self._starts(op, ids, blocks))]
      inputs = [stream for stream in streams if not stream.block.output]
      outputs = [stream for stream in streams if stream.block.output]
      for stream in inputs:
        self._move(stream, stream.starts, stream.ready)
      with code.loop(0, count) as step:
        is_last = code.apply("Eq", code.apply("Add", step, 1), count)
        later = self._following(ids, firsts, ends)
        starts = dict(zip(blocks, self._starts(op, later, blocks)))
        moves = {
          s.block: code.select(
            is_last, int(s.block.output), self._differs(op, s, starts[s.block], ids, later)
          )
          for s in streams
        }
        arrivals = [code.variable(stream.ready) for stream in inputs]
        for stream in inputs:
          if not stream.is_single:
            with code.when(moves[stream.block]):
              self._move(stream, starts[stream.block], stream.ready)
        self.run(bookkeeping)
        for arrival, stream in zip(arrivals, inputs):
          self.until(arrival, stream.wait)
        self.region(op.step, ids)
        for stream in outputs:
          before = code.variable(stream.ready)
          with code.when(moves[stream.block]):
            self._move(stream, stream.starts, stream.ready)
          self.until(stream.ready if stream.is_single else before, stream.wait)
        for stream in inputs:
          if stream.is_single:
            with code.when(moves[stream.block]):
              self._move(stream, starts[stream.block], stream.ready)
        held = [x for stream in streams for x in stream.starts]
        code.assign([*held, *ids], [*(x for block in blocks for x in starts[block]), *later])
      for stream in outputs:
        self.until(stream.ready, stream.wait)

  def _following(
    self, ids: Sequence[Register], firsts: Sequence[Operand], ends: Sequence[Operand]
  ) -> list[Operand]:
    """The next position in row-major order."""
    code, found = self.code, list[Operand]()
    carry: Operand = 1
    for index, first, end in reversed(list(zip(ids, firsts, ends))):
      moved = code.apply("Add", index, carry)
      carry = code.apply("Eq", moved, end)
      found.insert(0, code.select(carry, first, moved))
    return found

  def _starts(
    self, op: ops.Grid, ids: Sequence[Operand], blocks: Sequence[ops.Block]
  ) -> list[list[Operand]]:
    flat = iter(self.evaluate(op.step, ids, [x for block in blocks for x in block.starts]))
    return [[next(flat) for _ in block.starts] for block in blocks]

  def _differs(
    self,
    op: ops.Grid,
    stream: _Stream,
    starts: Sequence[Operand],
    ids: Sequence[Operand],
    later: Sequence[Operand],
  ) -> Operand:
    code, block = self.code, stream.block
    pairs = [
      (old, new) for old, new, x in zip(stream.starts, starts, block.starts) if x.known is None
    ]
    differs = code.fold("Either", [code.apply("Ne", *pair) for pair in pairs])
    sources = self.slicer.slice(block.starts)
    axes = [a for a, index in enumerate(op.step.args) if index in sources]
    any_axis = code.fold("Either", [code.apply("Ne", ids[a], later[a]) for a in axes])
    assumption = f"the block of `{block.name}` moves whenever a grid index that it uses does"
    return self.guess(differs, any_axis, assumption, block.loc, block.starts)

  def _stream(self, block: ops.Block, starts: Sequence[Operand]) -> _Stream:
    shape, dtype = block.result.shape, block.result.dtype.numpy
    padding = (
      1
      if block.space is ir.Space.SMEM
      else math.prod(tiles.padded(shape, dtype)) / math.prod(shape)
    )
    if len(shape) < 2 or block.axes[-2][0] != block.source.rank - 2:  # Its rows are squeezed.
      padding = 1
    each = padding * tiles.bits(dtype) / 8
    traffic = Traffic(block.name, round(block.source.size * each), block.output, shape)
    verb = "write" if block.output else "fetch"
    return _Stream(
      block,
      _copy(block, traffic, each, padding),
      Wait(f"the {verb} of `{block.name}`", block.loc),
      block in self._single_buffered,
      [self.code.variable(start) for start in starts],
      self.code.variable(0),
    )

  def _move(self, stream: _Stream, starts: Sequence[Operand], end: Register) -> None:
    """Copies the part of a block that lies inside its array."""
    code, block, sizes = self.code, stream.block, list[Operand]()
    for n, (dim, _) in zip(block.result.shape, block.axes):
      assert dim is not None
      if block.source.shape[dim] % n == 0 and block.padding[dim] == (0, 0):
        sizes.append(n)
      else:
        left = code.apply("Sub", block.source.shape[dim], starts[dim])
        sizes.append(
          self.guess(
            code.apply("Min", left, n),
            n,
            f"no block of `{block.name}` overhangs",
            block.loc,
            block.starts,
          )
        )
    code.assign(
      [end], [self.start(stream.copy, code.fold("Mul", sizes), self.integers.team.device)]
    )


def _copy(op: ir.Op, traffic: Traffic | None, hbm_bytes: float, padding: float) -> Task:
  """`hbm_bytes` is for one of the quantity."""
  if traffic is None:
    return Task("copy", op.loc, [Charge(op.loc, "vmem copy", 1)], track="dma")
  name = f"{'write' if traffic.is_write else 'fetch'} {traffic.name}"
  note = f"the block {list(traffic.block)} of `{traffic.name}`" * (padding > 1)
  charge = Charge(op.loc, "hbm", hbm_bytes, 1 - 1 / padding, note)
  return Task(name, op.loc, [charge], 0, hbm_bytes, traffic, track="dma")
