"""The tile IR: SSA values, and operations with nested regions. `ops.py` lists the operations."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from smalti.mosaic.ir import errors
from smalti.mosaic.ir.dtypes import DType

Shape = tuple[int, ...]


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

  def made_by(self, *names: str) -> Op | None:
    return self.op if self.op is not None and self.op.name in names else None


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


@dataclasses.dataclass(eq=False, slots=True)
class Op:
  name: str
  operands: list[Value]
  attrs: dict[str, Any]
  loc: errors.Location
  regions: list[Region] = dataclasses.field(default_factory=list)
  results: list[Value] = dataclasses.field(default_factory=list)

  @property
  def result(self) -> Value:
    (result,) = self.results
    return result

  def __getitem__(self, attr: str) -> Any:
    return self.attrs[attr]

  def walk(self) -> Iterator[Op]:
    yield self
    for region in self.regions:
      yield from region.walk()

  def uses(self) -> Iterator[Value]:
    yield from self.operands
    for region in self.regions:
      yield from region.uses()


@dataclasses.dataclass(eq=False, slots=True)
class Kernel:
  """One call of a kernel, grid and all."""

  name: str
  loc: errors.Location
  body: Region = dataclasses.field(default_factory=Region)
  attrs: dict[str, Any] = dataclasses.field(default_factory=dict)  # What passes found out.
