"""The tile IR: SSA values, and operations with nested regions. `ops.py` lists the operations."""

from __future__ import annotations

import builtins
import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar, dataclass_transform

from smalti.mosaic.ir import errors
from smalti.mosaic.ir.checks import Checks
from smalti.mosaic.ir.dtypes import DType
from smalti.mosaic.ir.fills import Fill

Shape = tuple[int, ...]
# Dimension i of a window walks `step` along `dim` of its source, where axes[i] = (dim, step).
Axes = tuple[tuple[int | None, int], ...]
_SomeOp = TypeVar("_SomeOp", bound="Op")


class Stage(enum.IntEnum):
  """How far a kernel has been lowered. Each operation is legal in a range of stages."""

  GRID = 0  # As a chip would see it: a grid, its blocks, and asynchronous copies.
  TILES = 1  # Tasks and loops in place of the grid, and views or buffers in place of blocks.
  NESTS = 2  # No tile but scalars: loop nests and matmuls work on memory.
  RUNTIME = 3  # Calls of the runtime in place of synchronisation.


class Space(enum.StrEnum):
  """Where on the chip a buffer would be."""

  DEFAULT = "default"  # Wherever the backend keeps blocks.
  ANY = "any"
  DEVICE = "device"
  HOST = "host"
  HBM = "hbm"
  VMEM = "vmem"
  VMEM_SHARED = "vmem_shared"
  CMEM = "cmem"
  SMEM = "smem"
  INDEX = "index"  # Prefetched scalars.
  KEY = "key"  # The keys of random numbers.
  ERROR = "error"  # The errors of `checkify`.
  GMEM = "gmem"
  TMEM = "tmem"
  REGS = "regs"  # A GPU's registers.
  MXU = "mxu"  # The accumulators of a TPU's matrix unit.
  STATE = "state"  # A core's hidden state, such as that of its random numbers.
  SEMAPHORE = "semaphore"  # Zero when the call starts.
  BARRIER = "barrier"  # Zeroed by a store. It only counts up: its waits take nothing from it.
  CONSTANT = "constant"
  TEMP = "temp"  # The compiler's own: never shared, and never accessed out of range.


@dataclasses.dataclass(frozen=True, slots=True)
class Tile:
  """An immutable array. A scalar is a tile of rank 0."""

  shape: Shape
  dtype: DType

  def __str__(self) -> str:
    return f"{self.dtype}[{','.join(map(str, self.shape))}]" if self.shape else str(self.dtype)


@dataclasses.dataclass(frozen=True, slots=True)
class Ref:
  """A strided view of memory."""

  shape: Shape
  dtype: DType

  def __str__(self) -> str:
    return f"ref<{Tile(self.shape, self.dtype)}>"


Type = Tile | Ref


@dataclasses.dataclass(eq=False, slots=True)
class Value:
  """The result of `op`, or a region's argument where `op` is None."""

  type: Type
  op: Op | None = dataclasses.field(default=None, repr=False)
  # What is known of an integer or boolean: every element lies in this closed interval.
  bounds: tuple[int, int] | None = None
  serial: int = dataclasses.field(default_factory=itertools.count().__next__)  # For sorting.

  @property
  def shape(self) -> Shape:
    return self.type.shape

  @property
  def dtype(self) -> DType:
    return self.type.dtype

  @property
  def rank(self) -> int:
    return len(self.type.shape)

  @property
  def size(self) -> int:
    return math.prod(self.type.shape)

  @property
  def is_ref(self) -> bool:
    return isinstance(self.type, Ref)

  @property
  def is_array(self) -> bool:
    """Whether this is a tile other than a scalar."""
    return isinstance(self.type, Tile) and bool(self.type.shape)

  @property
  def known(self) -> int | None:
    """The integer that every element is known to equal."""
    return self.bounds[0] if self.bounds and self.bounds[0] == self.bounds[1] else None

  def made_by(self, *kinds: builtins.type[_SomeOp]) -> _SomeOp | None:
    return self.op if isinstance(self.op, kinds) else None


@dataclasses.dataclass(eq=False, slots=True)
class Region:
  """A straight list of operations. It may use any value of the regions around it."""

  args: list[Value] = dataclasses.field(default_factory=list)
  ops: list[Op] = dataclasses.field(default_factory=list)
  yields: list[Value] = dataclasses.field(default_factory=list)

  def walk(self) -> Iterator[Op]:
    """Every operation in program order, each before those nested in it."""
    for op in self.ops:
      yield op
      for region in op.regions:
        yield from region.walk()

  def regions(self) -> list[Region]:
    """This region and every one nested in it, each before its own."""
    return [self, *(region for op in self.walk() for region in op.regions)]

  def uses(self) -> Iterator[Value]:
    """Every operand and yielded value, nested ones too, once for each use."""
    for op in self.ops:
      yield from op.uses() if op.regions else op.operands
    yield from self.yields

  def captures(self) -> list[Value]:
    """The values from outside that the region uses."""
    inside = set(self.args)
    for op in self.walk():
      inside.update(op.results, *(region.args for region in op.regions))
    return [v for v in dict.fromkeys(self.uses()) if v not in inside]


# How a field of each type is spliced into the tuple of all operands.
_OPERAND_FORMS = {
  "Value": "op.{0}",
  "Value | None": "*((op.{0},) if op.{0} else ())",
  "Sequence[Value]": "*op.{0}",
}


