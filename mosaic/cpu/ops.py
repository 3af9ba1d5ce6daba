"""The operations that the CPU's passes make, in place of the grid, of tiles and of waits."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from smalti.mosaic.ir import Op, Region, Shape, Stage, Value, ops

if TYPE_CHECKING:
  from smalti.mosaic.cpu.llvm.dot_products import DotProduct
  from smalti.mosaic.layout import Layout


class Tasks(Op, mnemonic="tasks"):
  """Runs `body(i)` for each i below `count`, spread over threads and in any order."""

  first_stage = Stage.TILES
  repeats = True

  count: Value
  body: Region

  def is_well_formed(self) -> bool:
    return ops.are_indices([self.count, *self.body.args], 2)


class StoreReduced(ops.Writing, mnemonic="store_reduced"):
  """Stores the reduction of `value` over `dims`."""

  first_stage = last_stage = Stage.TILES

  _: dataclasses.KW_ONLY
  kind: str
  dims: tuple[int, ...]

  def is_well_formed(self) -> bool:
    return ops.is_reduction(self.kind, self.dims, self.value, self.ref)


CELL_ROWS = 8  # Of the cells into which a product is cut for skipping. Each is one panel wide.


class PartialDot(ops.Dot, mnemonic="partial_dot"):
  """A dot that may give zeros in the cells whose flag in the ref `wanted` is false."""

  first_stage = last_stage = Stage.TILES

  _: dataclasses.KW_ONLY
  wanted: Value

  @property
  def reads(self) -> Sequence[Value]:
    return (self.wanted,)


class Matmul(Op, mnemonic="matmul"):
  """Stores or adds lhs[m, k] times rhs[panels, k, width] to out[m, n].

  `lhs` and `rhs` are tiles until they are fused, and refs from then on.
  """

  first_stage = Stage.TILES

  out: Value
  lhs: Value
  rhs: Value
  upcoming: Sequence[Value]  # Refs to prefetch meanwhile.
  accumulate: Value  # Whether to add.
  layout: Layout  # Of the accumulators.
  product: DotProduct | None  # The instruction that multiplies packed elements, if one is used.
  masked: bool = False  # The rows of `lhs` may well start or end with many zeros.
  wanted: Value | None = None  # As for `PartialDot`.
  pieces: int = 0  # Into how many it is cut for other threads, if it is.

  @property
  def reads(self) -> Sequence[Value]:
    refs = [x for x in (self.lhs, self.rhs, self.wanted) if x and x.is_ref]
    return refs + [self.out] * (self.accumulate.known != 0)

  @property
  def writes(self) -> Sequence[Value]:
    return (self.out,)

  def is_well_formed(self) -> bool:
    return _multiply_to(self, self.out.shape)


class SharedProducts(Op, mnemonic="shared_products"):
  """Runs `body(i)` for each i below `count`, on several threads that each have a frame for it.

  The body prepares operands in buffers of its own, and ends with a matmul that is cut into pieces.
  A thread that takes a piece first prepares for it, unless it has done so for the piece before.
  """

  first_stage = Stage.NESTS
  repeats = True

  count: int
  body: Region
  # In the arena, once the calling thread's frame is allocated.
  offset: int | None = None
  frame_bytes: int = 0

  @property
  def matmul(self) -> Matmul:
    assert isinstance(last := self.body.ops[-1], Matmul)
    return last

  def is_well_formed(self) -> bool:
    last = self.body.ops[-1]
    return ops.are_indices(self.body.args, 1) and isinstance(last, Matmul) and last.pieces > 0


class Nest(Op, mnemonic="nest"):
  """Runs the scalar code `body` for each element of `shape`."""

  first_stage = Stage.NESTS
  repeats = is_outlined = True

  shape: Shape
  body: Region
  strips: int = 1  # How many strips of rows the loop around it runs it for.
  chosen_layout: Layout | None = None
  order: tuple[int, ...] = ()  # Of its loops, outermost first.
  pieces: int = 0  # Into how many it is cut for other threads, if it is.

  @property
  def layout(self) -> Layout:
    assert self.chosen_layout is not None, "infer_layouts has not run"
    return self.chosen_layout

  @property
  def accesses(self) -> list[Read | Write | Accumulate]:
    return [op for op in self.body.ops if isinstance(op, ELEMENT_ACCESSES)]

  @property
  def reductions(self) -> list[Accumulate]:
    return [op for op in self.body.ops if isinstance(op, Accumulate)]

  @property
  def dot(self) -> DotElement | None:
    first = self.body.ops[0] if self.body.ops else None
    return first if isinstance(first, DotElement) else None


class InNest(Op):
  """Stands for one element of its nest. Its refs have the nest's shape."""

  first_stage = Stage.NESTS

  def may_stand_in(self, owner: Op | None) -> bool:
    refs = (*self.reads, *self.writes)
    return isinstance(owner, Nest) and all(ref.shape == owner.shape for ref in refs)


