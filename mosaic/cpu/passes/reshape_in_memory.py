"""Turns each merging reshape into a load from memory that holds its operand.

That is free where the operand is loaded from a ref whose strides allow it, or is computed element
for element from such loads. Otherwise it takes a buffer, which the operand's other uses read too.

    %flat: f32[1024] = reshape(exp(load(%x)))
becomes
    %flat = exp(load(regroup(%x)))
"""

import collections
from collections.abc import Sequence
from typing import TypeGuard

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.analysis.affine import IndexMap
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder, splat_source

_DEEPEST = 8  # Of an expression that is computed in the new shape.


def where_free(kernel: ir.Kernel) -> None:
  if any(map(_merges, kernel.body.walk())):
    _move_to_loads(kernel)
    _load(kernel, may_spill=False)


def everywhere(kernel: ir.Kernel) -> None:
  _load(kernel, may_spill=True)


def _merges(op: ir.Op) -> TypeGuard[ops.Reshape]:
  return isinstance(op, ops.Reshape) and IndexMap.of(op) is None


def _is_regroupable(x: ir.Value, shape: ir.Shape) -> bool:
  if (op := x.made_by(ops.Load)) is None:
    return False
  return memory.regrouped(x.shape, memory.strides(op.ref), shape) is not None


def _is_free(x: ir.Value, shape: ir.Shape, movable: set[ir.Value], depth: int) -> bool:
  if splat_source(x) or _is_regroupable(x, shape):
    return True
  if depth == 0 or x not in movable or (op := x.made_by(ops.Elementwise)) is None:
    return False
  return all(_is_free(operand, shape, movable, depth - 1) for operand in op.operands)


def _used_once_where_made(kernel: ir.Kernel) -> set[ir.Value]:
  """Computing one of these at its use repeats no work, as it would in a loop further in."""
  uses, found = collections.Counter(kernel.body.uses()), set()
  for region in kernel.body.regions():
    here = set(region.ops)
    found |= {x for op in region.ops for x in op.operands if uses[x] == 1 and x.op in here}
  return found


def _move_to_loads(kernel: ir.Kernel) -> None:
  movable = _used_once_where_made(kernel)

  def reshaped(b: Builder, x: ir.Value, shape: ir.Shape) -> ir.Value:
    if (op := x.made_by(ops.Elementwise)) is None:
      return b.reshape(x, shape)
    operands = [reshaped(b, operand, shape) for operand in op.operands]
    b.loc = op.loc
    return b.apply(op.kind, *operands, dtype=x.dtype)

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if _merges(op) and _is_free(op.source, op.result.shape, movable, _DEEPEST):
      return [reshaped(b, op.source, op.result.shape)]
    return None

  rewrite.rewrite(kernel.body, visit)


def _load(kernel: ir.Kernel, *, may_spill: bool) -> None:
  """Loads right where the operand is made, before anything can write to its ref."""
  reshapes = collections.defaultdict(list)
  for op in filter(_merges, kernel.body.walk()):
    if may_spill or _is_regroupable(op.source, op.result.shape):
      reshapes[op.source].append(op)
  loaded: dict[ir.Op, ir.Value] = {}

  def visit(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    wanted = reshapes.get(op.result, []) if len(op.results) == 1 else []
    if not wanted:
      return [loaded[op]] if op in loaded else None
    if op not in loaded:
      b.region.ops.append(op)
    x = loaded.get(op, op.result)
    if isinstance(op, ops.Load) and all(_is_regroupable(op.result, r.result.shape) for r in wanted):
      ref = op.ref
    else:
      ref = b.spill(x)
      x = b.load(ref)
    loaded.update({r: b.load(b.regroup(ref, r.result.shape)) for r in wanted})
    return [x]

  if reshapes:
    rewrite.rewrite(kernel.body, visit)
