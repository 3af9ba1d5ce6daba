"""The skeleton of a TPU kernel: its cores, its arithmetic, and its copies near and far."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import ops
from smalti.pallas.profile import kernels, skeleton, tpu_pipeline, tpu_work, transfers
from smalti.pallas.profile.assembly import Operand
from smalti.pallas.profile.tasks import Charge, Task
from smalti.pallas.profile.tpu_chips import Hardware

LINKS = 2  # A device sits on a ring, with a link to either side.


class Compiler(skeleton.Compiler):
  def __init__(self, kernel: kernels.Kernel, hardware: Hardware) -> None:
    super().__init__(kernel.ir, kernel.devices)
    self._single_buffered, self._hardware = kernel.single_buffered, hardware
    self._cores, self._on_sparse_core = hardware.cores, kernel.on_sparse_core
    counter = tpu_work.SparseCoreCounter if kernel.on_sparse_core else tpu_work.Counter
    self._counter = counter(kernel.ir, hardware)
    self.shared.update(hbm=kernel.devices, ici=LINKS * kernel.devices)

  def work(self, straight: Sequence[ir.Op]) -> None:
    if charges := self._counter.charges(straight):
      dots = [op for op in straight if isinstance(op, ops.Dot)]
      flops = sum(2 * op.result.size * op.lhs.shape[-1] for op in dots)
      heaviest = max(charges, key=lambda charge: charge.amount)
      name = "matmul" if dots else "scalars" if heaviest.resource == "scalar" else "vectors"
      self.run(Task(name, heaviest.place, charges, flops))

  def asynchronous(self, op: ops.Async) -> Operand:
    copy = transfers.of(op)
    count = self.bound(op.amount, copy.most_bytes, "the number of bytes copied", op.loc)
    if copy.device is None:
      task = transfers.task(op.loc, copy.traffic, copy.hbm_sides)
      return self.start(task, count, self.integers.team.device)
    charges = [Charge(op.loc, "ici", 1), Charge(op.loc, "hbm", copy.hbm_sides)]
    task = Task("send", op.loc, charges, hbm_bytes=copy.hbm_sides, track="ici")
    return self.start(task, count, self._link(copy.device, op))

  def signal_time(self, op: ops.SemaphoreSignal) -> Operand:
    if transfers.device_of(op.cell) is None:
      return 0
    return self.start(Task("signal", op.loc, [], track="ici"))

  def _link(self, device: ir.Value, op: ir.Op) -> Operand:
    """The one that a copy to `device` leaves by."""
    code, team = self.code, self.integers.team
    ahead = code.apply("Sub", code.apply("Add", self.integers[device], team.devices), team.device)
    is_behind = code.apply("Lt", team.devices // 2, code.apply("Rem", ahead, team.devices))
    is_behind = self.guess(is_behind, 0, "this copy goes to the next device", op.loc, [device])
    return code.apply("Add", code.apply("Mul", team.device, LINKS), is_behind)

  def grid(self, op: ops.Grid) -> None:
    if (
      self._on_sparse_core and op.replayable
    ):  # Its grid is one of cores and subcores, which all run at once.
      names = ["core", "subcore"][: len(op.sizes)]
      with contextlib.ExitStack() as forks:
        each = (self.fork(n.known or 1, name, is_kernels=True) for n, name in zip(op.sizes, names))
        self.region(op.step, list(map(forks.enter_context, each)))
      return
    with self._each_core(op, self.sizes(op)) as (firsts, ends):
      tpu_pipeline.Pipeline(self, op, self._single_buffered, self._hardware).compile(firsts, ends)

  @contextlib.contextmanager
  def _each_core(
    self, op: ops.Grid, sizes: Sequence[Operand]
  ) -> Iterator[tuple[list[Operand], list[Operand]]]:
    """Two cores take halves of the first parallel axis, unless the kernel has placed them."""
    code, firsts, ends = self.code, list[Operand]([0] * len(sizes)), list(sizes)
    parallel = [a for a, claim in enumerate(op.declared) if "parallel" in (claim or "")]
    axis = next((a for a in parallel if sizes[a] != 1), None)
    if axis is None or self.integers.team.is_kernels:
      yield firsts, ends
      return
    with self.fork(self._cores, "core") as core:
      run = code.apply("Div", code.apply("Add", sizes[axis], self._cores - 1), self._cores)
      firsts[axis] = code.apply("Mul", core, run)
      ends[axis] = code.apply("Min", code.apply("Add", firsts[axis], run), sizes[axis])
      yield firsts, ends