class Position(InNest, mnemonic="position"):
  """This element's index along `dim`."""

  dim: int

  def is_well_formed(self) -> bool:
    return self.result.dtype.is_integer


class Read(InNest, ops.Reading, mnemonic="read"):
  """This element of `ref`."""

  prefetch: int = 0  # How many bytes ahead.

  def is_well_formed(self) -> bool:
    return ops.is_tile(self.result, (), self.ref.dtype)


class Write(InNest, ops.Writing, mnemonic="write"):
  """To this element of `ref`."""

  prefetch: int = 0  # How many bytes ahead.


class Accumulate(InNest, ops.Writing, mnemonic="accumulate"):
  """Writes the reduction of `value` over `dims`, along which `ref` does not move."""

  _: dataclasses.KW_ONLY
  kind: str
  dims: tuple[int, ...]


ELEMENT_ACCESSES = (Read, Write, Accumulate)


class DotElement(InNest, mnemonic="dot_element"):
  """This element of the product that a `Matmul` with the same fields would store.

  It comes first in its nest, whose layout is that of the accumulators.
  """

  lhs: Value
  rhs: Value
  upcoming: Sequence[Value]
  product: DotProduct | None
  masked: bool = False
  wanted: Value | None = None

  @property
  def reads(self) -> Sequence[Value]:
    return [x for x in (self.lhs, self.rhs, self.wanted) if x]

  def may_stand_in(self, owner: Op | None) -> bool:
    return isinstance(owner, Nest) and owner.dot is self and _multiply_to(self, owner.shape)


def _multiply_to(op: Matmul | DotElement, shape: Shape) -> bool:
  (m, n), (panels, k, width) = shape, op.rhs.shape
  return op.lhs.shape == (m, k) and panels == math.ceil(n / width)


class AwaitCopies(ops.RuntimeOp, mnemonic="await_copies"):
  """Waits for the queued copies that touch the bytes from `first` to `end`, counted from `ref`."""

  first_stage = Stage.NESTS

  ref: Value
  first: int
  end: int


class LogWrite(ops.RuntimeOp, mnemonic="log_write"):
  """Tells the runtime of `count` runs of `length` bytes, `stride` apart, that start at `ref`."""

  ref: Value
  length: Value
  count: Value
  stride: int


class FillUnlogged(ops.RuntimeOp, mnemonic="fill_unlogged"):
  """As the call ends, what no `LogWrite` has named of `array` becomes copies of `element`."""

  array: Value
  element: Value


class RuntimeCall(ops.Reporting, mnemonic="call"):
  """Calls a function of `runtime/abi.h`, which may do anything to the refs that it is given."""

  first_stage = Stage.RUNTIME
  has_side_effect = synchronizes = True

  function: str
  arguments: Sequence[Value]
  fallible: bool = False  # It returns a status, and the kernel stops unless that is zero.
  formats: bool = False  # It takes the message and its values after its arguments.

  @property
  def reads(self) -> Sequence[Value]:
    return [x for x in self.arguments if x.is_ref]

  @property
  def writes(self) -> Sequence[Value]:
    return self.reads
