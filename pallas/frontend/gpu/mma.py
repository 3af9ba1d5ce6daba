"""Rules for the tensor cores. Each instruction is a dot that takes effect when it is issued."""

import math
from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import dtypes, ops
from smalti.mosaic.ir.builder import Builder
from smalti.pallas.frontend import precision, refs
from smalti.pallas.frontend.gpu import barriers, queues, storage
from smalti.pallas.frontend.gpu.threads import Thread, axis_names, rule
from smalti.pallas.frontend.lowering import Context, Lowered
from smalti.pallas.frontend.rules.dot import accumulator_type

_TMEM_LANES = 128


def _multiply_add(ctx: Context, acc: ir.Value, lhs: ir.Value, rhs: ir.Value, unit: str) -> ir.Value:
  """`unit` names the instruction, for the layouts that it demands."""
  b, wide = ctx.b, accumulator_type(lhs.dtype, rhs.dtype, acc.dtype)
  product = precision.dot(b, ctx.semantics, lhs, rhs, wide)
  if op := product.made_by(ops.Dot):
    op.unit = unit
  return b.convert(b.add(b.convert(acc, wide), product), acc.dtype)


@rule("mma")
def _mma(ctx: Context, acc: ir.Value, lhs: ir.Value, rhs: ir.Value) -> ir.Value:
  return _multiply_add(ctx, acc, lhs, rhs, "mma")


@rule("wgmma_ref", takes="acc_transforms_tree a_transforms_tree b_transforms_tree")
def _wgmma(ctx: Context, *args: Any, **trees: Any) -> list[Any]:
  b = ctx.b
  applied = storage.unflatten(args[3:], *(trees[f"{x}_transforms_tree"] for x in ("acc", "a", "b")))
  acc = storage.resolve(ctx, args[0], applied[0])
  with queues.issued(ctx, "wgmma"):
    lhs, rhs = (
      x if isinstance(x, ir.Value) else _fetched(b, storage.resolve(ctx, x, transforms))
      for x, transforms in zip(args[1:3], applied[1:])
    )
    acc.store(b, _multiply_add(ctx, acc.load(b), lhs, rhs, "wgmma"))
  queues.follow(ctx, "wgmma", memory.buffer(args[0].value))
  return []


@rule("wgmma_wait")
def _wgmma_wait(ctx: Context, *, n: int) -> list[Any]:
  queues.drain(ctx, "wgmma", n)
  return []


def _fetched(b: Builder, ref: refs.Ref) -> ir.Value:
  """An operand that a tensor core reads from memory, so that it never lies in registers."""
  x = ref.load(b)
  return b.value(ops.Annotate(x, in_memory=True), x.type)


@rule("wgmma_accumulator_deref")
def _accumulator_load(ctx: Context, acc: refs.Ref, *, wait_n: int | None) -> ir.Value:
  if wait_n is not None:
    queues.drain(ctx, "wgmma", wait_n)
  return acc.load(ctx.b)


@rule("wgmma_accumulator_store")
def _accumulator_store(ctx: Context, acc: refs.Ref, x: ir.Value) -> ir.Value:
  queues.drain(ctx, "wgmma", 0)
  acc.store(ctx.b, x)
  return x


_TCGEN05_REFS = "acc", "a", "b", "barrier", "a_scale", "b_scale", "a_sparse_metadata"


@rule("tcgen05_mma", takes=" ".join(f"{name}_transforms_tree" for name in _TCGEN05_REFS))
def _tcgen05_mma(
  ctx: Context,
  *args: Any,
  collective_axis: Any,
  arrive: bool,
  scaled: bool,
  sparse: bool,
  **trees: Any,
) -> list[Any]:
  """In a pair of blocks the leader works for both, and each supplies half of the columns."""
  b, thread, pair = ctx.b, Thread.of(ctx), axis_names(collective_axis)
  names = ["acc", "a", "b", *["barrier"] * arrive, *["a_scale", "b_scale"] * scaled]
  names += ["a_sparse_metadata"] * sparse
  *operands, accumulate = args[:4]
  operands += args[4 : len(names) + 1]
  applied = storage.unflatten(
    args[len(names) + 1 :], *(trees[f"{n}_transforms_tree"] for n in names)
  )
  given = dict(zip(names, zip(operands, applied)))
  count = thread.axis_size(b, pair)

  def ref(name: str, member: ir.Value) -> refs.Ref:
    return storage.resolve(ctx, *given[name], thread.neighbour(b, pair, [member] * len(pair)))

  with b.when(b.apply("eq", thread.axis_index(b, pair), 0)):
    with queues.issued(ctx, "tcgen05"), b.loop(count) as row, b.loop(count) as column:
      lhs, rhs = _fetched(b, ref("a", row)), _fetched(b, ref("b", column))
      (m, _), n = lhs.shape, rhs.shape[1]
      if sparse:
        lhs = _densified(b, lhs, _fetched(b, ref("a_sparse_metadata", row)))
      if scaled:
        # A pair with 64 rows each keeps the scales of either half in a tile of its own.
        first = b.mul(column, _TMEM_LANES if m < _TMEM_LANES else n)
        lhs = _scaled(b, lhs, ref("a_scale", row).index(b, [refs.Span(0, m)]))
        scales = ref("b_scale", row).index(b, [refs.Span(first, n)])
        rhs = b.transpose(_scaled(b, b.transpose(rhs, (1, 0)), scales), (1, 0))
      acc = ref("acc", row).index(b, [refs.Span(0, m), refs.Span(b.mul(column, n), n)])
      with b.when(b.apply("not", b.convert(accumulate, dtypes.BOOL))):
        acc.store(b, b.const(0, acc.dtype, acc.shape))
      acc.store(b, _multiply_add(ctx, acc.load(b), lhs, rhs, "tcgen05"))
    if arrive:
      _commit(ctx, *given["barrier"], thread.neighbours(b, pair))
  return []


