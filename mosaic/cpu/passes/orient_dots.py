"""Rewrites dots into equal ones that suit the target better.

Most products with a vector become reductions. A product whose transpose is cheaper is computed that
way. Signed bytes are offset, where the target multiplies only unsigned bytes by signed ones.

    %c: f32[512,4] = dot(%a, %b)
becomes, since rows of 4 would leave lanes empty,
    %c = transpose(dot(transpose(%b), transpose(%a)))
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.cpu import dot_plans
from smalti.mosaic.cpu.llvm import dot_products
from smalti.mosaic.cpu.llvm.target import Target
from smalti.mosaic.ir import dtypes, ops, rewrite
from smalti.mosaic.ir.builder import Builder

_WORTH_TURNING = 0.8  # The estimates are rough, and a turned dot cannot accumulate in place.


def run(kernel: ir.Kernel, target: Target) -> None:
  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if not isinstance(op, ops.Dot):
      return None
    lhs, rhs, dtype = op.lhs, op.rhs, op.result.dtype
    if 1 in op.result.shape[-2:] or lhs.shape[-1] == 1:
      if dot_plans.plan(target, lhs, rhs, dtype).streams:
        return None  # A reduction would take `rhs` by columns.
      return [_as_reduction(b, lhs, rhs, dtype)]
    turned = _turn(b, rhs), _turn(b, lhs)
    cycles = dot_plans.plan(target, *turned, dtype).cycles
    cycles += dot_plans.transpose_cycles(target, op.result)
    if cycles < _WORTH_TURNING * dot_plans.plan(target, lhs, rhs, dtype).cycles:
      return [_turn(b, _dot(b, target, *turned, dtype))]
    return [_dot(b, target, lhs, rhs, dtype)]

  rewrite.rewrite(kernel.body, visit)


def _turn(b: Builder, x: ir.Value) -> ir.Value:
  return b.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _as_reduction(b: Builder, lhs: ir.Value, rhs: ir.Value, dtype: dtypes.DType) -> ir.Value:
  shape, k = (*lhs.shape, rhs.shape[-1]), lhs.rank - 1
  left = b.broadcast(b.convert(lhs, dtype), shape, range(k + 1))
  right = b.broadcast(b.convert(rhs, dtype), shape, [*range(k - 1), k, k + 1])
  return b.reduce("add", b.mul(left, right), [k])


def _dot(b: Builder, target: Target, lhs: ir.Value, rhs: ir.Value, dtype: dtypes.DType) -> ir.Value:
  signed, unsigned = (
    dot_products.select(target, t, rhs.dtype, dtype) for t in (lhs.dtype, dtypes.U8)
  )
  narrow = lhs.dtype.kind == "int" and lhs.dtype.bits <= 8
  if not (narrow and unsigned and unsigned.group > (signed.group if signed else 1)):
    return b.dot(lhs, rhs, dtype)
  offset = b.apply("xor", b.bitcast(b.convert(lhs, dtypes.I8), dtypes.U8), 128)
  product, rank = b.dot(offset, rhs, dtype), rhs.rank
  excess = b.mul(b.reduce("add", b.convert(rhs, dtype), [rank - 2]), -128)
  return b.add(b.broadcast(excess, product.shape, [*range(rank - 2), rank - 1]), product)
