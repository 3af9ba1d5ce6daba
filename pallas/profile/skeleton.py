"""Compiles a kernel's skeleton: its control, copies and waits, with tasks for its arithmetic.

    for(0, %n) ^(%i):  async(4096, written=[%sem]): copy(%buffer, %x);  %y = exp(load(%other))
                       semaphore_wait(%sem, 4096)
becomes
    for i in range(n):  end = start(copy, 4096);  signal(sem, 4096, at=end);  run(exp and load)
                        wait(sem, 4096)

A chip's model subclasses `Compiler`, to say what the tasks are and how a grid runs.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import intervals, ops
from smalti.mosaic.ir.errors import Location
from smalti.pallas.profile import extents, slicing, transfers
from smalti.pallas.profile.assembly import Assembler, Operand, Register
from smalti.pallas.profile.integers import Integers, Team
from smalti.pallas.profile.tasks import Guess, Skeleton, Task, TooLong, Wait

# A bound above this says more about an integer's type than about the kernel.
_PLAUSIBLE = 1 << 20
MAX_STEPS = 1 << 26  # Of a grid.
_QUEUE_DEPTH = 8  # How many of a queue's last operations have their ends remembered.
_TIMED = (ops.Grid, ops.Fork, ops.Async, ops.Drain, ops.RuntimeOp, ops.For, ops.While)


class Compiler(abc.ABC):
  """`code` takes the instructions, and `integers[x]` is the register or number of a scalar."""

  QUEUE = "a queue of asynchronous operations"  # What a report says that a drain waits for.

  def __init__(self, kernel: ir.Kernel, devices: int) -> None:
    self.kernel, self.devices = kernel, devices
    self.code = Assembler()
    self.integers = Integers(self.code)
    self.shared: dict[str, int] = {}  # How many there are of each unit that tasks hold.
    self.slicer = slicing.Slicer(kernel)
    self._needed = self.slicer.slice(x for op in kernel.body.walk() for x in self.steering(op))
    self._tasks: dict[Task, int] = {}
    self._sites: list[Wait | Guess] = []
    self._forks: dict[int, str] = {}
    self._agents = 1
    self._signallers: dict[ir.Value, list[transfers.Transfer]] = collections.defaultdict(list)
    for op in kernel.body.walk():
      if isinstance(op, ops.Async):
        for root in {root for cell in op.signalled for root in memory.roots(cell)}:
          self._signallers[root].append(transfers.of(op))
    self._straight: list[ir.Op] = []  # Those since the last task.
    self._is_timed = True
    self._queues: dict[ir.Value, list[Register]] = collections.defaultdict(list)

  # What a chip's model supplies.

  @abc.abstractmethod
  def work(self, straight: Sequence[ir.Op]) -> None:
    """Calls `run` for operations that have no control among them. There may be none."""

  @abc.abstractmethod
  def asynchronous(self, op: ops.Async) -> Operand:
    """Calls `start`, and returns when `op` ends."""

  @abc.abstractmethod
  def grid(self, op: ops.Grid) -> None:
    """Calls `region(op.step, ids)` in loops over `sizes(op)`, with what goes on around a step."""

  def steering(self, op: ir.Op) -> Iterable[ir.Value]:
    """The values that the skeleton must compute for `op`."""
    return slicing.steering(op)

  def signal_time(self, op: ops.SemaphoreSignal) -> Operand:
    """When a signal arrives. Any time in the past stands for now."""
    return 0

  # What it has to work with.

  def run(self, task: Task, quantity: Operand = 1, instance: Operand = 0) -> None:
    """The agent does `task`, on that instance of each unit that it holds."""
    self.code.emit("Run", 0, quantity, instance, self._tasks.setdefault(task, len(self._tasks)))

  def start(self, task: Task, quantity: Operand = 1, instance: Operand = 0) -> Register:
    """As `run`, but the agent goes on. Returns when the task ends."""
    number = self._tasks.setdefault(task, len(self._tasks))
    return self.code.value("Start", quantity, instance, number)

  def until(self, time: Operand, wait: Wait) -> None:
    self.code.emit("Until", a=time, c=self._site(wait))

  def guess(
    self, x: Operand, otherwise: Operand, assumption: str, place: Location, of: Sequence[ir.Value]
  ) -> Operand:
    """`x`, which follows from the values `of`. If it turns out unknown, the report says so."""
    if all(value.known is not None for value in of):
      return x
    return self.code.value("Guess", x, otherwise, self._site(_Guess(assumption, place, (), of)))

  def bound(self, x: ir.Value, default: int, subject: str, place: Location) -> Operand:
    """A count. If it is unknown it is the most that it can be, or else `default`."""
    most = intervals.of(x)[1]
    assumed = most if most <= _PLAUSIBLE else default
    return self.guess(self.integers[x], assumed, f"{subject} is {assumed:,}", place, [x])

  def sizes(self, op: ops.Grid) -> list[Operand]:
    if math.prod(n.known or 1 for n in op.sizes) > MAX_STEPS:
      raise TooLong(f"has more than {MAX_STEPS:,} steps")
    found = []
    for axis, (size, index) in enumerate(zip(op.sizes, op.step.args)):
      default = size.known or extents.steps_that_fit(index, op.step) or 1
      found.append(self.bound(size, default, f"the size of grid axis {axis}", op.loc))
    return found

  @contextlib.contextmanager
  def fork(
    self, count: int, name: str, *, is_kernels: bool = False, running: Register | None = None
  ) -> Iterator[Operand]:
    """What is compiled meanwhile runs as each of `count` agents, and gets the agent's index.

    Only the first few start, if `running` says how many.
    """
    if count == 1:
      yield 0
      return
    self.flush()
    outer, code = self.integers.team, self.code
    with code.fork(running or count) as member:
      self._forks[code.position] = name
      self._agents = max(self._agents, outer.count * count)
      index = code.apply("Add", code.apply("Mul", outer.index, count), member)
      changes = {"index": index, "count": outer.count * count, "is_kernels": is_kernels}
      self.integers.team = dataclasses.replace(outer, **changes)  # type: ignore[arg-type]
      yield member
      self.flush()
    self.integers.team = outer

  def region(self, region: ir.Region, args: Sequence[Operand] = ()) -> list[Operand]:
    """Compiles `region` here, and returns what it yields."""
    self.integers.scalars.update(zip(region.args, args))
    for op in region.ops:
      self._op(op)
    self.flush()
    return [self.integers[x] for x in region.yields]

  def evaluate(
    self, region: ir.Region, args: Sequence[Operand], values: Sequence[ir.Value]
  ) -> list[Operand]:
    """What these of a region's values would be for other arguments. It takes no time."""
    wanted, chosen = set(values), []
    for op in reversed(region.ops):
      if not wanted.isdisjoint(op.results):
        chosen.append(op)
        wanted.update(op.uses())
    with self._untimed():
      self.region(ir.Region(region.args, chosen[::-1]), args)
    return [self.integers[x] for x in values]

  def flush(self) -> None:
    """Ends a run of straight-line operations."""
    if self._is_timed and self._straight:
      straight, self._straight = self._straight, []
      self.work(straight)

  # The rest.

  def compile(self) -> Skeleton:
    with self.fork(self.devices, "device") as device:
      self.integers.team = Team(device, self.devices, False, device, self.devices)
      self.region(self.kernel.body)
    integers = self.integers
    operands = {op.index: cells for op, cells in integers.operands.items() if op.role == "input"}
    return Skeleton(
      *self.code.finish(),
      cells=integers.cells,
      initial=integers.initial,
      operands=operands,
      tasks=list(self._tasks),
      sites=self._traced_sites(),
      shared=self.shared,
      forks=self._forks,
      devices=self.devices,
      workers=self._agents // self.devices,
    )

  def _traced_sites(self) -> list[Wait | Guess]:
    inputs = [op for op in self.integers.operands if op.role == "input"]
    reached = self.slicer.reached_from({op.index: op.result for op in inputs}, self._needed)

    def traced(site: _Guess) -> Guess:
      operands = sorted({index for x in site.values for index in reached[x]})
      return Guess(site.assumption, site.place, tuple(operands))

    return [traced(site) if isinstance(site, _Guess) else site for site in self._sites]

  def _site(self, site: Wait | Guess) -> int:
    self._sites.append(site)
    return len(self._sites) - 1

  @contextlib.contextmanager
  def _untimed(self) -> Iterator[None]:
    before, self._is_timed = self._is_timed, False
    yield
    self._is_timed = before

  def _op(self, op: ir.Op) -> None:
    if self._is_timed and _takes_control(op):
      self.flush()
      self.control(op)
      return
    if self._is_timed:
      self._straight += op.walk()
    if any(map(self._is_needed, op.walk())):
      with self._untimed():
        self.control(op) if op.regions else self.integers.compile(op)

  def _is_needed(self, op: ir.Op) -> bool:
    if isinstance(op, (ops.Writing, ops.Copy)):
      return not self._needed.isdisjoint(slicing.arrays(op.writes[0]))
    return not self._needed.isdisjoint(op.results)

  def control(self, op: ir.Op) -> None:
    """Compiles an operation that ends straight-line code."""
    code, integers = self.code, self.integers
    match op:
      case ops.If():
        self._if(op)
      case ops.For():
        self._for(op)
      case ops.While():
        self._while(op)
      case ops.Grid():
        self.grid(op)
      case ops.Fork():
        with self.fork(op.count.known or 0, op.member, is_kernels=True) as member:
          self.region(op.body, [member])
      case ops.Async():
        self._async(op)
      case ops.Drain():
        self.until(self._end_before(op), Wait(self.QUEUE, op.loc))
      case ops.SemaphoreSignal():
        code.emit("Signal", self.signal_time(op), integers.address(op.cell), integers[op.amount])
      case ops.SemaphoreWait():
        site, cell = self._site(self.wait(op)), integers.address(op.cell)
        code.emit("Wait", integers[op.decrement], cell, integers[op.at_least], site)
      case ops.SemaphoreRead():
        integers.compile(op)
      case ops.Yield():
        code.emit("Yield")

  def wait(self, op: ops.SemaphoreWait) -> Wait:
    """Names it for the copies that signal its semaphore, if any do."""
    roots = sorted(memory.roots(op.cell), key=lambda root: root.serial)
    copies = [copy for root in roots for copy in self._signallers[root]]
    if any(copy.device for copy in copies):
      return Wait("a copy between devices", op.loc)
    if traffic := tuple(dict.fromkeys(copy.traffic for copy in copies if copy.traffic)):
      return Wait("the " + " or ".join(dict.fromkeys(t.label for t in traffic)), op.loc, traffic)
    return Wait(" or ".join(f"`{memory.buffer(root).name}`" for root in roots), op.loc)

  def _carry(
    self, results: Sequence[ir.Value], inits: Sequence[ir.Value] | None = None
  ) -> Mapping[int, Register]:
    """A variable for each needed scalar that control passes on, by its position."""
    variables = {}
    for i, x in enumerate(results):
      if x in self._needed and not x.rank:
        variables[i] = (
          self.code.variable(self.integers[inits[i]]) if inits else self.code.register()
        )
        self.integers.scalars[x] = variables[i]
    return variables

  def _pass(
    self, region: ir.Region, carry: Mapping[int, Register], first: Sequence[Operand] = ()
  ) -> None:
    """Runs `region` on `first` and the carry, and leaves what it yields in the carry."""
    if region.args:
      self.integers.scalars.update({region.args[len(first) + i]: x for i, x in carry.items()})
    yields = self.region(region, first)
    self.code.assign(carry.values(), [yields[i] for i in carry])

  def _if(self, op: ops.If) -> None:
    is_then_longer = _weight(op.then) >= _weight(op.otherwise)
    assumption = "the longer side of this branch is taken"
    condition = self.guess(
      self.integers[op.condition], int(is_then_longer), assumption, op.loc, [op.condition]
    )
    carry = self._carry(op.results)
    if carry or op.otherwise.ops:
      self.code.branch(
        condition, lambda: self._pass(op.then, carry), lambda: self._pass(op.otherwise, carry)
      )
    else:
      with self.code.when(condition):
        self.region(op.then)

  def _for(self, op: ops.For) -> None:
    start = self.guess(self.integers[op.start], 0, "this loop starts at 0", op.loc, [op.start])
    default = op.stop.known or extents.steps_that_fit(op.counter, op.body) or 1
    stop = self.bound(op.stop, default, "the end of this loop", op.loc)
    carry = self._carry(op.results, op.inits)
    with self.code.loop(start, stop) as index:
      self._pass(op.body, carry, [index])

  def _while(self, op: ops.While) -> None:
    carry, trips = self._carry(op.results, op.inits), self.code.variable(0)
    assumed = extents.trips_that_fit(op) or 1

    def test() -> Operand:
      self.integers.scalars.update({op.test.args[i]: x for i, x in carry.items()})
      (goes_on,) = self.region(op.test)
      assumption = f"this loop runs {'once' if assumed == 1 else f'{assumed:,} times'}"
      otherwise = self.code.apply("Lt", trips, assumed)
      return self.guess(goes_on, otherwise, assumption, op.loc, op.test.yields)

    with self.code.repeat(test):
      self._pass(op.body, carry)
      self.code.emit("Add", trips, trips, 1)

  def _queue(self, queue: ir.Value) -> list[Register]:
    """When the last operations of a queue end, the latest first. At first all are long past."""
    ends = self._queues[queue]
    ends += [self.code.register(0) for _ in range(_QUEUE_DEPTH - len(ends))]
    return ends

  def _end_before(self, op: ops.Drain) -> Operand:
    """That of the latest operation which may not be left in flight."""
    ends, left = self._queue(op.queue), self.integers[op.count]
    if isinstance(left, int):
      return ends[left] if 0 <= left < len(ends) else 0
    found: Operand = 0
    for count, end in enumerate(ends):
      found = self.code.select(self.code.apply("Eq", left, count), end, found)
    return found

  def _async(self, op: ops.Async) -> None:
    with self._untimed():
      self.region(op.accesses)
    code, end = self.code, self.asynchronous(op)
    if op.queue:
      ends = self._queue(op.queue)
      end = code.apply("Max", end, ends[0])
      for later, earlier in reversed(list(zip([end, *ends], ends))):
        code.emit("Move", earlier, later)
    for cell in op.signalled:
      code.emit("Signal", end, self.integers.address(cell), self.integers[op.amount])


@dataclasses.dataclass(frozen=True, eq=False)
class _Guess(Guess):
  """One whose operands are yet to be traced."""

  values: Sequence[ir.Value]


def _takes_control(op: ir.Op) -> bool:
  """A branch over scalars alone is predicated, and so does not end straight-line code."""
  if isinstance(op, ops.If):
    return any(isinstance(inner, _TIMED) or _size(inner) > 1 for inner in op.walk())
  return isinstance(op, _TIMED)


def _size(op: ir.Op) -> int:
  return max((x.size for x in (*op.operands, *op.results) if x.is_array), default=1)


def _weight(region: ir.Region) -> int:
  """A rough measure of time, to compare the two sides of a branch."""
  return sum(_PLAUSIBLE if isinstance(op, _TIMED) else _size(op) for op in region.walk())
