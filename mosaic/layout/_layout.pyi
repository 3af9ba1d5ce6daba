"""The C++ layout library. layout.h teaches the algebra; bad arguments raise ValueError."""

import enum
from collections.abc import Sequence
from typing import TypeAlias

_Shape: TypeAlias = Sequence[int]
_DimMap: TypeAlias = Sequence[int | None]

class Axis(enum.Enum):
  REGISTER = 0
  WARP = 1
  SUBLANE = 2
  LANE = 3
  SLOT = 4

class Digit:
  def __init__(self, axis: Axis, size: int, stride: int = 1) -> None: ...
  @property
  def axis(self) -> Axis: ...
  @property
  def size(self) -> int: ...
  @property
  def stride(self) -> int: ...

class Dim:
  def __init__(self, digits: Sequence[Digit] = (), offset: int = 0) -> None: ...
  @staticmethod
  def uniform() -> Dim: ...
  @staticmethod
  def folded() -> Dim: ...
  @property
  def digits(self) -> tuple[Digit, ...]:
    """Least significant first."""
  @property
  def offset(self) -> int: ...
  @property
  def is_uniform(self) -> bool: ...
  @property
  def is_folded(self) -> bool: ...

class Layout:
  """Immutable, hashable, and in canonical form."""

  def __init__(
    self,
    dims: Sequence[Dim],
    implicit: Sequence[Dim] = (),
    *,
    warps: int = 1,
    sublanes: int = 1,
    lanes: int = 1,
  ) -> None: ...
  @property
  def rank(self) -> int: ...
  @property
  def dims(self) -> tuple[Dim, ...]: ...
  @property
  def implicit(self) -> tuple[Dim, ...]: ...
  @property
  def replicated(self) -> tuple[Digit, ...]: ...
  @property
  def lane_dim(self) -> int | None:
    """The dimension along the lanes; None if there is none, or only one lane."""
  @property
  def lanes(self) -> int: ...
  @property
  def register_tile(self) -> tuple[int, ...]:
    """The registers of one tile along each dimension."""
  @property
  def tile_shape(self) -> tuple[int, ...]:
    """The elements of one tile along each dimension."""
  @property
  def register_shape(self) -> tuple[int, int, int, int]:
    """Warps, sublanes, lanes and slots. A position counts row-major over them."""
  @property
  def positions(self) -> int: ...
  def num_registers(self, shape: _Shape) -> int: ...
  def wasted_positions(self, shape: _Shape) -> int:
    """The positions, over all registers, that hold padding or a further copy."""
  def locate(self, shape: _Shape, index: Sequence[int]) -> list[tuple[int, int]]:
    """The (register, position) of each copy of an element."""
  def element_at(self, shape: _Shape, register: int, position: int) -> tuple[int, ...] | None: ...

  # Derived layouts, or None where the result cannot be described in place.
  def transpose(self, permutation: Sequence[int]) -> Layout | None: ...
  def reduce(self, dims: Sequence[int], keepdims: bool = False) -> Layout | None: ...
  def broadcast(self, rank: int, dims: Sequence[int]) -> Layout | None: ...
  def reshape(self, old_shape: _Shape, new_shape: _Shape) -> Layout | None: ...

class Implicit(enum.Enum):
  NONE = 0
  MINOR = 1
  SECOND_MINOR = 2
  BOTH = 3

def simd(rank: int, lane_dim: int | None, lanes: int, tile: Sequence[int]) -> Layout:
  """`lane_dim` lies along the lanes, and `tile[d]` registers are unrolled along dimension d."""

def tpu(
  rank: int,
  bitwidth: int = 32,
  *,
  offsets: tuple[int | None, int | None] = (0, 0),
  implicit: Implicit | None = None,
  rows: int | None = None,
  sublanes: int = 8,
) -> Layout:
  """An offset of None replicates. `rows` is the height of a tile, by default a whole register."""

def wgmma() -> Layout: ...
def strided(shape: _Shape, vector: int) -> Layout: ...
def splat(rank: int) -> Layout: ...
def tiled(
  rank: int,
  tiles: Sequence[_Shape],
  warp_dims: Sequence[int],
  lane_dims: Sequence[int],
  vector_dim: int,
) -> Layout:
  """Mosaic GPU's nested tiles. A positive entry among the dims replicates that many times."""

def tile(layout: Layout, shape: _Shape, /) -> list[list[tuple[int, int, int, int, int]]]: ...

class RelayoutKind(enum.Enum):
  FREE = 0
  SELECT = 1
  REPACK = 2
  SUBLANES = 3
  LANES = 4
  WARPS = 5
  IMPOSSIBLE = 6

class Relayout:
  @property
  def kind(self) -> RelayoutKind: ...
  @property
  def moved(self) -> tuple[Axis, ...]: ...
  @property
  def cost(self) -> float: ...

def classify_relayout(old: Layout, new: Layout, shape: _Shape) -> Relayout: ...

class Relation:
  """A constraint between the layouts of a source and a target."""

  @staticmethod
  def same() -> Relation: ...
  @staticmethod
  def transposed(permutation: Sequence[int]) -> Relation:
    """Dimension i of the target is dimension `permutation[i]` of the source."""
  @staticmethod
  def reduced(dims: Sequence[int], keepdims: bool = False) -> Relation: ...
  @staticmethod
  def broadcast(dims: _DimMap) -> Relation:
    """Dimension i of the source is dimension `dims[i]` of the target, or is stretched."""
  @staticmethod
  def reshaped(old_shape: _Shape, new_shape: _Shape) -> Relation: ...
  @staticmethod
  def accessed(dims: _DimMap) -> Relation:
    """The source is a buffer, whose dimension i is indexed by dimension `dims[i]` of a loop nest.

    It holds if the loop's lanes run along the buffer's lane dimension, or along none of the
    buffer's dimensions (a splat). Register tiles and lane counts need not agree.
    """
  def holds(self, source: Layout, target: Layout) -> bool: ...
  def repair(self, source: Layout, target: Layout) -> tuple[Layout, Layout] | None:
    """The layouts before and after the relayout that reconciles the two sides."""

class Solver:
  """Wrapped by inference.Solver; a site is an index into its locations."""

  def add_variable(
    self, candidates: Sequence[Layout], costs: Sequence[float], is_open: bool, site: int, /
  ) -> int: ...
  def pin(self, variable: int, layout: Layout, site: int, /) -> None: ...
  def relate(
    self,
    source: int,
    target: int,
    relation: Relation,
    weight: float | None,
    shape: _Shape | None,
    site: int,
    /,
  ) -> int: ...
  def solve(
    self,
  ) -> tuple[list[tuple[int, str]], tuple[Layout, ...], list[tuple[int, float]], float, bool]: ...
