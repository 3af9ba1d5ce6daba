"""The operations of the tile IR: what each means, holds and touches, and what it must look like.

`ir.Op` says how a class declares these. `mosaic/cpu/ops.py` has those that only the CPU's passes
make. Indices and sizes are i64 scalars, and a semaphore is a *cell*: a scalar i64 ref.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from smalti.mosaic.ir import dtypes, elementwise
from smalti.mosaic.ir.core import Axes, Op, Region, Space, Stage, Tile, Type, Value
from smalti.mosaic.ir.fills import Fill

if TYPE_CHECKING:
  from smalti.mosaic.layout import Layout

REDUCTIONS = ("add", "mul", "min", "max", "and", "or", "xor")


def _types(values: Sequence[Value]) -> list[Type]:
  return [v.type for v in values]


def are_indices(values: Sequence[Value], count: int | None = None) -> bool:
  return count in (None, len(values)) and all(is_tile(v, (), dtypes.I64) for v in values)


def is_tile(value: Value, shape: Sequence[int], dtype: dtypes.DType) -> bool:
  return not value.is_ref and value.dtype is dtype and value.shape == tuple(shape)


def is_reduction(kind: str, dims: Sequence[int], x: Value, result: Value) -> bool:
  kept = tuple(n for d, n in enumerate(x.shape) if d not in dims)
  return kind in REDUCTIONS and (result.shape, result.dtype) == (kept, x.dtype)


def _is_cell(ref: Value) -> bool:
  return ref.is_ref and ref.dtype is dtypes.I64 and not ref.shape


# Families.


class Derived(Op):
  """Makes a ref or a tile of another."""

  source: Value

  @property
  def position(self) -> Sequence[Value]:
    """The scalars that say where the result lies, given the source."""
    return ()


class Window(Derived):
  """The part of `source` that begins at `starts` and walks `axes`."""

  starts: Sequence[Value]
  axes: Axes

  @property
  def position(self) -> Sequence[Value]:
    return self.starts

  def is_well_formed(self) -> bool:
    source, result = self.source, self.result
    return (
      (source.is_ref, source.dtype) == (result.is_ref, result.dtype)
      and are_indices(self.starts, source.rank)
      and len(self.axes) == result.rank
      and all(dim is None or 0 <= dim < source.rank for dim, _ in self.axes)
    )


class Reporting(Op):
  """May fail the call with `message`, in which each `{}` takes the next of `values`."""

  _: dataclasses.KW_ONLY
  message: str = ""
  values: Sequence[Value] = ()
  hint: str = ""  # What to do about it. It goes after the kernel, line and grid position.


# Memory.


class Buffer(Op):
  """Makes a root: a ref to memory of its own, which is dense unless it has `strides`."""

  is_unique = True

  _: dataclasses.KW_ONLY
  name: str = ""
  space: Space = Space.TEMP
  strides: tuple[int, ...] | None = None
  number: int | None = None  # What the sanitizer's runtime knows it by.

  def is_well_formed(self) -> bool:
    return self.result.is_ref and isinstance(self.space, Space)


@dataclasses.dataclass(frozen=True)
class Shard:
  """Says that an array is one device's part of a larger one. Only messages heed it."""

  whole: tuple[int, ...]  # The shape of that.
  offsets: int  # The index of the operand that holds this device's offsets, in blocks.
  starts: tuple[tuple[int, int, int], ...]  # Each a dimension, its offset's number, and its block.


class Operand(Buffer, mnemonic="operand"):
  """A buffer of the call."""

  index: int
  role: Literal["input", "output"] = "input"
  aliased: bool = False  # An input that is an output too.
  filled_last: bool = False  # An output whose unwritten elements get the `fill` as the call ends.

  @property
  def has_side_effect(self) -> bool:  # type: ignore[override]
    return self.filled_last

  shard: Shard | None = None


