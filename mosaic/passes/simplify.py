"""Folds constants and known branches, merges equal operations, and drops what nothing needs."""

from collections.abc import Hashable, Sequence

import numpy as np

from smalti.mosaic import ir
from smalti.mosaic.analysis import memory
from smalti.mosaic.ir import elementwise, ops, rewrite
from smalti.mosaic.ir.builder import Builder


def run(kernel: ir.Kernel) -> None:
  rewrite.rewrite(kernel.body, _fold)
  _merge_equals(kernel.body, {}, {})
  drop_dead_code(kernel)


def _fold(b: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
  if op.name in elementwise.OPS:
    return [b.apply(op.name, *op.operands, dtype=op.result.dtype)]
  if op.name == "check" and op.operands[0].known == 1:
    return []
  if op.name == "if" and op.operands[0].known is not None:
    taken = op.regions[1 - op.operands[0].known]
    b.region.ops += taken.ops
    return taken.yields
  return None


def _key(op: ir.Op) -> Hashable | None:
  """What `op` has in common with each later operation that it makes needless, if it makes any."""
  if op.name == "check":  # A condition that has held once holds again, whatever the message.
    return op.name, op.operands[0]
  spec = ops.SPECS[op.name]
  if len(op.results) != 1 or op.regions or spec.reads or spec.writes or spec.visible or spec.unique:
    return None
  # Floats go by their bits, so that zeros of either sign stay apart and NaNs meet.
  attrs = tuple((k, v.tobytes() if isinstance(v, np.generic) else v) for k, v in op.attrs.items())
  return op.name, tuple(op.operands), attrs, op.result.type


def _merge_equals(
  region: ir.Region, seen: dict[Hashable, ir.Op], replaced: dict[ir.Value, ir.Value]
) -> None:
  kept, added = [], []
  for op in region.ops:
    op.operands = [replaced.get(v, v) for v in op.operands]
    for inner in op.regions:
      # A nest is compiled apart, and must not depend on its constants' being passed in.
      _merge_equals(inner, {} if op.name == "nest" else seen, replaced)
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


def drop_dead_code(kernel: ir.Kernel) -> None:
  _sweep(kernel.body, set())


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
