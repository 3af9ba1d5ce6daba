"""Gives a kernel that only computes element by element blocks of whole rows.

Such a kernel cannot tell how its arrays are cut up. Short rows leave the processor nothing to see
coming, and a block that overhangs has to be staged.

    grid(17, 17) ^(%i, %j):  %x: ref<f32[250,250]> = block(%in, 250 * %i, 250 * %j);  ...
becomes
    grid(256, 1) ^(%i, %j):  %x: ref<f32[16,4096]> = block(%in, 16 * %i, 0);  ...
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.analysis import blocks, memory
from smalti.mosaic.analysis.affine import Linear
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder, counter

_WORTHWHILE_BYTES = 1 << 20  # Of an array.
_BLOCK_BYTES = 256 << 10
_LONGEST_STEP = 128  # Operations.

# For each dimension of a tile, the grid axis that it is cut along, if one of those being changed.
_Cuts = tuple[int | None, ...]


class _CanTell(Exception):
  """The kernel may depend on the shape of its blocks."""


def run(kernel: ir.Kernel) -> None:
  def visit(b: Builder, op: ir.Op) -> None:
    if isinstance(op, ops.Grid) and all(op.independent) and len(op.step.ops) <= _LONGEST_STEP:
      try:
        _Retiler(op).run(b)
      except _CanTell:
        pass

  rewrite.rewrite(kernel.body, visit)


def _require(condition: object) -> None:
  if not condition:
    raise _CanTell


class _Retiler:
  def __init__(self, grid: ops.Grid) -> None:
    self.grid, self.step = grid, grid.step
    self.stores = [op for op in grid.step.ops if isinstance(op, ops.Store)]
    _require(self.stores and not grid.logged)
    self.extents: dict[int, int] = {}  # By axis: the length of the dimensions that it cuts.
    self.sizes: dict[int, int] = {}  # By axis: that of the new blocks.
    self._choose_sizes(self._block_of(self.stores[0].ref))
    self.b = Builder(ir.Region(list(self.step.args)), grid.loc)
    self.moving = {self.step.args[axis] for axis in self.sizes}  # Scalars that depend on those.
    self.tile = functools.cache(self._tile)
    self.block = functools.cache(self._block)

  def _block_of(self, ref: ir.Value) -> ops.Block:
    block = ref.made_by(ops.Block)
    if block is None:
      raise _CanTell
    return block

  def _axis_that_cuts(self, block: ops.Block, d: int) -> int | None:
    """The axis along which dimension `d` of the block goes through all of its array's, in order."""
    (dim, step), size = block.axes[d], block.result.shape[d]
    if dim is None or step != 1 or block.padding[dim] != (0, 0):
      return None
    start, count = Linear.of(block.starts[dim]), -(-block.source.shape[dim] // size)
    for axis, (i, steps) in enumerate(zip(self.step.args, self.grid.sizes)):
      if start == Linear.atom(i) * size and steps.known == count:
        return axis
    return None

  def _choose_sizes(self, block: ops.Block) -> None:
    array, shape = block.source, block.result.shape
    _require(len(shape) >= 2 and array.size * array.dtype.itemsize >= _WORTHWHILE_BYTES)
    down, across = (self._axis_that_cuts(block, d) for d in (-2, -1))
    if down is None or across is None or down == across:
      raise _CanTell
    height, width = (array.shape[block.axes[d][0] or 0] for d in (-2, -1))
    most = min(height, _BLOCK_BYTES // (math.prod(shape[:-2]) * width * array.dtype.itemsize))
    _require(most >= 1)
    divisors = (rows for rows in range(most, most // 8, -1) if height % rows == 0)
    self.extents = {down: height, across: width}
    self.sizes = {down: next(divisors, most), across: width}

  def run(self, outside: Builder) -> None:
    """Changes nothing until the whole step has proved to be of the right kind."""
    b, grid = self.b, self.grid
    counts = {axis: -(-self.extents[axis] // size) for axis, size in self.sizes.items()}
    sizes = [outside.index(counts.get(axis, size)) for axis, size in enumerate(grid.sizes)]
    for axis in counts:
      b.region.args[axis] = counter(outside.index(0), sizes[axis])
    written = memory.written_roots(self.step.ops)
    outputs = {op.source for op in blocks.of(grid) if op.output}
    for op in self.step.ops:
      _require(isinstance(op, (ops.Block, ops.Store)) or not (op.regions or memory.has_effect(op)))
      if isinstance(op, ops.Reading):
        roots = memory.roots(op.ref)
        arrays = {x.op.source if isinstance(x.op, ops.Block) else x for x in roots}
        _require(written.isdisjoint(roots) and outputs.isdisjoint(arrays))
      if not self.moving.isdisjoint(op.operands):
        self.moving.update(op.results)
      elif not isinstance(op, ops.Store):
        b.region.ops.append(op)
    for store in self.stores:
      ref, cuts = self.block(self._block_of(store.ref))
      _require(store.mask is None and self._block_of(store.ref).output)
      _require(set(cuts) >= self.sizes.keys())
      value = self.tile(store.value, cuts)
      b.loc = store.loc
      b.store(ref, value)
    grid.sizes, grid.step = sizes, b.region

  def _shape(self, old: Sequence[int], cuts: _Cuts) -> ir.Shape:
    return tuple(n if axis is None else self.sizes[axis] for n, axis in zip(old, cuts))

  def _block(self, block: ops.Block) -> tuple[ir.Value, _Cuts]:
    b, starts, cuts = self.b, list(block.starts), []
    for d, (dim, _) in enumerate(block.axes):
      axis = self._axis_that_cuts(block, d)
      if dim is not None and axis is not None and axis in self.sizes:
        _require(block.source.shape[dim] == self.extents[axis])
        starts[dim] = b.mul(b.region.args[axis], self.sizes[axis])
      cuts.append(axis if axis in self.sizes else None)
    _require(self.moving.isdisjoint(starts))
    b.loc = block.loc
    type = ir.Ref(self._shape(block.result.shape, tuple(cuts)), block.result.dtype)
    return b.value(dataclasses.replace(block, starts=starts), type), tuple(cuts)

  def _tile(self, x: ir.Value, cuts: _Cuts) -> ir.Value:
    """`x` for the new step, where it is used with these cuts."""
    b, op, shape = self.b, x.op, self._shape(x.shape, cuts)
    if x not in self.moving and all(axis is None for axis in cuts):
      return x
    if isinstance(op, ops.Load) and x.is_array:
      ref, own = self.block(self._block_of(op.ref))
      _require(own == cuts)
      return b.load(ref)
    if isinstance(op, ops.Broadcast):
      sources = tuple(None if n == 1 else cuts[d] for n, d in zip(op.source.shape, op.dims))
      return b.broadcast(self.tile(op.source, sources), shape, op.dims)
    if isinstance(op, ops.Elementwise) and x.is_array:
      args = [self.tile(arg, cuts) for arg in op.args]
      b.loc = op.loc
      return b.apply(op.kind, *args, dtype=x.dtype)
    raise _CanTell