class Alloc(Buffer, mnemonic="alloc"):
  """New memory, which lasts until the end of its region."""

  fill: Fill | None = None  # What it holds at first, if not the kernel's `fill`.
  outlives_call: bool = False  # A semaphore whose count the next kernel gets.
  # On a GPU:
  chip_bytes: int | None = None
  tiled: bool = False
  accumulator: bool = False
  period: int = 0  # Of barriers: the count that each phase takes.
  offset: int | None = None  # In the arena, once it is allocated.


class Table(Buffer, mnemonic="table"):
  """Read-only bytes."""

  is_unique = False

  data: bytes
  space: Space = dataclasses.field(default=Space.CONSTANT, kw_only=True)


class Contents(enum.StrEnum):
  """What a block holds when a step begins."""

  FETCHED = "fetched"  # A copy of its window, made when the block last moved.
  REFETCHED = "refetched"  # A copy made now. The array keeps what was written to its padding.
  IN_PLACE = "in_place"  # It is the window itself, and no copy.
  UNDEFINED = "undefined"  # Its `fill` once it has moved, and then what steps have written.
  PREVIOUS = "previous"  # Its `fill` at the first step, and then what steps have written anywhere.


class Block(Window, Buffer, mnemonic="block"):
  """This grid step's window of the array `source`."""

  last_stage = Stage.GRID
  has_side_effect = True

  output: bool  # Whether what is written to it reaches the array.
  padding: tuple[tuple[int, int], ...]  # How far before and after the array it may start.
  fill: float = 0  # What it holds where it overhangs, or is not fetched.
  contents: Contents = Contents.FETCHED

  @property
  def is_fetched(self) -> bool:
    """Whether it starts from what its array holds."""
    return self.contents not in (Contents.UNDEFINED, Contents.PREVIOUS)


class Discard(Op, mnemonic="discard"):
  """Makes the allocation `ref` as it was when new. It comes before all that uses it again."""

  last_stage = Stage.GRID
  has_side_effect = True

  ref: Value

  def is_well_formed(self) -> bool:
    return self.ref.made_by(Alloc) is not None


class View(Window, mnemonic="view"):
  """A window of a ref, which need not lie inside it."""


class Regroup(Derived, mnemonic="regroup"):
  """A reshape of a ref that merges dimensions as the strides allow, or retypes a dense one."""

  def is_well_formed(self) -> bool:
    return len({x.size * x.dtype.itemsize for x in (self.source, self.result)}) == 1


class Reinterpret(Derived, mnemonic="reinterpret"):
  """The bytes of a ref as other elements, all of which lie inside it."""

  strides: tuple[int, ...] | None = None

  def is_well_formed(self) -> bool:
    return self.source.is_ref and self.result.is_ref


class Choose(Op, mnemonic="choose"):
  """One of two refs."""

  condition: Value
  if_true: Value
  if_false: Value

  def is_well_formed(self) -> bool:
    return self.if_true.type == self.if_false.type == self.result.type


class Peer(Derived):
  """The same ref as `source`, on another core or device."""

  def is_well_formed(self) -> bool:
    return self.source.type == self.result.type and are_indices(self.position)


class MemberRef(Peer, mnemonic="member_ref"):
  """`source` in the member that is `distance` further on in the fork that allocates it, if any."""

  distance: Value
  depth: int = 0  # Or else in the fork that lies this many further out.
  frame_bytes: int = 0  # Between neighbouring members, once they are allocated.

  @property
  def position(self) -> Sequence[Value]:
    return (self.distance,)


class RemoteRef(Peer, Reporting, mnemonic="remote_ref"):
  """`source` on the device with this logical id."""

  orders_steps = "it reaches another device"

  device: Value

  @property
  def position(self) -> Sequence[Value]:
    return (self.device,)


# Tiles.


class Constant(Op, mnemonic="constant"):
  """A scalar."""

  value: Any

  def is_well_formed(self) -> bool:
    return self.result.rank == 0


class Elementwise(Op, mnemonic="elementwise"):
  """One of `elementwise.OPS`, on operands of one shape."""

  kind: str
  args: Sequence[Value]

  @property
  def cost(self) -> int:
    return elementwise.OPS[self.kind].cost

  def is_well_formed(self) -> bool:
    complaint = elementwise.check(self.kind, [x.dtype for x in self.args], self.result.dtype)
    shape = self.result.shape
    return complaint is None and all(x.shape == shape and not x.is_ref for x in self.args)


