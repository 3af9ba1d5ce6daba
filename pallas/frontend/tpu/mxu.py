"""Rules that drive a TPU's matrix units by hand. Their registers are scratch of each core."""

from collections.abc import Sequence
from typing import Any

from smalti.mosaic import ir
from smalti.mosaic.ir import dtypes
from smalti.pallas.frontend import peers, precision, refs
from smalti.pallas.frontend.lowering import Context, Lowered, rule
from smalti.pallas.frontend.refs import transforms
from smalti.pallas.frontend.rules import dot

_FIFO_ROWS = 4096  # More than any chip holds.


def _weights(ctx: Context, mxu: int, register: int | None, like: ir.Tile) -> ir.Value:
  """A staging register, or with None the weights that the unit has loaded."""
  name = "the weights" if register is None else f"staging register {register}"
  return peers.register(ctx, like, f"{name} of MXU {mxu}")


def _multiply(ctx: Context, lhs: ir.Value, mxu: int, staged: int | None, columns: int) -> ir.Value:
  b, dtype = ctx.b, dot.accumulator_type(lhs.dtype)
  like = ir.Tile((lhs.shape[1], columns), dtype)
  loaded = _weights(ctx, mxu, None, like)
  if staged is not None:
    b.store(loaded, b.load(_weights(ctx, mxu, staged, like)))
  return precision.dot(b, ctx.semantics, lhs, b.load(loaded), dtype)


@rule("matmul_push_rhs")
def _push(
  ctx: Context, rhs: ir.Value, *, staging_register: int, mxu_index: int, transpose: bool
) -> Sequence[ir.Value]:
  b = ctx.b
  rhs = b.convert(b.transpose(rhs, (1, 0)) if transpose else rhs, dot.accumulator_type(rhs.dtype))
  b.store(_weights(ctx, mxu_index, staging_register, ir.Tile(rhs.shape, rhs.dtype)), rhs)
  return []


@rule("matmul_acc_lhs")
def _accumulate(
  ctx: Context,
  ref: refs.Ref,
  lhs: ir.Value,
  *leaves: Lowered,
  acc_transforms_tree: Any,
  load_staged_rhs: int | None,
) -> Sequence[ir.Value]:
  b, space = ctx.b, ctx.in_avals[0].memory_space
  total = transforms.resolve(ctx, ref, acc_transforms_tree.unflatten(leaves))
  product = _multiply(
    ctx, lhs, getattr(space, "memory_space", space).mxu_id, load_staged_rhs, total.shape[1]
  )
  total.store(b, b.add(total.load(b), b.convert(product, total.dtype)))
  return []


@rule("matmul_pop")
def _pop(ctx: Context, ref: refs.Ref, *leaves: Lowered, acc_transforms_tree: Any) -> ir.Value:
  b, total = ctx.b, transforms.resolve(ctx, ref, acc_transforms_tree.unflatten(leaves))
  result = total.load(b)
  total.store(b, b.const(0, total.dtype, total.shape))
  return result


def _queue_rows(ctx: Context, mxu: int, like: ir.Tile, *, push: bool) -> refs.Ref:
  """Advances one end of the unit's ring of results, and gives the rows that it passed."""
  b, name, (count, columns) = ctx.b, f"the result FIFO of MXU {mxu}", like.shape
  ring = peers.register(ctx, ir.Tile((_FIFO_ROWS, columns), like.dtype), name)
  popped, pushed = (
    peers.register(ctx, ir.Tile((), dtypes.I64), f"the {end} of {name}, {ring.type}")
    for end in ("head", "tail")
  )
  held = b.sub(b.load(pushed), b.load(popped))
  fits = b.apply("le", held, _FIFO_ROWS - count) if push else b.apply("ge", held, count)
  action = "push to" if push else "pop from"
  b.check(fits, f"out of bounds {action} {name}: {count} rows, and it holds {{}}", [held])
  end = pushed if push else popped
  first = b.load(end)
  b.store(end, b.add(first, count))
  rows = b.apply("and", b.add(first, b.iota((count,), 0, dtypes.I64)), _FIFO_ROWS - 1)
  return refs.Strided(ring).index(b, [rows])


@rule("matmul_lhs_fifo")
def _enqueue(
  ctx: Context, lhs: ir.Value, *, mxu_index: int, load_staged_rhs: int | None
) -> Sequence[ir.Value]:
  columns = lhs.shape[1] // (2 if lhs.dtype.bits < 8 else 1)
  product = _multiply(ctx, lhs, mxu_index, load_staged_rhs, columns)
  rows = _queue_rows(ctx, mxu_index, ir.Tile(product.shape, product.dtype), push=True)
  rows.store(ctx.b, product)
  return []


@rule("matmul_pop_fifo", ignores="shape dtype")
def _dequeue(ctx: Context, *, mxu_index: int) -> ir.Value:
  return _queue_rows(ctx, mxu_index, ctx.out, push=False).load(ctx.b)
