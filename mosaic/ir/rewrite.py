"""The walk that most passes share: visit each operation, and keep or replace it."""

from collections.abc import Callable, Sequence

from smalti.mosaic import ir
from smalti.mosaic.ir.builder import Builder

# Appends whatever should come before the operation or stand in its place. Returns the values that
# replace its results, or None to keep it.
Visitor = Callable[[Builder, ir.Op], Sequence[ir.Value] | None]


def rewrite(
  region: ir.Region, visit: Visitor, replaced: dict[ir.Value, ir.Value] | None = None
) -> None:
  """Visits in program order, but an operation after those nested in it."""
  replaced = {} if replaced is None else replaced
  old, region.ops = region.ops, []
  b = Builder(region)
  for op in old:
    op.replace_operands(replaced)
    for inner in op.regions:
      rewrite(inner, visit, replaced)
    b.loc = op.loc
    results = op.results
    replacements = visit(b, op)
    if replacements is None:
      region.ops.append(op)
    else:
      replaced.update(zip(results, replacements, strict=True))
  region.yields = [replaced.get(v, v) for v in region.yields]


def substitute(region: ir.Region, replaced: dict[ir.Value, ir.Value]) -> None:
  rewrite(region, lambda b, op: None, dict(replaced))