class TileOp(Op):
  """Moves or combines the elements of tiles, and so is gone once only scalars are left."""

  last_stage = Stage.TILES


class Iota(TileOp, mnemonic="iota"):
  """Each element's index along `dim`."""

  dim: int

  def is_well_formed(self) -> bool:
    return self.dim < self.result.rank and self.result.dtype.is_integer


class Broadcast(Derived, TileOp, mnemonic="broadcast"):
  """Dimension i of `source` becomes dims[i]."""

  dims: tuple[int, ...]
  layout: Layout | None = None  # Of the result, which the source's does not determine.

  def is_well_formed(self) -> bool:
    sizes = zip(self.source.shape, self.dims, strict=True)
    return all(n in (1, self.result.shape[d]) for n, d in sizes)


class Transpose(Derived, TileOp, mnemonic="transpose"):
  """Dimension i is order[i] of `source`."""

  order: tuple[int, ...]

  def is_well_formed(self) -> bool:
    return self.result.shape == tuple(self.source.shape[d] for d in self.order)


class Slice(Window, TileOp, mnemonic="slice"):
  """A window of a tile, which lies inside it."""


class Reshape(Derived, TileOp, mnemonic="reshape"):
  """The same elements in row-major order."""

  def is_well_formed(self) -> bool:
    return (self.source.size, self.source.dtype) == (self.result.size, self.result.dtype)


class Concatenate(TileOp, mnemonic="concatenate"):
  """The pieces one after another along `dim`."""

  pieces: Sequence[Value]
  dim: int

  def is_well_formed(self) -> bool:
    d, shape = self.dim, self.result.shape
    shapes = [(*shape[:d], x.shape[d], *shape[d + 1 :]) for x in self.pieces]
    fit = all(is_tile(x, own, self.result.dtype) for x, own in zip(self.pieces, shapes))
    return fit and sum(own[d] for own in shapes) == shape[d]


class Reduce(Derived, TileOp, mnemonic="reduce"):
  """Combines the elements along `dims` by one of `REDUCTIONS`."""

  kind: str
  dims: tuple[int, ...]

  def is_well_formed(self) -> bool:
    return is_reduction(self.kind, self.dims, self.source, self.result)


class Dot(TileOp, mnemonic="dot"):
  """lhs[..., m, k] times rhs[..., k, n], accumulated in the result's type."""

  lhs: Value
  rhs: Value
  unit: str = ""  # The GPU instruction that the kernel asked for.
  passes: int = 1  # How many products of narrower parts a chip makes of it. Only timing sets it.

  def is_well_formed(self) -> bool:
    (*batch, m, k), n = self.lhs.shape, self.rhs.shape[-1]
    return self.rhs.shape == (*batch, k, n) and self.result.shape == (*batch, m, n)


class Annotate(Derived, TileOp, mnemonic="annotate"):
  """`source`, with a claim about it that changes no result."""

  multiple_of: tuple[int, ...] = ()
  layout: Layout | None = None  # A cast to this layout.
  in_memory: bool = False  # An operand that a tensor core reads from memory, not from registers.

  def is_well_formed(self) -> bool:
    return self.source.type == self.result.type


# Accesses.


class Access(Op):
  """Reads or writes elements of `ref`."""

  ref: Value
  _: dataclasses.KW_ONLY
  atomic: bool = False  # It does not race with other atomic accesses.


class OutOfRange(enum.StrEnum):
  """What becomes of a read that is out of range. Such a write always fails the call."""

  FILL = "fill"  # Those elements are the kernel's `fill`, as for a load.
  FAIL = "fail"  # It fails the call, as for the source of a copy.


class Reading(Access):
  """Gives what `ref` holds now."""

  _: dataclasses.KW_ONLY
  out_of_range: OutOfRange = OutOfRange.FILL
  masked: bool = False  # The chip reads only the elements that the select of its result keeps.

  @property
  def reads(self) -> Sequence[Value]:
    return (self.ref,)


