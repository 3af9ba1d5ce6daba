"""Folds constants and known branches, merges equal operations, and drops what nothing needs.

    %a = add(%i, 0);  %b = mul(%a, 8);  %c = mul(%i, 8);  %unused = exp(%x);  view(%r, %b, %c)
becomes
    %b = mul(%i, 8);  view(%r, %b, %b)
"""

from collections.abc import Hashable, Sequence

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder


def run(kernel: ir.Kernel) -> None:
  rewrite.rewrite(kernel.body, _fold)
  _merge_equals(kernel.body, {}, {})
  drop_dead_code(kernel)


def _fold(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
  if isinstance(op, ops.Elementwise):
    return [b.apply(op.kind, *op.args, dtype=op.result.dtype)]
  if isinstance(op, ops.Annotate):
    op.result.bounds = op.source.bounds
  if isinstance(op, ops.Check) and op.condition.known == 1:
    return []
  if isinstance(op, ops.If) and op.condition.known is not None:
    taken = op.then if op.condition.known else op.otherwise
    b.region.ops += taken.ops
    return taken.yields
  return None


def _key(op: ir.Op) -> Hashable | None:
  """What `op` has in common with each later operation that it makes needless, if it makes any."""
  if isinstance(op, ops.Check):  # A condition that has held once holds again, whatever the message.
    return op.condition
  if len(op.results) != 1 or op.regions or op.reads or op.has_side_effect or op.is_unique:
    return None
  if isinstance(op, ops.Constant) and isinstance(op.value, np.generic):
    # Floats go by their bits, so that zeros of either sign stay apart and NaNs meet.
    return op.value.tobytes(), op.result.type
  return op.mnemonic, op.operands, op.attributes, op.result.type


def _merge_equals(
  region: ir.Region, seen: dict[Hashable, ir.Op], replaced: dict[ir.Value, ir.Value]
) -> None:
  kept, added = [], []
  for op in region.ops:
    op.replace_operands(replaced)
    for inner in op.regions:
      _merge_equals(inner, {} if op.is_outlined else seen, replaced)
    if (key := _key(op)) is not None:
      if key in seen:
        replaced.update(zip(op.results, seen[key].results))
        continue
      seen[key] = op
      added.append(key)
    kept.append(op)
  region.ops = kept
  region.yields = [replaced.get(v, v) for v in region.yields]
  for key in added:
    del seen[key]


def drop_dead_code(kernel: ir.Kernel, *, keep_operands: bool = False) -> None:
  operands = (op.result for op in kernel.body.ops if isinstance(op, ops.Operand))
  _sweep(kernel.body, set(operands if keep_operands else ()))


def _sweep(region: ir.Region, live: set[ir.Value]) -> None:
  live.update(region.yields)
  kept = []
  for op in reversed(region.ops):
    if live.isdisjoint(op.results) and not memory.has_effect(op):
      continue
    for inner in op.regions:
      _sweep(inner, live)
    live.update(op.operands)
    kept.append(op)
  region.ops = kept[::-1]