def _commit(ctx: Context, barrier: Any, applied: Sequence[Any], blocks: Sequence[ir.Value]) -> None:
  """Arrives in each of `blocks` once the instructions so far have ended."""
  with queues.issued(ctx, "tcgen05", [barriers.cell(ctx, barrier, applied, to) for to in blocks]):
    pass


def _scaled(b: Builder, x: ir.Value, scales: refs.Ref) -> ir.Value:
  """`x[rows, k]`, each run along k multiplied by its scale."""
  rows, runs = scales.shape
  shape = (rows, runs, x.shape[1] // runs)
  factors = b.broadcast(b.convert(_fetched(b, scales), dtypes.F32), shape, (0, 1))
  return b.reshape(b.mul(b.reshape(b.convert(x, dtypes.F32), shape), factors), x.shape)


def _densified(b: Builder, x: ir.Value, metadata: ir.Value) -> ir.Value:
  """Spreads `x` to twice its width. The metadata says which two of each four places it fills."""
  rows, entries = metadata.shape
  if x.dtype.bits < 16:  # Narrow operands read TMEM's rows as the copy laid them down.
    tiles = _swap_metadata_halves(b, b.reshape(metadata, (rows, entries // 64, 64)))
    metadata = b.reshape(tiles, metadata.shape)
  # A place holds one element, or two of four bits.
  kept = b.reshape(
    b.convert(x, accumulator_type(x.dtype)), (rows, entries // 2, 2, x.shape[1] // entries)
  )
  places = b.reshape(b.convert(metadata, dtypes.I32), (rows, entries // 2, 2))
  shape = (rows, entries // 2, 4, kept.shape[3])
  dense = b.const(0, kept.dtype, shape)
  for i in range(2):
    place = b.broadcast(b.slice_dim(places, 2, i, 1), shape, (0, 1, 2))
    here = b.apply("eq", place, b.iota(shape, 2))
    dense = b.select(here, b.slice_dim(kept, 2, i, 1), dense)
  return b.reshape(dense, (rows, 2 * x.shape[1]))


def _swap_metadata_halves(b: Builder, x: ir.Value) -> ir.Value:
  """Takes `x[row, tile, entry]` between the order of SMEM and that of a 16-bit operand.

  The two differ by an exchange of bit 3 of the row with bit 3 of the entry.
  """
  rows, tiles, _ = x.shape
  digits = b.reshape(x, (rows // 16, 2, 8, tiles, 4, 2, 8))
  return b.reshape(b.transpose(digits, (0, 5, 2, 3, 4, 1, 6)), x.shape)


@rule("tcgen05_commit_arrive", ignores="has_user_predicate", assumes={"commit_a_read_only": False})
def _commit_arrive(
  ctx: Context,
  barrier: barriers.Barriers,
  *leaves: Any,
  barrier_transforms_tree: Any,
  collective_axis: Any,
) -> list[Any]:
  b, thread, pair = ctx.b, Thread.of(ctx), axis_names(collective_axis)
  applied, predicate = storage.unflatten(leaves, barrier_transforms_tree)
  with storage.if_all(b, [*predicate, b.apply("eq", thread.axis_index(b, pair), 0)]):
    _commit(ctx, barrier, applied, thread.neighbours(b, pair))
  return []


def _scales_by_row(b: Builder, x: ir.Value, shape: ir.Shape) -> ir.Value:
  """From `[row tile, k tile, row % 32, (row // 32, k % 4)]`, the hardware's order in SMEM."""
  if x.rank == 2:
    return x
  row_tiles, k_tiles, lanes, _ = x.shape
  digits = b.reshape(x, (row_tiles, k_tiles, lanes // 32, 32, 4, 4))
  return b.reshape(b.transpose(digits, (0, 2, 4, 3, 1, 5)), shape)


def _metadata_by_row(b: Builder, x: ir.Value, shape: ir.Shape) -> ir.Value:
  row_tiles, k_tiles, rows, entries = x.shape
  by_row = b.reshape(b.transpose(x, (0, 2, 1, 3)), (row_tiles * rows, k_tiles, entries))
  return b.reshape(_swap_metadata_halves(b, by_row), shape)


_REORDERINGS = {
  "async_copy_smem_to_tmem": lambda b, x, shape: x,
  "async_copy_scales_to_tmem": _scales_by_row,
  "async_copy_sparse_metadata_to_tmem": _metadata_by_row,
}


@rule(*_REORDERINGS)
def _copy_to_tmem(
  ctx: Context,
  smem: refs.Ref,
  tmem: refs.Ref,
  *leaves: Lowered,
  smem_tree: Any,
  tmem_tree: Any,
  collective_axis: Any,
) -> Sequence[Any]:
  b, thread, pair = ctx.b, Thread.of(ctx), axis_names(collective_axis)
  from_smem, to_tmem, _ = storage.unflatten(leaves, smem_tree, tmem_tree)
  with b.when(b.apply("eq", thread.axis_index(b, pair), 0)), queues.issued(ctx, "tcgen05"):
    for block in thread.neighbours(b, pair):
      source = storage.resolve(ctx, smem, from_smem, block)
      target = storage.resolve(ctx, tmem, to_tmem, block)
      if math.prod(source.shape) != math.prod(target.shape):
        raise ValueError(
          f"{b.loc} copies SMEM of shape {source.shape} to TMEM of shape {target.shape}, which "
          "holds another number of elements."
        )
      reorder = _REORDERINGS[ctx.eqn.primitive.name]
      target.store(b, reorder(b, _fetched(b, source), target.shape))
  return []
