"""Follows the MLIR of an `inline_mgpu` function for a warpgroup's 128 threads at once.

Such code is unrolled over registers. Operations that are alike and independent are rolled up
again into one, on tiles `[operation, thread, element of the vector]`.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir as mlir_ir

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.compat import mosaic_gpu
from smalti.pallas.frontend import avals
from smalti.pallas.frontend.gpu import simt_memory, simt_ops
from smalti.pallas.frontend.gpu.threads import LANES, THREADS, Thread

_CONSTANTS = "arith.constant", "llvm.mlir.constant"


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


def _new_value(type: Any) -> Any:
  return mlir_ir.Operation.create("builtin.unrealized_conversion_cast", [type]).result


def _pick(b: Builder, x: ir.Value, flat: np.ndarray) -> ir.Value:
  """The elements of `x` that have those flat indices."""
  return b.gather(b.spill(b.reshape(x, (x.size,))), [simt_ops.table(b, flat)], flat.shape)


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
  indices = [simt_ops.table(b, wanted.reshape(-1, 1, 1)), b.iota(shape, 1), b.iota(shape, 2)]
  return b.gather(b.spill(whole), indices, shape)


class Code:
  """What each MLIR value is in tile IR."""

  def __init__(self, b: Builder, thread: Thread) -> None:
    self.b, self.thread = b, thread
    self.mask: ir.Value | None = None  # The threads that run, unless all do.
    if thread.warp is not None:
      warps = b.apply("div", b.iota((1, THREADS, 1), 1, dtypes.I64), LANES)
      self.mask = b.apply("eq", warps, thread.warp)
    self.deferred: dict[Any, Callable[[], object]] = {}  # By the result of the op that marks each.
    self._rows: dict[Any, _Row] = {}
    self._memories: dict[Any, simt_memory.Memory] = {}
    self._depths: dict[Any, int] = {}  # Of values yet to be translated: the longest chain to them.
    self._pending: dict[tuple[int, Hashable], list[Any]] = collections.defaultdict(list)
    # Of the pending accesses: the depth of the deepest load, and the batch of the last store.
    self._loaded = 0
    self._stored: tuple[int, Hashable] = 0, None

  def placeholder(self, type: Any, meaning: _Row) -> Any:
    """A new MLIR value that stands for `meaning`."""
    value = _new_value(type)
    self._rows[value] = meaning
    return value

  def memref(self, type: Any, memory: simt_memory.Memory, offset: ir.Value) -> Any:
    value = self.placeholder(type, _Row((self.b.broadcast(offset, (1, 1, 1)),), 0))
    self._memories[value] = memory
    return value

  def defer(self, lower: Callable[[], object]) -> None:
    """Marks this place in the MLIR. `lower` is to be called when the translation has got to it."""
    self.deferred[_new_value(mlir_ir.IndexType.get())] = lower

  def note(self, op: Any) -> None:
    """Takes an operation that computes, loads or stores, to be translated by `flush`."""
    if len(op.results) == 1 and op.result in self._rows:
      return
    simt_ops.check(op)
    memories = [self._memories.get(x) for x in op.operands]
    keys = () if op.name in _CONSTANTS else op.attributes  # Constants may differ in value.
    types = [x.type for x in (*op.results, *op.operands)]
    kind = op.name, *types, *memories, *(op.attributes[key] for key in keys)
    depth = 1 + max((self._depths.get(x, 0) for x in op.operands), default=0)
    if op.name in simt_memory.LOADS:
      depth = max(depth, self._stored[0] + 1)
      self._loaded = max(depth, self._loaded)
    elif op.name in simt_memory.STORES or simt_memory.reduction(op):
      # The stores of one batch take effect in order.
      depth = max(depth, self._loaded + 1, self._stored[0] + (kind != self._stored[1]))
      self._stored = depth, kind
    elif any(memories):
      self.points_as(op.result, op.operands)
    self._depths.update(dict.fromkeys(op.results, depth))
    self._pending[depth, kind].append(op)

  def points_as(self, value: Any, sources: Sequence[Any]) -> None:
    """Makes `value` point into the memory that `sources` point into, if any does."""
    found = {self._memories[x] for x in sources if x in self._memories}
    if len(found) > 1:
      raise avals.Unsupported("its function has a pointer into either of two refs")
    if found:
      self._memories[value] = found.pop()

  def memory_of(self, value: Any) -> simt_memory.Memory:
    return self._memories[value]

  def flush(self) -> None:
    """Must come before a wait, a barrier or a branch, which a pending access would pass."""
    for _, alike in sorted(self._pending.items(), key=lambda item: item[0][0]):
      operands = [self._operand(values) for values in zip(*(op.operands for op in alike))]
      memories = [self._memories.get(x) for x in alike[0].operands]
      batch = simt_ops.Batch(self.b, self.thread, alike, memories, self.mask)
      if found := simt_memory.reduction(alike[0]):
        simt_memory.reduce_into(batch, found, operands)
      elif result := simt_ops.translate(batch, operands):
        tiles = tuple(self.b.reshape(x, (1,) * (3 - x.rank) + x.shape) for x in result)
        self._rows.update((op.result, _Row(tiles, row)) for row, op in enumerate(alike))
    self._pending.clear()
    self._depths.clear()
    self._loaded, self._stored = 0, (0, None)

  def _operand(self, values: Sequence[Any]) -> Any:
    structs, rows = zip(*(self._rows[value] for value in values))
    fields = [_stack(self.b, tiles, rows) for tiles in zip(*structs)]
    return fields[0] if len(fields) == 1 else fields

  def tile(self, value: Any) -> ir.Value:
    """What each thread has of `value`."""
    self.flush()
    return self._operand([value])

  def define(self, value: Any, tile: ir.Value) -> None:
    self._rows[value] = _Row((tile,), 0)

  def uniform(self, value: Any) -> ir.Value:
    """A scalar that the running threads are taken to agree on."""
    b, x = self.b, self.tile(value)
    if x.shape[1] == 1 or self.mask is None or self.mask.shape[1] == 1:
      return b.at(x, 0, 0, 0)
    threads = b.select(self.mask, b.iota((1, THREADS, 1), 1), THREADS - 1)
    return b.at(x, 0, b.reduce("min", threads, range(3)), 0)

  def index(self, value: Any) -> ir.Value:
    """As `uniform`, of an MLIR integer or a number."""
    return self.b.index(self.uniform(value) if isinstance(value, mlir_ir.Value) else value)

  def count_threads(self, predicate: Any = None) -> ir.Value:
    """How many are running, and have `predicate` set if there is one."""
    b, chosen = self.b, [] if predicate is None else [self.tile(predicate)]
    running = b.broadcast(b.all([*chosen, *filter(None, [self.mask])]), (1, THREADS, 1))
    return b.reduce("add", b.index(running), range(3))

  @contextlib.contextmanager
  def only_where(self, condition: ir.Value) -> Iterator[ir.Value]:
    """Narrows the running threads, and yields whether any is left."""
    self.flush()
    outer = self.mask
    self.mask = self.b.all([condition, *filter(None, [outer])])
    yield self.b.reduce("or", self.mask, range(3))
    self.mask = outer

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