@functools.cache
def _getter(*parts: str) -> property:
  """Generated, as a dataclass's methods are, since every pass asks each operation for these."""
  return property(eval(f"lambda op: ({''.join(part + ', ' for part in parts)})"))


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
class Op:
  """An operation. Each subclass is a dataclass, and its fields are all that it holds.

  A field is an operand if its type is written `Value`, `Value | None` or `Sequence[Value]`, a
  region if `Region`, and an attribute otherwise. The builder sets `loc` and `results`.
  """

  mnemonic: str = ""
  first_stage: ClassVar[Stage] = Stage.GRID
  last_stage: ClassVar[Stage] = Stage.RUNTIME

  # Effects, beside `reads` and `writes`.
  has_side_effect: ClassVar[bool] = False  # It acts beyond memory, so it stays even if unused.
  synchronizes: ClassVar[bool] = False  # Others may read or write shared memory while it runs.
  repeats: ClassVar[bool] = False  # Its regions may run many times.
  is_unique: ClassVar[bool] = False  # Two alike are still different things.
  is_outlined: ClassVar[bool] = False  # Its region is compiled apart, with constants of its own.
  orders_steps: ClassVar[str] = ""  # Why a grid around it must run in order, if it must.

  operand_fields: ClassVar[tuple[dataclasses.Field[Any], ...]]
  attribute_fields: ClassVar[tuple[dataclasses.Field[Any], ...]]
  __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

  loc: errors.Location = errors.UNKNOWN
  results: Sequence[Value] = ()

  def __init_subclass__(cls, mnemonic: str = "") -> None:
    """A class with no mnemonic is a family of operations."""
    fields = sorted(
      dataclasses.fields(dataclasses.dataclass(cls, eq=False, repr=False)),  # type: ignore[call-overload]
      key=lambda field: bool(field.kw_only),
    )
    cls.mnemonic = mnemonic
    cls.operand_fields = tuple(f for f in fields if f.type in _OPERAND_FORMS)
    cls.attribute_fields = tuple(f for f in fields if f.type not in (*_OPERAND_FORMS, "Region"))
    views = {
      "operands": [_OPERAND_FORMS[str(f.type)].format(f.name) for f in cls.operand_fields],
      "regions": [f"op.{f.name}" for f in fields if f.type == "Region"],
      "attributes": [f"op.{f.name}" for f in cls.attribute_fields],
    }
    for name, parts in views.items() if mnemonic else ():
      setattr(cls, name, _getter(*parts) if parts else ())

  # The fields of each sort, in order, for code that treats all operations alike.
  operands: tuple[Value, ...]
  regions: tuple[Region, ...]
  attributes: tuple[Any, ...]

  @property
  def reads(self) -> Sequence[Value]:
    """The refs whose memory it reads, apart from what its regions do."""
    return ()

  @property
  def writes(self) -> Sequence[Value]:
    return ()

  def is_well_formed(self) -> bool:
    """Whether the types of its operands, results and regions fit together."""
    return True

  def may_stand_in(self, owner: Op | None) -> bool:
    """Whether it is legal in a region of `owner`, or at the top of the kernel for None."""
    return True

  @property
  def result(self) -> Value:
    (result,) = self.results
    return result

  def map_operands(self, function: Callable[[Value], Value]) -> None:
    for field in self.operand_fields:
      if isinstance(held := getattr(self, field.name), Value):
        setattr(self, field.name, function(held))
      elif held:
        setattr(self, field.name, [function(x) for x in held])

  def replace_operands(self, replaced: Mapping[Value, Value]) -> None:
    if replaced and not replaced.keys().isdisjoint(self.operands):
      self.map_operands(lambda x: replaced.get(x, x))

  def walk(self) -> Iterator[Op]:
    yield self
    for region in self.regions:
      yield from region.walk()

  def uses(self) -> Iterator[Value]:
    yield from self.operands
    for region in self.regions:
      yield from region.uses()


@dataclasses.dataclass(frozen=True)
class Cluster:
  """What each step of a GPU kernel's grid takes of the chip."""

  blocks: int = 1
  warpgroups: int = 1  # Of each block.
  smem_bytes: int = 0  # Of each block.
  waits: bool = False  # Whether it may wait for another cluster.
  exact_math: bool = False  # Whether functions are CUDA's routines, and not approximations.
  registers: int = 0  # The most that a warpgroup asks for, for each thread, if any does.


@dataclasses.dataclass(eq=False, slots=True)
class Kernel:
  """One call of a kernel, grid and all."""

  name: str
  loc: errors.Location
  body: Region = dataclasses.field(default_factory=Region)
  stage: Stage = Stage.GRID
  collective: bool = False  # Whether it reaches other devices.
  fill: Fill = Fill.ZERO  # What new memory holds, and a read out of range gives.
  contracts: bool = True  # Whether a multiply and an add may fuse, and round once.
  checks: Checks | None = None  # What the sanitizer is to look for.
  traced_values: tuple[str, ...] = ()  # Of "nan" and "inf": those to trace to where they are made.
  cluster: Cluster | None = None  # Of a `plgpu.kernel` that is lowered for its time.
  # What passes find out for the runtime.
  max_workers: int = 1
  arena_bytes: int = 0
  zeroed: Sequence[tuple[int, int]] = ()  # The first and end byte of such parts of the arena.
  awaited: Sequence[int] = ()  # Outputs that the runtime may fill as late as their first use.