class Writing(Access):
  """Puts `value` in `ref`, where `mask` is set or there is none."""

  value: Value
  mask: Value | None = None

  @property
  def writes(self) -> Sequence[Value]:
    return (self.ref,)

  def is_well_formed(self) -> bool:
    masked = self.mask is None or is_tile(self.mask, self.value.shape, dtypes.BOOL)
    return self.ref.is_ref and self.value.dtype is self.ref.dtype and masked


def _addresses(ref: Value, indices: Sequence[Value], x: Value) -> bool:
  fit = all(i.shape == x.shape and i.dtype.is_integer for i in indices)
  return ref.is_ref and x.dtype is ref.dtype and len(indices) == ref.rank and fit


class Load(Reading, mnemonic="load"):
  """All of `ref`."""

  indices: ClassVar[Sequence[Value]] = ()

  def is_well_formed(self) -> bool:
    return self.ref.is_ref and is_tile(self.result, self.ref.shape, self.ref.dtype)


class Gather(Reading, mnemonic="gather"):
  """The elements of `ref` at `indices`, of which there is one for each dimension."""

  indices: Sequence[Value]

  def is_well_formed(self) -> bool:
    return _addresses(self.ref, self.indices, self.result)


class Store(Writing, mnemonic="store"):
  """To all of `ref`."""

  indices: ClassVar[Sequence[Value]] = ()

  def is_well_formed(self) -> bool:
    return super().is_well_formed() and is_tile(self.value, self.ref.shape, self.ref.dtype)


class Scatter(Writing, mnemonic="scatter"):
  """To the elements of `ref` at `indices`, in row-major order. It always has a mask."""

  mask: Value = dataclasses.field()
  indices: Sequence[Value]

  def is_well_formed(self) -> bool:
    return super().is_well_formed() and _addresses(self.ref, self.indices, self.value)


class Copy(Op, mnemonic="copy"):
  """Copies the bits of the first `sizes` elements along each dimension."""

  dst: Value
  src: Value
  sizes: Sequence[Value]
  asynchronous: bool = False  # It was, as the kernel wrote it.
  queued: bool = False  # Another thread may do it later.

  @property
  def reads(self) -> Sequence[Value]:
    return (self.src,)

  @property
  def writes(self) -> Sequence[Value]:
    return (self.dst,)

  def is_well_formed(self) -> bool:
    dst, src = self.dst, self.src
    return (
      dst.dtype.bits == src.dtype.bits
      and are_indices(self.sizes, dst.rank)
      and dst.rank == src.rank
    )


# Control.


class If(Op, mnemonic="if"):
  """Gives what the region that runs yields."""

  condition: Value
  then: Region
  otherwise: Region

  def is_well_formed(self) -> bool:
    agree = _types(self.then.yields) == _types(self.otherwise.yields) == _types(self.results)
    return is_tile(self.condition, (), dtypes.BOOL) and agree


class For(Op, mnemonic="for"):
  """Runs `body(i, *carried)` for each i from `start` to below `stop`."""

  repeats = True

  start: Value
  stop: Value
  inits: Sequence[Value]
  body: Region
  declared_parallel: bool = False  # The kernel claims that no step touches what another writes.

  @property
  def counter(self) -> Value:
    return self.body.args[0]

  def is_well_formed(self) -> bool:
    lists = self.inits, self.body.args[1:], self.body.yields
    agree = all(_types(values) == _types(self.results) for values in lists)
    return are_indices([self.start, self.stop, self.counter]) and agree


class While(Op, mnemonic="while"):
  """Runs `body(*carried)` while `test(*carried)`. It may spin until another member has written."""

  has_side_effect = synchronizes = repeats = True

  inits: Sequence[Value]
  test: Region
  body: Region

  def is_well_formed(self) -> bool:
    lists = self.inits, self.test.args, self.body.args, self.body.yields
    agree = all(_types(values) == _types(self.results) for values in lists)
    return agree and _types(self.test.yields) == [Tile((), dtypes.BOOL)]


