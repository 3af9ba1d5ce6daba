"""Follows the MLIR of an `inline_mgpu` function for a warpgroup's 128 threads at once.

Such code is unrolled over registers. Operations that are alike and independent are rolled up
again into one, on tiles `[operation, thread, element of the vector]`.
"""

import collections
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir as mlir_ir

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import mosaic_gpu
from smalti.pallas.frontend import refs
from smalti.pallas.frontend.gpu import simt_ops
from smalti.pallas.frontend.gpu.threads import LANES, THREADS, Thread


class _Row(NamedTuple):
  """An MLIR value: one row of a tile, or for a struct the same row of several."""

  tiles: tuple[ir.Value, ...]
  row: int


def _elements(layout: Any, shape: ir.Shape) -> np.ndarray:
  """`[register, thread, slot]`: the flat index of the element that is there."""
  flat = np.arange(math.prod(shape))
  if isinstance(layout, mosaic_gpu.WGStridedFragLayout):
    return flat.reshape(-1, THREADS, layout.vec_size)
  x = flat.reshape(shape)
  for tile in layout.tiling.tiles:
    lead = x.ndim - len(tile)
    x = x.reshape(*x.shape[:lead], *(m for n, t in zip(x.shape[lead:], tile) for m in (n // t, t)))
    x = x.transpose(*range(lead), *range(lead, x.ndim, 2), *range(lead + 1, x.ndim, 2))
  rank, hardware = x.ndim, []
  for dim in (*layout.warp_dims, *layout.lane_dims, layout.vector_dim):
    hardware.append(rank + dim if isinstance(dim, int) else x.ndim)
    if not isinstance(dim, int):
      x = np.repeat(x[..., None], dim.times, -1)
  ordered = np.moveaxis(x, hardware, range(-len(hardware), 0))
  return ordered.reshape(-1, THREADS, layout.vector_length)


def _table(b: Builder, indices: np.ndarray) -> ir.Value:
  return b.load(b.table(indices.astype(np.int32), dtypes.I32))


def _pick(b: Builder, x: ir.Value, flat: np.ndarray) -> ir.Value:
  """The elements of `x` that have those flat indices."""
  return b.gather(b.spill(b.reshape(x, (x.size,))), [_table(b, flat)], flat.shape)


def _stack(b: Builder, tiles: Sequence[ir.Value], rows: Sequence[int]) -> ir.Value:
  """That row of each tile. A tile with a dimension of size 1 is the same all along it."""
  distinct = list(dict.fromkeys(tiles))
  _, *inner = np.broadcast_shapes(*((1, *x.shape[1:]) for x in distinct))
  whole = b.concatenate([b.broadcast(x, (x.shape[0], *inner)) for x in distinct], 0)
  starts = dict(zip(distinct, np.cumsum([0, *(x.shape[0] for x in distinct)])))
  wanted = np.array([starts[x] + row * (x.shape[0] > 1) for x, row in zip(tiles, rows)])
  steps = set(np.diff(wanted).tolist()) - {0}
  if not steps:
    return b.slice_dim(whole, 0, int(wanted[0]), 1)
  shape = (len(wanted), *inner)
  if len(steps) == 1 and len(set(wanted)) == len(wanted):
    return b.slice(whole, [int(wanted[0]), 0, 0], shape, ((0, steps.pop()), (1, 1), (2, 1)))
  indices = [_table(b, wanted.reshape(-1, 1, 1)), b.iota(shape, 1), b.iota(shape, 2)]
  return b.gather(b.spill(whole), indices, shape)


class Code:
  """What each MLIR value is in tile IR."""

  def __init__(self, b: Builder, thread: Thread) -> None:
    self.b, self.thread = b, thread
    self._rows: dict[Any, _Row] = {}
    self._refs: dict[Any, refs.Ref] = {}
    self._depths: dict[Any, int] = {}  # Of values yet to be translated: the longest chain to them.
    self._pending: dict[tuple[int, Hashable], list[Any]] = collections.defaultdict(list)

  def placeholder(self, type: Any, meaning: _Row | refs.Ref) -> Any:
    """A new MLIR value that stands for `meaning`."""
    value = mlir_ir.Operation.create("builtin.unrealized_conversion_cast", [type]).result
    if isinstance(meaning, refs.Ref):
      self._refs[value] = meaning
    else:
      self._rows[value] = meaning
    return value

  def note(self, op: Any) -> None:
    """Takes an operation that only computes a value, to be translated by `flush`."""
    if len(op.results) == 1 and (op.result in self._rows or op.result in self._refs):
      return
    simt_ops.check(op)
    depth = 1 + max((self._depths.get(x, 0) for x in op.operands), default=0)
    self._depths[op.result] = depth
    keys = () if op.name == "arith.constant" else op.attributes  # Constants may differ in value.
    attributes = [op.attributes[key] for key in keys]
    operands = (self._refs.get(x) or x.type for x in op.operands)
    self._pending[depth, (op.name, op.result.type, *operands, *attributes)].append(op)

  def flush(self) -> None:
    """Must come before a wait or a barrier, which a load that is put off would otherwise pass."""
    for _, alike in sorted(self._pending.items(), key=lambda item: item[0][0]):
      operands = [self._operand(values) for values in zip(*(op.operands for op in alike))]
      result = simt_ops.translate(self.b, self.thread, alike, operands)
      tiles = tuple(self.b.reshape(x, (1,) * (3 - x.rank) + x.shape) for x in result)
      self._rows.update((op.result, _Row(tiles, row)) for row, op in enumerate(alike))
    self._pending.clear()
    self._depths.clear()

  def _operand(self, values: Sequence[Any]) -> Any:
    if values[0] in self._refs:
      return self._refs[values[0]]
    structs, rows = zip(*(self._rows[value] for value in values))
    fields = [_stack(self.b, tiles, rows) for tiles in zip(*structs)]
    return fields[0] if len(fields) == 1 else fields

  def uniform(self, value: Any) -> ir.Value:
    """A scalar that the running threads are taken to agree on."""
    self.flush()
    x, warp = self._operand([value]), self.thread.warp
    return self.b.at(x, 0, self.b.mul(warp, LANES) if warp and x.shape[1] > 1 else 0, 0)

  def registers_of(self, x: ir.Value, layout: Any, element: Any) -> np.ndarray:
    """As Mosaic GPU arranges them."""
    b, x = self.b, simt_ops.signless(self.b, x)
    if isinstance(layout, mosaic_gpu.WGSplatFragLayout):
      held = b.broadcast(b.at(x, *[0] * x.rank), (1, 1, 1))
      return np.array(self.placeholder(element, _Row((held,), 0)), dtype=object)
    type, held = layout.registers_element_type(element), _pick(b, x, _elements(layout, x.shape))
    registers = np.empty(layout.registers_shape(x.shape), dtype=object)
    for i in range(registers.size):
      registers.flat[i] = self.placeholder(type, _Row((held,), i))
    return registers

  def assemble(self, array: Any, dtype: dtypes.DType) -> ir.Value:
    """The tile that a `FragmentedArray` holds."""
    b, shape = self.b, tuple(array.shape)
    if isinstance(array.layout, mosaic_gpu.WGSplatFragLayout):
      x = b.broadcast(self.uniform(array.registers.item()), shape)
    else:
      elements = _elements(array.layout, shape)
      held = b.broadcast(self._operand(list(array.registers.flat)), elements.shape)
      x = _pick(b, held, np.unique(elements, return_index=True)[1].reshape(shape))
    if x.dtype.bits != dtype.bits:
      raise ValueError(f"{b.loc} returns an array of {x.dtype}, but declares {dtype}.")
    return b.bitcast(x, dtype)
