"""Who runs a piece of a GPU kernel: a warpgroup or warp, its block, and that block's cluster."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from smalti.mosaic import ir
from smalti.mosaic.ir.builder import Builder, Index
from smalti.pallas.frontend import lowering
from smalti.pallas.frontend.gpu import scheduling

DIALECT = "gpu"
WARPS = 4  # In a warpgroup.
LANES = 32  # In a warp.
THREADS = WARPS * LANES
_TILE_ROWS = 8
_T = TypeVar("_T")

rule = functools.partial(lowering.rule, dialect=DIALECT)


def axis_names(axes: Any) -> tuple[Hashable, ...]:
  """JAX takes one name, nested sequences of names or None wherever it takes axes."""
  if isinstance(axes, (tuple, list)):
    return tuple(name for group in axes for name in axis_names(group))
  return () if axes is None else (axes,)


@dataclasses.dataclass
class Launch:
  """What all threads of a kernel share, and what lowering finds out about them.

  Memory is set up where all who share it can see it, so each builder appends to a prologue.
  """

  mesh: Any
  per_cluster: Builder
  per_warpgroup: Builder
  lane_semantics: bool = False  # Whether JAX lowers it thread by thread, not by warpgroup.
  # Whether JAX chooses the transforms of SMEM, and has arrays in tiled layouts to choose them for.
  infers_tiling: bool = False
  allocations: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
  pending: scheduling.Pending | None = None  # The clusters that its own may cancel, if they do.
  unions: list[Any] = dataclasses.field(default_factory=list)  # Each `ref_unions.Union`.
  peak_smem_bytes: int = 0  # The most that a block has live at once.
  # Each `print_layout`: its format, and its array or else its answer.
  layouts_asked: list[tuple[str, ir.Value | str]] = dataclasses.field(default_factory=list)
  layouts_named: list[Any] = dataclasses.field(default_factory=list)  # Those of JAX, in casts.

  @property
  def cluster_size(self) -> int:
    return math.prod(self.mesh.cluster)

  @property
  def warpgroups(self) -> int:
    return self.mesh.num_threads or 1

  @property
  def cuda_grid(self) -> tuple[int, ...]:
    """The clusters along x, y and z. The last axis is x, and all before the last two make z."""
    grid = (1, 1, *self.mesh.grid)
    return grid[-1], grid[-2], math.prod(grid[:-2])

  @property
  def cuda_cluster(self) -> tuple[int, ...]:
    return (*self.mesh.cluster[::-1], 1, 1, 1)[:3]

  def may_infer_swizzle(self, shape: ir.Shape) -> bool:
    """Whether SMEM that has a window of this shape, and no transforms, may yet be swizzled."""
    return self.infers_tiling and len(shape) > 1 and shape[-2] % _TILE_ROWS == 0

  def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
    if key not in self.allocations:
      self.allocations[key] = make()
    return self.allocations[key]


@dataclasses.dataclass(frozen=True)
class Thread:
  """A warpgroup, or one of its warps. Indices are i64, and row-major where they are flat."""

  launch: Launch
  cluster: ir.Value  # Its place in the grid.
  block: ir.Value  # Its block's place in the cluster.
  warpgroup: ir.Value
  warp: ir.Value | None = None
  live: tuple[tuple[str, int], ...] = ()  # The space and bytes of each allocation in scope.

  @staticmethod
  def of(ctx: lowering.Context) -> Thread:
    return ctx.state[Thread]

  def enter(self, ctx: lowering.Context, **changes: Any) -> lowering.Context:
    """The context in which this thread, with `changes`, runs."""
    return ctx.replace(state={**ctx.state, Thread: dataclasses.replace(self, **changes)})

  @property
  def lanes(self) -> int:
    """How many CUDA threads it stands for."""
    return THREADS if self.warp is None else LANES

  def describe(self) -> tuple[str, list[ir.Value]]:
    """Its name as the start of a message, and the values that fill it in."""
    parts = [("warp", self.warp), ("warpgroup", self.warpgroup)]
    parts += [("block", self.block)] * (self.launch.cluster_size > 1)
    known = [(word, index) for word, index in parts if index is not None]
    return " of ".join(f"{word} {{}}" for word, _ in known), [index for _, index in known]

  def _dim(self, b: Builder, axis: Hashable) -> int:
    names = self.launch.mesh.cluster_names
    if axis not in names:
      raise ValueError(f"{b.loc} names the cluster axis {axis!r}, but the cluster has {names}.")
    return names.index(axis)

  def axis_size(self, b: Builder, axes: Sequence[Hashable]) -> int:
    return math.prod(self.launch.mesh.cluster[self._dim(b, axis)] for axis in axes)

  def axis_index(self, b: Builder, axes: Sequence[Hashable]) -> ir.Value:
    """Its block's place among those that differ from it only along `axes`."""
    shape = self.launch.mesh.cluster
    own, dims = b.unravel(self.block, shape), [self._dim(b, axis) for axis in axes]
    return b.ravel([own[d] for d in dims], [shape[d] for d in dims])

  def neighbour(self, b: Builder, axes: Sequence[Hashable], indices: Sequence[Index]) -> ir.Value:
    """The block that is at `indices` along `axes`, and otherwise where this one is."""
    shape = self.launch.mesh.cluster
    place = b.unravel(self.block, shape)
    for axis, index in zip(axes, map(b.index, indices), strict=True):
      dim = self._dim(b, axis)
      exists = b.all([b.apply("ge", index, 0), b.apply("lt", index, shape[dim])])
      b.check(exists, f"out of bounds block index {{}} on a cluster axis of {shape[dim]}", [index])
      place[dim] = b.clamp(index, 0, shape[dim] - 1)
    return b.ravel(place, shape)

  def neighbours(self, b: Builder, axes: Sequence[Hashable]) -> list[ir.Value]:
    """The blocks that differ from this one at most along `axes`. The first is their leader."""
    ranges = [range(self.axis_size(b, [axis])) for axis in axes]
    return [self.neighbour(b, axes, indices) for indices in itertools.product(*ranges)]