class Grid(Op, mnemonic="grid"):
  """Runs `step(*ids)` at each position, in row-major order unless it is `unordered`."""

  last_stage = Stage.GRID
  repeats = True

  sizes: Sequence[Value]
  step: Region
  unordered: bool = False  # The kernel may count on no order.
  declared: tuple[str | None, ...] = ()  # What the kernel claims of each axis, if anything.
  # Whether steps that may write the same place are worth trying side by side, and running again in
  # order if they did. `logged` has the arrays for which that is done.
  replayable: bool = False
  logged: Sequence[Value] = ()
  # What `schedule_grid` has proved of each axis.
  independent: tuple[bool, ...] = ()
  ordered_because: tuple[str | None, ...] = ()
  # If it is part of a larger grid, where it starts in that. Messages give positions in the whole.
  starts: Sequence[Value] = ()

  def is_well_formed(self) -> bool:
    return are_indices([*self.sizes, *self.starts]) and are_indices(self.step.args, len(self.sizes))


class Fork(Op, mnemonic="fork"):
  """Runs `body(i)` as each of `count` members, which may wait on each other."""

  synchronizes = repeats = True

  count: Value
  body: Region
  member: str = "core"  # What messages call one.
  is_grid_axis: bool = False  # Whether messages give the member as a part of the grid position.
  # In the arena, once the members' frames are allocated.
  offset: int | None = None
  frame_bytes: int = 0

  def is_well_formed(self) -> bool:
    return are_indices([self.count, *self.body.args], 2) and self.count.known is not None


class Check(Reporting, mnemonic="check"):
  """Fails the call unless `condition` holds."""

  has_side_effect = True

  condition: Value

  def is_well_formed(self) -> bool:
    return is_tile(self.condition, (), dtypes.BOOL)


# Synchronisation, and all else that takes the runtime.


class Async(Op, mnemonic="async"):
  """One copy or tensor-core instruction, whose `accesses` are in flight until it is waited for.

  It adds `amount` to the cell `read` once it has read its source, and to the cells `written` once
  it has written its destination. The operations of one `queue` end in order.
  """

  last_stage = Stage.GRID
  has_side_effect = synchronizes = True

  amount: Value
  accesses: Region
  read: Value | None = None
  written: Sequence[Value] = ()
  queue: Value | None = None

  @property
  def signalled(self) -> list[Value]:
    return [*filter(None, [self.read]), *self.written]

  @property
  def writes(self) -> Sequence[Value]:
    return [*filter(None, [self.queue]), *self.signalled]

  def is_well_formed(self) -> bool:
    return are_indices([self.amount]) and all(map(_is_cell, self.writes))


class Drain(Op, mnemonic="drain"):
  """Waits until at most `count` of the queue's operations are in flight."""

  last_stage = Stage.GRID
  has_side_effect = True

  queue: Value
  count: Value

  def is_well_formed(self) -> bool:
    return _is_cell(self.queue) and are_indices([self.count])


class Free(Op, mnemonic="free"):
  """On the chip, something else may take the memory of `ref` from here on."""

  last_stage = Stage.GRID
  has_side_effect = True

  ref: Value
  cause: str  # What messages call it, such as 'the end of a `run_scoped`'.

  def is_well_formed(self) -> bool:
    return self.ref.is_ref


class RuntimeOp(Op):
  """Is carried out by the runtime, and becomes a call of it at the last stage."""

  last_stage = Stage.NESTS
  has_side_effect = synchronizes = True


class SemaphoreOp(RuntimeOp):
  """Acts on the semaphore or barrier `cell`."""

  cell: Value

  @property
  def reads(self) -> Sequence[Value]:
    return (self.cell,)

  @property
  def writes(self) -> Sequence[Value]:
    return (self.cell,)

  def is_well_formed(self) -> bool:
    counts = [x for x in self.operands if x is not self.cell]
    return _is_cell(self.cell) and are_indices([*counts, *self.results])


