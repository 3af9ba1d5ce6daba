"""Replaces the loads of a scalar that is stored once by what was stored.

    %m = alloc();  store(%m, %i);  for(0, 8):  view(%a, mul(load(%m), 64))
becomes
    %m = alloc();  store(%m, %i);  for(0, 8):  view(%a, mul(%i, 64))

`run_state` keeps the values that its body closes over so, which would hide them from the analyses.
"""

from collections.abc import Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir import ops, rewrite
from smalti.mosaic.ir.builder import Builder


def run(kernel: ir.Kernel) -> None:
  homes = {op: region for region in kernel.body.regions() for op in region.ops}
  stores: dict[ir.Value, ops.Store] = {}
  otherwise_used: set[ir.Value] = set()
  for op in kernel.body.walk():
    if isinstance(op, ops.Store) and op.ref not in stores and op.mask is None:
      alloc = op.ref.made_by(ops.Alloc)
      if alloc and not op.ref.rank and homes[alloc] is homes[op]:
        stores[op.ref] = op
        continue
    if not (isinstance(op, ops.Load) and op.ref in stores):
      otherwise_used.update(x for x in op.operands if x.is_ref and not isinstance(op, ops.Discard))

  def visit(_: Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if isinstance(op, ops.Load) and op.ref in stores and op.ref not in otherwise_used:
      return [stores[op.ref].value]
    return None

  rewrite.rewrite(kernel.body, visit)