class SemaphoreSignal(SemaphoreOp, mnemonic="semaphore_signal"):
  """Adds `amount` to the cell."""

  amount: Value


class SemaphoreWait(SemaphoreOp, Reporting, mnemonic="semaphore_wait"):
  """Waits until the cell holds `at_least`, and takes `decrement` from it.

  The message says who waits on what, for the report of a deadlock.
  """

  at_least: Value
  decrement: Value


class SemaphoreRead(SemaphoreOp, mnemonic="semaphore_read"):
  """What the cell holds."""


class BindBarrier(SemaphoreOp, mnemonic="bind_barrier"):
  """Makes the cell a core's barrier semaphore, whose count passes from one kernel to the next."""

  collective_id: Value
  core: Value


class DeviceBarrier(RuntimeOp, mnemonic="device_barrier"):
  """Waits until every device of a collective call has passed as many."""


class Lockstep(RuntimeOp, mnemonic="lockstep"):
  """Waits until every other device is at one too, is blocked, or has ended."""


class Yield(RuntimeOp, mnemonic="yield_thread"):
  """Lets the other members run."""


class Print(RuntimeOp, mnemonic="print"):
  """Prints `text`, which is a format as `runtime/abi.h` describes."""

  orders_steps = "it prints"

  text: str
  values: Sequence[Value]

  def is_well_formed(self) -> bool:
    return not any(x.rank for x in self.values)


class SendToHost(RuntimeOp, mnemonic="send_to_host"):
  """Adds the bytes of `ref`, a whole allocation, to the arguments of the next `CallHost`."""

  ref: Value

  @property
  def reads(self) -> Sequence[Value]:
    return (self.ref,)

  def is_well_formed(self) -> bool:
    return self.ref.made_by(Alloc) is not None


class CallHost(RuntimeOp, Reporting, mnemonic="call_host"):
  """Runs the Python function that has this index among the call's. It fails if that raises."""

  orders_steps = "it calls Python"

  index: int


class ReceiveFromHost(RuntimeOp, mnemonic="receive_from_host"):
  """Fills `ref`, a whole allocation, with the next bytes of the last `CallHost`'s results."""

  ref: Value

  @property
  def writes(self) -> Sequence[Value]:
    return (self.ref,)

  def is_well_formed(self) -> bool:
    return self.ref.made_by(Alloc) is not None


class NoteOrigin(RuntimeOp, Reporting, mnemonic="note_origin"):
  """Logs the message as where the invalid values of a tile were made, and gives their number.

  `shape` is a table of the tile's sizes. The element `i`, in row-major order, has the number minus
  `i`. Numbers are positive, and those that are given later are lower.
  """

  orders_steps = "it traces invalid values"

  shape: Value


class ReportOrigin(RuntimeOp, Reporting, mnemonic="report_origin"):
  """Fails the call with the message, and with where the element of this number was made."""

  number: Value


class Probe(Reporting, mnemonic="probe"):
  """A call of the sanitizer, which may fail. A ref among the arguments stands for its address."""

  has_side_effect = True

  function: str  # One of `runtime/sanitizer/probes.h`, less the prefix that they share.
  arguments: Sequence[Value]

  def is_well_formed(self) -> bool:
    return not any(x.is_array for x in self.arguments)


class ProbeBuffer(Probe, Buffer, mnemonic="probe_buffer"):
  """A probe that gives a ref to the sanitizer's own memory."""


def computing(x: Value, *kinds: str) -> Elementwise | None:
  """The operation that makes `x`, if it is an elementwise one of these kinds."""
  return x.op if isinstance(x.op, Elementwise) and x.op.kind in kinds else None


def escape(text: str) -> str:
  """`text` as it must stand in a message to come out unchanged."""
  return text.replace("{", "{{").replace("}", "}}")


def identity(kind: str, dtype: dtypes.DType) -> float:
  """The result of reducing nothing."""
  if kind in ("add", "or", "xor"):
    return 0
  if kind == "mul":
    return 1
  if kind == "and":
    return -1 if dtype.kind == "int" else dtype.limits[1]
  low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
  return low if kind == "max" else high
